"""Convolutions whose kernel size only the run tells.

They are primitives of their own, so that whatever matches a convolution can rely on its window.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive, check_rank
from quantir.runtime.ir.types import TensorType, static_shape
from quantir.runtime.primitives.integer import CONV_INTEGER
from quantir.runtime.primitives.linear import CONV
from quantir.runtime.primitives.window import Window


@dataclass(frozen=True)
class OpenWindow(Window):
    """A window whose `kernel` of ones stands for any size."""

    def onnx_attributes(self) -> dict[str, Any]:
        return super().onnx_attributes() | {"kernel_shape": None}

    def __str__(self) -> str:
        return super().__str__().replace("1", "?", self.rank)


def _type(conv: Primitive, *operands: Value, window: OpenWindow, group: int) -> TensorType:
    w = operands[place := conv.operands.index("w")]
    check_rank(w, window.rank + 2, "the weight")
    if kernel := static_shape(w.shape and w.shape[2:]):
        return conv.result_types(*operands, window=replace(window, kernel=kernel), group=group)[0]
    open_sizes = (None,) * window.rank
    vague = Value(TensorType(w.dtype, (w.dim(0), w.dim(1), *open_sizes)))
    others = (*operands[:place], vague, *operands[place + 1 :])
    (result,) = conv.result_types(*others, window=window, group=group)
    return TensorType(result.dtype, (operands[0].dim(0), w.dim(0), *open_sizes))


def _compute(conv: Primitive, *operands: Array, window: OpenWindow, group: int) -> Any:
    kernel = operands[conv.operands.index("w")].shape[2:]
    return conv.compute(*operands, window=replace(window, kernel=kernel), group=group)


def _with_any_kernel(conv: Primitive) -> Primitive:
    return Primitive(
        f"{conv.name}_any_kernel",
        partial(_type, conv),
        partial(_compute, conv),
        export=conv.export,
        operands=conv.operands,
        traits=conv.traits,
        meaning=f"`{conv.name}` with the kernel size that `w` has at run time.",
    )


CONV_ANY_KERNEL = _with_any_kernel(CONV)
CONV_INTEGER_ANY_KERNEL = _with_any_kernel(CONV_INTEGER)
