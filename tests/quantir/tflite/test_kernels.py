"""Every entry of the table runs in TFLite Micro and LiteRT at its most axes, and is right."""

import numpy as np
import pytest

from quantir import ir
from quantir.tflite.flatbuffer import serialize
from quantir.tflite.instructions import INT32, Quantization, emit, typed
from quantir.tflite.kernels import KERNELS
from quantir.tflite.tensors import arrange
from tests.support.microcontroller import run_everywhere, versions

UNARY = {
    **{name.upper(): getattr(np, name) for name in "abs ceil floor round sqrt cos exp".split()},  # noqa: SIM905
    "LOG": np.log,
    "SIN": np.sin,
    "TANH": np.tanh,
    "NEG": np.negative,
    "LOGICAL_NOT": np.logical_not,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "LOG_SOFTMAX": lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True)),
    "DEQUANTIZE": np.float32,
    "QUANTIZE": np.int8,
}
BINARY = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "FLOOR_MOD": np.mod,
    **{name: getattr(np, name.lower()) for name in KERNELS if name.endswith(("EQUAL", "IMUM"))},
    "LESS": np.less,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "DIV": lambda a, b: (a / b).astype(a.dtype),
}
REDUCTIONS = {"SUM": np.sum, "MEAN": np.mean, "REDUCE_MAX": np.max, "REDUCE_MIN": np.min}
WINDOW = {"Padding": 1, "StrideH": 1, "StrideW": 1}


def example(operator, x):
    """The stored operands that follow `x`, the result and the options."""
    zeros, whole, other = [0] * x.ndim, list(x.shape), np.flip(x)[..., :1]
    bias = np.zeros(2, {"int8": INT32, "int16": np.int64}.get(x.dtype.name, x.dtype))
    eye, filters = np.eye(2, dtype=x.dtype), {"FilterHeight": 1, "FilterWidth": 1, **WINDOW}
    depthwise = {"DepthMultiplier": 1, **WINDOW}
    weights = eye.astype(np.int8) if x.dtype == np.int16 else eye
    if operator in ("ADD", "SUB") and x.dtype == np.int16:
        return [other], BINARY[operator](x, other), {"PotScaleInt16": False}
    if operator in ("LOGISTIC", "TANH") and x.dtype == np.int8:
        return (
            [],
            np.int8(np.rint(np.tanh(x / (1 + (operator == "LOGISTIC"))) * 128).clip(0, 127)),
            {},
        )
    if operator in UNARY:
        return [], UNARY[operator](x), {}
    if operator in BINARY:
        return [other], BINARY[operator](x, other), {}
    if operator in REDUCTIONS:
        return [[-1]], REDUCTIONS[operator](x, -1).astype(x.dtype), {}
    return {
        "ARG_MAX": lambda: ([0], np.int32(x.argmax(0)), {"OutputType": INT32}),
        "ARG_MIN": lambda: ([0], np.int32(x.argmin(0)), {"OutputType": INT32}),
        "AVERAGE_POOL_2D": lambda: ([], x, filters),
        "BATCH_MATMUL": lambda: ([eye[::-1]], x[..., ::-1], {}),
        "BROADCAST_TO": lambda: ([[2, *whole[1:]]], np.concatenate([x[:1]] * 2), {}),
        "CAST": lambda: ([], x.astype(np.int32 if x.dtype == np.float32 else np.float32), {}),
        "CONCATENATION": lambda: ([x[:1]], np.concatenate([x, x[:1]]), {"Axis": 0}),
        "CONV_2D": lambda: ([weights[::-1, None, None], bias], x[..., ::-1], WINDOW),
        "CUMSUM": lambda: ([0], x.cumsum(0), {}),
        "DEPTHWISE_CONV_2D": lambda: ([weights[None, None, :1], bias], x * eye[0], depthwise),
        "FULLY_CONNECTED": lambda: ([eye[::-1], bias], x[..., ::-1], {}),
        "GATHER": lambda: ([[2, 0]], x[[2, 0]], {"Axis": 0}),
        "GATHER_ND": lambda: ([[[2], [0]]], x[[2, 0]], {}),
        "HARD_SWISH": lambda: ([], x, {}),
        "LEAKY_RELU": lambda: ([], x, {"Alpha": 0.5}),
        "MAX_POOL_2D": lambda: ([], x, filters),
        "PADV2": lambda: ([[[1, 0]] * x.ndim, x.dtype.type(0)], np.pad(x, (1, 0)), {}),
        "RESHAPE": lambda: ([whole[::-1]], x.reshape(whole[::-1]), {}),
        "RESIZE_BILINEAR": lambda: ([[1, 1]], x[:, :1, :1], {}),
        "RESIZE_NEAREST_NEIGHBOR": lambda: ([[4, 2]], x.repeat(2, 1), {}),
        "SELECT_V2": lambda: ([other], np.where(np.eye(2, dtype=bool), x, other), {}),
        "SLICE": lambda: ([zeros, [2, *whole[1:]]], x[:2], {}),
        "SOFTMAX": lambda: ([], np.full_like(x, 0.5 * (x.dtype.kind == "f")), {"Beta": 1.0}),
        "STRIDED_SLICE": lambda: ([zeros, whole, [2] + [1] * (x.ndim - 1)], x[::2], {}),
        "TRANSPOSE": lambda: ([list(range(x.ndim))[::-1]], x.T, {}),
    }[operator]()


@pytest.mark.parametrize(
    ("operator", "dtype"), [(name, dtype) for name, k in KERNELS.items() for dtype in k.versions]
)
def test_an_entry(operator, dtype, rng):
    shape = (3, *[2] * (KERNELS[operator].axes - 1))
    x = rng.integers(0, 2, shape) if dtype == "bool" else 2 * rng.integers(1, 5, shape)
    stored, y, options = example(operator, x := x.astype(dtype))
    b, x = ir.Builder(), x[:1] if operator == "BROADCAST_TO" else x
    operands = [b.input("x", dtype, x.shape)]
    operands += [b.constant(each, getattr(each, "dtype", INT32)) for each in stored]
    if operator == "SELECT_V2":
        operands.insert(0, b.constant(np.eye(2, dtype=bool)))
    has_sums = "CONV" in operator or operator in ("FULLY_CONNECTED", "QUANTIZE")
    scaled = has_sums and dtype != "float32"
    stated = [Quantization((1.0,)) if scaled else None] * len(operands)
    last = Quantization((1 / 256,), -128) if (operator, dtype) == ("SOFTMAX", "int8") else None
    if dtype == "int8" and operator in ("LOGISTIC", "TANH"):
        last = Quantization((1 / 128,)) if operator == "TANH" else Quantization((1 / 256,), -128)
    if operator == "QUANTIZE":
        last = Quantization((1.0,))
    if operator == "SOFTMAX":
        x = np.zeros_like(x)
    result = emit(b, operator, operands, typed(y.dtype, y.shape), [*stated, last], **options)
    file = serialize(arrange(b.finish({"y": result}), [None, None]), "test")
    assert versions(file)[operator] == KERNELS[operator].versions[dtype]
    for (actual,) in run_everywhere(file, {"x": x}):
        np.testing.assert_allclose(actual, y, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("dtype", "axes", "reason"), [("int32", 2, "no TRANSPOSE of int32"), ("int8", 6, "at most 4")]
)
def test_what_the_table_lacks_is_declined(dtype, axes, reason):
    b = ir.Builder()
    x = b.input("x", dtype, [2] * axes)
    with pytest.raises(ir.NoMatchError, match=reason):
        emit(b, "TRANSPOSE", [x, b.constant(range(axes), INT32)], x.type)
