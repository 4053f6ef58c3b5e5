"""Operators that read shapes or rearrange elements."""

from itertools import accumulate

from quantir.op_converters.registry import Node, Results, converter
from quantir.op_converters.shared.axes import axes_or, product_of_dims
from quantir.op_converters.shared.checks import both, checked
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import END, Builder, Sizes
from quantir.runtime.ir.dtypes import INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank
from quantir.runtime.ir.types import Ints


@converter("Identity", versions=(1, 13, 14, 16, 19, 21, 23, 24, 25))
def identity(b: Builder, x: Value, /) -> Value:
    return x


@converter("Shape", versions=(1, 13, 15, 19, 21, 23, 24, 25))
def shape(b: Builder, x: Value, /, *, start: int = 0, end: int = END) -> Value:
    return b.shape(x, start, end)


@converter("Size", versions=(1, 13, 19, 21, 23, 24, 25))
def size(b: Builder, x: Value, /) -> Value:
    return product_of_dims(b, x, 0, END)


@converter("Reshape", versions=(5, 13, 14, 19, 21, 23, 24, 25))
def reshape(b: Builder, x: Value, target: Value, /, *, allowzero: int = 0) -> Value:
    return b.reshape(x, target, copy_zeros=not allowzero)


@converter("Flatten", versions=(1, 9, 11, 13, 21, 23, 24, 25))
def flatten(b: Builder, x: Value, /, *, axis: int = 1) -> Value:
    if x.shape is not None and abs(axis) > x.rank:
        raise ModelError(f"axis {axis} is out of range for rank {x.rank}")
    return b.reshape(x, [product_of_dims(b, x, 0, axis), product_of_dims(b, x, axis, END)])


def distinct_axes(b: Builder, x: Value, axes: Sizes, keepdims: bool = False) -> Value:
    """An axis that is named twice counts once, as in onnxruntime.

    Where a fixed number of axes is fed and removed, that number tells the result's rank. There a
    repeat stays an error.
    """
    listed = b.sizes(axes)
    if (known := listed.ints()) is not None:
        rank = len(x.shape or ())
        return b.sizes([*{axis + rank * (-rank <= axis < 0): axis for axis in known}.values()])
    if listed.dim(0) in (0, 1) or (isinstance(listed.dim(0), int) and not keepdims):
        return listed
    shifted = b.add(listed, b.dim(b.shape(x), 0))
    from_end = both(b, b.less(listed, 0), b.less(-1, shifted))
    return b.emit_many(p.UNIQUE, b.where(from_end, shifted, listed), axis=0, sorted=True)[0]


@converter("Squeeze", versions=(1, 11))
def squeeze_by_attribute(b: Builder, x: Value, /, *, axes: Ints = ()) -> Value:
    return b.squeeze(x, distinct_axes(b, x, axes)) if axes else b.emit(p.SQUEEZE, x)


@converter("Squeeze", versions=(13, 21, 23, 24, 25))
def squeeze(b: Builder, x: Value, axes: Value | None = None, /) -> Value:
    listed = axes and axes_or(b, axes, lambda: b.flatten(b.emit(p.NONZERO, b.equal(b.shape(x), 1))))
    return b.emit(p.SQUEEZE, x, listed and distinct_axes(b, x, listed))


@converter("Unsqueeze", versions=(1, 11))
def unsqueeze_by_attribute(b: Builder, x: Value, /, *, axes: Ints) -> Value:
    return b.unsqueeze(x, axes)


@converter("Unsqueeze", versions=(13, 21, 23, 24, 25))
def unsqueeze(b: Builder, x: Value, axes: Value, /) -> Value:
    return b.unsqueeze(x, axes)


@converter("Transpose", versions=(1, 13, 21, 23, 24, 25))
def transpose(b: Builder, x: Value, /, *, perm: Ints | None = None) -> Value:
    return b.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@converter("Expand", versions=(8, 13))
def expand(b: Builder, x: Value, target: Value, /) -> Value:
    return b.broadcast(x, target)


@converter("Tile", versions=(6, 13))
def tile(b: Builder, x: Value, repeats: Value, /) -> Value:
    return b.emit(p.TILE, x, b.sizes(repeats))


@converter("Concat", versions=(4, 11, 13))
def concat(b: Builder, first: Value, /, *others: Value, axis: int) -> Value:
    return b.concat([first, *others], axis)


@converter("Slice", versions=(1,))
def slice_by_attributes(
    b: Builder, x: Value, /, *, starts: Ints, ends: Ints, axes: Ints | None = None
) -> Value:
    bounds = (starts, ends, axes or range(len(starts)), [1] * len(starts))
    return b.emit(p.SLICE, x, *map(b.sizes, bounds))


@converter("Slice", versions=(10, 11, 13))
def slice_by_inputs(
    b: Builder, x: Value, starts: Value, ends: Value, axes: Value | None = None,
    steps: Value | None = None, /,
) -> Value:  # fmt: skip
    count = b.shape(b.sizes(starts))
    axes = axes or b.arange(count)
    steps = steps or b.broadcast(b.constant(1, INT64), count)
    return b.emit(p.SLICE, x, *map(b.sizes, (starts, ends, axes, steps)))


def split_in_parts(
    b: Builder, x: Value, axis: int, lengths: Value | None, count: int
) -> list[Value]:
    total = b.dim(x, axis)
    if lengths is None:  # equal parts, but for a shorter last one
        length = b.div(b.add(total, count - 1), count)
        ends = [b.mul(length, part + 1) for part in range(count)]
    else:
        lengths = b.reshape(b.sizes(lengths), [count])
        ends = list(accumulate((b.gather(lengths, part, 0) for part in range(count)), b.add))
        valid = b.emit(p.AND, b.equal(ends[-1], total), b.less(-1, lengths))
        x = checked(b, x, valid, "the parts' lengths must add up to the size of the split axis")
    starts: list[Value | int] = [0, *ends[:-1]]
    return [b.slice(x, axis, start, end) for start, end in zip(starts, ends, strict=True)]


@converter("Split", versions=(2, 11))
def split_by_attribute(
    b: Builder, x: Value, /, *, node: Node, axis: int = 0, split: Ints = ()
) -> Results:
    return split_in_parts(b, x, axis, b.sizes(split) if split else None, len(node.outputs))


@converter("Split", versions=(13, 18))
def split_by_input(
    b: Builder, x: Value, split: Value | None = None, /, *, node: Node, axis: int = 0,
    num_outputs: int | None = None,
) -> Results:  # fmt: skip
    if num_outputs not in (None, len(node.outputs)):
        raise ModelError(f"num_outputs={num_outputs}, but the node has {len(node.outputs)} outputs")
    return split_in_parts(b, x, axis, split, len(node.outputs))


def _pad_mode(mode: str) -> p.PadMode:
    check_choice("mode", mode, [known.value for known in p.PadMode])
    return p.PadMode(mode)


@converter("Pad", versions=(2,))
def pad_by_attributes(
    b: Builder, x: Value, /, *, pads: Ints, mode: str = "constant", value: float = 0.0
) -> Value:
    return b.emit(p.PAD, x, b.sizes(pads), b.like(value, x), mode=_pad_mode(mode))


@converter("Pad", versions=(11, 13, 18, 19, 21, 23, 24, 25))
def pad(
    b: Builder, x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, /, *,
    mode: str = "constant",
) -> Value:  # fmt: skip
    if axes is not None:  # spread the listed axes' pads over all axes
        positions = b.broadcast(b.sizes(axes), [2, 1])
        zeros = b.constant([[0] * x.rank] * 2, INT64)
        amounts = b.reshape(pads, b.shape(positions))
        pads = b.emit(p.SCATTER_ELEMENTS, zeros, positions, amounts, axis=1, combine=p.Combine.NONE)
    value = b.like(0, x) if fill is None else b.scalar(fill, "constant_value")
    return b.emit(p.PAD, x, b.sizes(pads), value, mode=_pad_mode(mode))


@converter("CenterCropPad", versions=(18,))
def center_crop_pad(b: Builder, x: Value, target: Value, /, *, axes: Ints = ()) -> Value:
    """A negative pad crops. Division truncates, so the odd element is at the end either way."""
    listed = b.sizes(axes) if axes else None
    sizes, wanted = b.gather(b.shape(x), listed, 0) if listed else b.shape(x), b.sizes(target)
    fits = b.equal(b.shape(wanted), b.shape(sizes))
    added = b.sub(checked(b, wanted, fits, "the shape must have a size for each axis"), sizes)
    before = b.div(added, 2)
    return pad(b, x, b.concat([before, b.sub(added, before)], 0), None, listed)


def _image_dims(b: Builder, x: Value, blocksize: int, mode: str) -> list[Value]:
    check_choice("mode", mode, ("DCR", "CRD"))
    check_rank(x, 4, "the input")
    if blocksize < 1:
        raise ModelError(f"blocksize={blocksize} must be positive")
    return [b.dim(x, axis) for axis in range(4)]


@converter("DepthToSpace", versions=(1, 11, 13, 28))
def depth_to_space(b: Builder, x: Value, /, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, depth, height, width = _image_dims(b, x, blocksize, mode)
    channels, block = b.div(depth, blocksize**2), [blocksize, blocksize]
    if mode == "DCR":
        y = b.transpose(b.reshape(x, [batch, *block, channels, height, width]), (0, 3, 4, 1, 5, 2))
    else:
        y = b.transpose(b.reshape(x, [batch, channels, *block, height, width]), (0, 1, 4, 2, 5, 3))
    return b.reshape(y, [batch, channels, b.mul(height, blocksize), b.mul(width, blocksize)])


@converter("SpaceToDepth", versions=(1, 13, 28))
def space_to_depth(b: Builder, x: Value, /, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = _image_dims(b, x, blocksize, mode)
    rows, columns = b.div(height, blocksize), b.div(width, blocksize)
    blocks = b.reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    y = b.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(y, [batch, b.mul(channels, blocksize**2), rows, columns])
