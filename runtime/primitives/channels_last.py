"""The convolutions and pools again, for images and weights that have their channels last."""

from typing import Any

from quantir.runtime.ir.builder import Builder, by_decomposition
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive, Trait
from quantir.runtime.ir.types import TensorType
from quantir.runtime.primitives.integer import CONV_INTEGER
from quantir.runtime.primitives.integer_images import INTEGER_AVERAGE_POOL
from quantir.runtime.primitives.linear import CONV
from quantir.runtime.primitives.pooling import AVERAGE_POOL, MAX_POOL
from quantir.runtime.primitives.window import channels_first

IMAGES = ("x", "w")
"""The operands whose axes are reordered."""


def _twin(original: Primitive) -> Primitive:
    def first(b: Builder, image: Value) -> Value:
        if image.constant is not None and image.rank > 1:
            return b.constant(channels_first(image.constant))
        return b.move_axis(image, -1, 1) if image.rank > 1 else image

    def decompose(b: Builder, *operands: Value, **attributes: Any) -> Value:
        named = zip(original.operands, operands, strict=False)
        moved = (first(b, value) if name in IMAGES else value for name, value in named)
        return b.move_axis(b.emit(original, *moved, **attributes), 1, -1)

    def infer(*operands: Value, **attributes: Any) -> TensorType:
        return decompose(Builder(), *(Value(v.type, v.name) for v in operands), **attributes).type

    infer.__wrapped__ = original.infer  # type: ignore[attr-defined]  # for the attributes' names
    return Primitive(
        f"{original.name}_nhwc",
        infer,
        by_decomposition(decompose),
        decompose=decompose,
        traits=original.traits | Trait.CHANNELS_LAST,
        meaning=f"`{original.name}` with the channels on the last axis instead of the second.",
    )


CONV_NHWC = _twin(CONV)
CONV_INTEGER_NHWC = _twin(CONV_INTEGER)
MAX_POOL_NHWC = _twin(MAX_POOL)
AVERAGE_POOL_NHWC = _twin(AVERAGE_POOL)
INTEGER_AVERAGE_POOL_NHWC = _twin(INTEGER_AVERAGE_POOL)
