"""The tables that `lower` has filled with the results of TFLite's own operators."""

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing import sizes
from quantir.tflite.instructions import FLOAT32, INT8, INT32, Quantization, emit
from quantir.tflite.windows import COLUMN, Plane, convolution

_FIXED = {"LOGISTIC": Quantization((1 / 256,), -128), "TANH": Quantization((1 / 128,))}


@ir.rule(p.TABLE("x"))
def builtin(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    if (f := match.root.attributes["builtin"]) is None:
        return None
    shape = sizes(match["x"])
    x = match["x"] if len(shape) <= 4 else b.reshape(match["x"], [-1, shape[-1]])
    return b.reshape(_applied(b, f, x), shape)


def _applied(b: ir.Builder, f: p.Builtin, x: ir.Value) -> ir.Value:
    source = Quantization((f.x_scale,), f.x_zero_point)
    target = Quantization((f.y_scale,), f.y_zero_point)
    if f.name == "hard_swish":
        return emit(b, "HARD_SWISH", [x], x.type, [source, target])
    if f.name == "leaky_relu":
        return emit(b, "LEAKY_RELU", [x], x.type, [source, target], Alpha=f.gain)
    if f.name == "line":
        image = b.reshape(x, sizes(x, 4))
        weights = np.full((image.size(-1), 1), 127 if f.gain > 0 else -127, INT8)
        codes = source, np.array([abs(f.gain)], FLOAT32), target
        y = convolution(b, Plane(image, COLUMN), weights, np.array(f.bias, INT32), codes)
        return b.clamp(y, f.low if f.low > -128 else None, f.high if f.high < 127 else None)
    operator = "TANH" if f.name == "tanh" else "LOGISTIC"
    y = emit(b, operator, [x], x.type, [source, fixed := _FIXED[operator]])
    if f.name == "swish":
        return emit(b, "MUL", [x, y], x.type, [source, fixed, target])
    return y if fixed == target else emit(b, "QUANTIZE", [y], x.type, [fixed, target])
