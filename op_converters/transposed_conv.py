"""ConvTranspose and Col2Im: the first is a matrix product followed by the second."""

from quantir.op_converters.axes import product_of_dims
from quantir.op_converters.checks import checked
from quantir.op_converters.norms import widen
from quantir.op_converters.registry import converter
from quantir.op_converters.windows import kernel_of, window_of
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import END, Builder
from quantir.runtime.ir.dtypes import INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank, common_dtype
from quantir.runtime.ir.types import Ints, equal_dim


def _contributions(b: Builder, x: Value, w: Value, group: int) -> Value:
    """What each input pixel adds to its block: [batch, filters * kernel positions, pixels]."""
    batch, pixels = b.dim(x, 0), product_of_dims(b, x, 2, END)
    depth, width = b.div(b.dim(w, 0), group), product_of_dims(b, w, 1, END)
    groups = [group] if group > 1 else []
    rows = b.move_axis(b.reshape(x, [batch, *groups, depth, pixels]), -1, -2)
    products = b.matmul(rows, b.reshape(w, [*groups, depth, width]))
    return b.reshape(b.move_axis(products, -1, -2), [batch, b.mul(width, group), pixels])


@converter("ConvTranspose", versions=(1, 11, 22))
def conv_transpose(
    b: Builder, x: Value, w: Value, bias: Value | None = None, /, *, auto_pad: str = "NOTSET",
    dilations: Ints | None = None, group: int = 1, kernel_shape: Ints | None = None,
    output_padding: Ints = (), output_shape: Ints = (), pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:  # fmt: skip
    window = window_of(kernel_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    rank, dtype = window.rank, common_dtype(x, w, bias)
    for operand in (x, w):
        check_rank(operand, rank + 2, operand.label)
    equal_dim(x.dim(1), w.dim(0), "the channels of the input and of the weight")
    for axis, size in enumerate(window.kernel):
        equal_dim(w.dim(axis + 2), size, "the kernel shape and the weight's shape")
    if (
        group < 1
        or len(output_padding) not in (0, rank)
        or len(output_shape) not in (0, rank, rank + 2)
    ):
        raise ModelError(f"group, output_padding or output_shape does not fit {rank} spatial axes")
    sizes, steps = b.shape(x, 2, rank + 2), b.sizes(window.strides)
    full = b.add(b.mul(b.sub(sizes, 1), steps), b.sizes([window.span(a) for a in range(rank)]))
    unpadded = window_of(window.kernel, strides, dilations, None, "NOTSET")
    y = b.emit(p.COL2IM, _contributions(b, widen(b, x), widen(b, w), group), full, window=unpadded)

    extra = b.sizes(output_padding or [0] * rank)
    before, after = b.sizes(window.pads[:rank]), b.sizes(window.pads[rank:])
    if output_shape or window.auto_pad is not p.AutoPad.NOTSET:
        wanted = b.sizes(output_shape[-rank:]) if output_shape else b.mul(sizes, steps)
        total = b.sub(b.add(full, extra), wanted)
        half = b.div(b.clamp(total, 0), 2)  # an output that is too large grows at its end
        before = half if window.auto_pad is p.AutoPad.SAME_UPPER else b.sub(b.clamp(total, 0), half)
        after = b.sub(total, before)
    margins = b.sizes([0, 0, b.emit(p.NEG, before), 0, 0, b.sub(extra, after)])
    if margins.constant is None or margins.constant.any():
        y = b.emit(p.PAD, y, margins, b.like(0, y), mode=p.PadMode.CONSTANT)
    if bias is not None:
        y = b.add(y, b.reshape(widen(b, bias), [b.dim(y, 1), *[1] * rank]))
    return b.cast(y, dtype)


def _scattered_blocks(
    b: Builder, columns: Value, image_shape: Value, block_shape: Value, window: p.Window
) -> Value:
    """Col2Im for a block shape that is known only at run time, and not taken from `window`."""
    rank, before = window.rank, b.sizes(window.pads[: window.rank])
    block_shape = checked(b, block_shape, b.less(0, block_shape), "block_shape must be positive")
    padded = b.add(b.add(image_shape, before), b.sizes(window.pads[rank:]))
    places = b.constant(0, INT64)  # in the flat image, by kernel position and then by block
    for axis in range(rank):
        size = b.gather(padded, axis, 0)
        taps = b.mul(b.arange(b.gather(block_shape, axis, 0)), window.dilations[axis])
        limit = b.sub(size, b.gather(taps, -1, 0))
        starts = b.emit(p.RANGE, b.like(0, size), limit, b.like(window.strides[axis], size))
        places = b.add(b.mul(places, size), b.unsqueeze(taps, range(1, 2 * rank - axis)))
        places = b.add(places, b.unsqueeze(starts, range(1, rank - axis)))
    count = b.reduce(block_shape, p.Reduction.PROD)
    planes = b.sizes([b.dim(columns, 0), b.div(b.dim(columns, 1), count)])
    updates = b.reshape(columns, [planes, b.mul(count, b.dim(columns, 2))])
    zeros = b.broadcast(b.like(0, columns), [planes, b.reduce(padded, p.Reduction.PROD)])
    places = b.broadcast(b.flatten(places), [planes, 1])
    flat = b.emit(p.SCATTER_ELEMENTS, zeros, places, updates, axis=2, combine=p.Combine.ADD)
    bounds = (before, b.add(before, image_shape), b.sizes(range(2, rank + 2)), b.sizes([1] * rank))
    return b.emit(p.SLICE, b.reshape(flat, [planes, padded]), *bounds)


@converter("Col2Im", versions=(18,))
def col2im(
    b: Builder, columns: Value, image_shape: Value, block_shape: Value, /, *,
    dilations: Ints | None = None, pads: Ints | None = None, strides: Ints | None = None,
) -> Value:  # fmt: skip
    kernel = block_shape.ints()
    rank = (image_shape if isinstance(image_shape.dim(0), int) else block_shape).size(0)
    window = window_of(kernel or (1,) * rank, strides, dilations, pads, "NOTSET")
    if kernel is None:
        return _scattered_blocks(b, columns, image_shape, block_shape, window)
    return b.emit(p.COL2IM, columns, image_shape, window=window)
