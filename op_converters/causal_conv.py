"""The depthwise convolution that state-space and linear attention models carry a state through."""

from quantir.op_converters.activations import swish
from quantir.op_converters.checks import checked
from quantir.op_converters.linear import conv
from quantir.op_converters.precision import rounded_once
from quantir.op_converters.registry import Results, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank
from quantir.runtime.ir.types import static_shape


def _depthwise(b: Builder, padded: Value, w: Value, length: Value, dilation: int) -> Value:
    """The first `length` results of a 1-D convolution of each channel with its own kernel."""
    channels, kernel = w.dim(0), w.dim(2)
    if isinstance(channels, int) and isinstance(kernel, int) and channels:
        # One more element lets the window fit even when there are no results.
        y = conv(b, padded, w, dilations=(dilation,), group=channels, pads=(0, 1))
        return b.slice(y, 2, 0, length)
    taps = b.add(b.unsqueeze(b.arange(length), [1]), b.mul(b.arange(b.dim(w, 2)), dilation))
    return b.reduce(b.mul(b.gather(padded, taps, 2), w), p.Reduction.SUM, [3])


@converter("CausalConvWithState", versions=(27, 29))
@rounded_once
def causal_conv_with_state(
    b: Builder, x: Value, w: Value, bias: Value | None = None, past: Value | None = None, /, *,
    activation: str = "none", dilation: int = 1,
) -> Results:  # fmt: skip
    check_choice("activation", activation, ("none", "silu", "swish"))
    if dilation < 1:
        raise ModelError(f"dilation={dilation} must be positive")

    def shaped(value: Value, *sizes: Value | int) -> Value:
        check_rank(value, len(sizes), value.label)
        fits = b.equal(b.shape(value), b.sizes(sizes))
        return checked(b, value, fits, f"{value.label} has the wrong shape")

    check_rank(x, 3, "the input")
    batch, channels, length = (b.dim(x, axis) for axis in range(3))
    kernel = b.clamp(b.dim(w, 2), 1)
    state = batch, channels, b.mul(b.sub(kernel, 1), dilation)
    padded = b.concat([shaped(past, *state) if past else b.broadcast(b.like(0, x), state), x], 2)
    if static_shape(w.shape) is None:  # otherwise the convolution checks it, and it stays constant
        w = shaped(w, channels, 1, kernel)
    y = _depthwise(b, padded, w, length, dilation)
    y = b.add(y, bias and b.unsqueeze(shaped(bias, channels), [1]))
    return y if activation == "none" else swish(b, y), b.slice(padded, 2, length)
