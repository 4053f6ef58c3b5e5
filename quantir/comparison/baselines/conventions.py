"""The same tensor stored in another way: channels last or first, and signed or unsigned."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from quantir.runtime.ir.dtypes import INT32, INT64, Array, DType, integer_range
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import Shape, shapes_conflict
from quantir.runtime.passes.qdq.operands import EITHER_WIDTH

Size = TypeVar("Size")
Move: TypeAlias = tuple[int, int]
"""From which axis and to which the channels have been moved."""
CHANNELS_LAST, CHANNELS_FIRST = (1, -1), (-1, 1)


@dataclass(frozen=True)
class Stored:
    """How a dump holds one tensor. A diagnosis speaks in these terms, so that it can be checked."""

    shape: tuple[int, ...]
    move: Move | None = None
    offset: int = 0
    """What each of its codes has more than ours."""

    def turned(self, array: Array) -> Array:
        return np.moveaxis(array, *self.move) if self.move else array

    def axis(self, ours: int, rank: int) -> int:
        return moved_shape(tuple(range(rank)), self.move).index(ours) if self.move else ours


def image_names(graph: Graph) -> set[str]:
    """The results of convolutions and pools, and what is made from them element by element."""
    images, variable = set[Value](), set(graph.inputs)
    for op in graph.ops:
        operands = variable.intersection(op.inputs)
        variable.update(op.outputs if operands else ())
        pointwise = op.primitive.traits & (Trait.ELEMENTWISE | Trait.CONVERTS)
        if operands and ("window" in op.attributes or (pointwise and operands <= images)):
            images.add(op.output)
    return {name for name, value in graph.tensors.items() if value in images}


def moved_shape(shape: tuple[Size, ...], move: Move) -> tuple[Size, ...]:
    if move == CHANNELS_LAST:
        return (shape[0], *shape[2:], shape[1])
    return (shape[0], shape[-1], *shape[1:-1])


def is_transposed(shape: Shape | None, original: Shape | None) -> bool:
    """Whether the shapes show that the channels have been put last."""
    if shape is None or original is None or len(original) < 3:
        return False
    last = moved_shape(original, CHANNELS_LAST)
    return shapes_conflict(shape, original) and not shapes_conflict(shape, last)


def sign_offset(dtype: DType) -> int:
    """What an unsigned code has more than the signed one."""
    return 1 << 8 * dtype.itemsize - 1


def shifted(codes: Array, dtype: DType) -> Array | None:
    """Codes of the other signedness as `dtype`, if that is what they can be."""
    if dtype not in EITHER_WIDTH or codes.dtype == dtype or codes.dtype.kind not in "iu":
        return None
    if codes.itemsize < dtype.itemsize:
        return None
    low, high = integer_range(dtype)
    wide = codes.astype(INT32 if codes.itemsize < 4 else INT64) + (low or sign_offset(dtype))
    fits = low <= wide.min(initial=low) and wide.max(initial=high) <= high
    return np.asarray(wide, dtype) if fits else None


def distance(first: Array, second: Array) -> float:
    with np.errstate(all="ignore"):
        gaps = np.abs(first.astype(np.float32) - second.astype(np.float32))
    return float(np.sum(gaps, where=np.isfinite(gaps)))


def recast(array: Array, like: Array, transposed: bool) -> Array:
    """`array` stored as `like` is. Where the shapes allow several layouts, the nearest counts."""
    if array.itemsize == like.itemsize and (codes := shifted(array, like.dtype)) is not None:
        array = codes
    if array.ndim < 3 or not (transposed or array.shape != like.shape):
        return array
    forms = [array, *(np.moveaxis(array, *move) for move in (CHANNELS_LAST, CHANNELS_FIRST))]
    fitting = [form for form in forms if form.shape == like.shape] or [array]
    return min(fitting, key=lambda x: distance(x, like)) if fitting[1:] else fitting[0]


def dumped_inputs(dump: Mapping[str, Array], graph: Graph) -> dict[str, Array]:
    """Those that fit the model only in another layout or signedness are brought into its own."""
    needs_shift = {
        value.dtype
        for name, value in graph.tensors.items()
        if name in dump and _overflows_unless_shifted(dump[name], value.dtype)
    }
    inputs = {}
    for value in (value for value in graph.inputs if value.name in dump):
        array = dump[value.name]
        if is_transposed(array.shape, value.shape):
            array = np.moveaxis(array, *CHANNELS_FIRST)
        if value.dtype in needs_shift and (codes := shifted(array, value.dtype)) is not None:
            array = codes if array.itemsize == codes.itemsize else array
        inputs[value.name] = array
    return inputs


def _overflows_unless_shifted(array: Array, dtype: DType) -> bool:
    if not {dtype, array.dtype} <= {*EITHER_WIDTH} or array.itemsize != dtype.itemsize:
        return False
    return not np.array_equal(array.astype(dtype), array)
