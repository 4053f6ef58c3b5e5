"""ConvTranspose and Col2Im: the first is a matrix product followed by the second."""

from quantir.op_converters.axes import product_of_dims
from quantir.op_converters.norms import widen
from quantir.op_converters.registry import converter
from quantir.op_converters.windows import kernel_of, window_of
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, UnsupportedError
from quantir.runtime.ir.builder import END, Builder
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


@converter("Col2Im", versions=(18,))
def col2im(
    b: Builder, columns: Value, image_shape: Value, block_shape: Value, /, *,
    dilations: Ints | None = None, pads: Ints | None = None, strides: Ints | None = None,
) -> Value:  # fmt: skip
    if (kernel := block_shape.ints()) is None:
        raise UnsupportedError("block_shape must be a constant")
    window = window_of(kernel, strides, dilations, pads, "NOTSET")
    return b.emit(p.COL2IM, columns, image_shape, window=window)
