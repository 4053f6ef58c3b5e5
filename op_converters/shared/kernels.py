"""The window of a convolution, whose kernel size may be known only at run time."""

from quantir.op_converters.shared.windows import window_of
from quantir.runtime import primitives as p
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints, static_shape


def conv_window(
    x: Value,
    w: Value,
    kernel_shape: Ints | None,
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
) -> p.Window:
    kernel = kernel_shape or static_shape(None if w.shape is None else w.shape[2:])
    if kernel is not None:
        return window_of(kernel, strides, dilations, pads, auto_pad)
    rank = (x if w.shape is None else w).rank - 2
    return p.OpenWindow(**vars(window_of((1,) * rank, strides, dilations, pads, auto_pad)))
