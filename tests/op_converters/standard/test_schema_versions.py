"""Each standard operator in its older versions, which ONNX's node tests leave out."""

import math
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest

import quantir
from quantir.importer.operators import has_function_body
from quantir.op_converters.registry import all_converters
from tests.support.models import Case, assert_close, assert_identical
from tests.support.standard import assert_like_onnxruntime, floats, ints, normal, use

X, Y = normal(2, 3, 4), normal(3, 1)
IMAGE, CHANNELS = normal(2, 8, 6, 4), normal(8)
UNIT = np.tanh(X)
POSITIVE = np.abs(X) + 1
PICKS = ints([[0], [2]], [[1], [1]])

REAL = "Abs Atan Ceil Cos Cosh Erf Exp Floor Neg Relu Round Sigmoid Sign Sin Sinh Tanh Asinh"
ACTIVATIONS = "Celu Elu HardSigmoid HardSwish LeakyRelu Mish Selu Shrink Softplus Softsign Gelu"
SHAPES = "Identity Shape Size Flatten Transpose IsNaN IsInf NonZero ThresholdedRelu Dropout"
BINARY = "Add Sub Mul Div Less Greater LessOrEqual GreaterOrEqual PRelu"
ALONG_AN_AXIS = "Softmax LogSoftmax Hardmax ArgMax ArgMin"
KINDS = "Mean Prod Max Min L1 L2 SumSquare LogSum LogSumExp"
REDUCTIONS = [f"Reduce{kind}" for kind in KINDS.split()]

USES = [
    *(use(name, X) for name in f"{REAL} {ACTIVATIONS} {SHAPES}".split()),
    *(use(name, UNIT) for name in ["Acos", "Asin", "Atanh", "Tan"]),
    *(use(name, POSITIVE) for name in ["Acosh", "Log", "Sqrt", "Reciprocal"]),
    *(use(name, X, Y) for name in BINARY.split()),
    *(use(name, X > 0, Y > 0) for name in ["And", "Or", "Xor", "Equal"]),
    *(use(name, X, -X, UNIT) for name in ["Max", "Min", "Sum", "Mean"]),
    *(use(name, POSITIVE, axes=[0, 2], keepdims=0, opsets=(7, 17)) for name in REDUCTIONS),
    *(use(name, POSITIVE) for name in REDUCTIONS),
    *(use(name, X, **axis) for name in ALONG_AN_AXIS.split() for axis in ({}, {"axis": 1})),
    use("ReduceSum", X, axes=[1], opsets=(7, 12)),
    use("ReduceLogSumExp", X * 200, axes=[1], opsets=(13, 13)),
    use("ReduceL2", ints([3, 4], [1, 1], dtype=np.int32), axes=[1], opsets=(13, 13)),
    use("Softplus", X * 200),
    use("Pow", POSITIVE, Y),
    use("Mod", ints(-7, 7, 8), ints(3, -3, 4)),
    use("Where", X > 0, X, Y),
    use("Clip", X, min=-0.5, max=0.25, opsets=(7, 10)),
    use("Clip", X, None, np.float32(0.25), opsets=(11, 26)),
    use("Cast", X * 9, to=onnx.TensorProto.INT32),
    use("Reshape", X, ints(0, -1)),
    use("Squeeze", Y, axes=[1], opsets=(7, 12)),
    use("Unsqueeze", X, axes=[0, 3], opsets=(7, 12)),
    use("Concat", X, UNIT, axis=1),
    use("Expand", Y, ints(2, 1, 4)),
    use("Tile", X, ints(1, 2, 0)),
    use("Slice", X, starts=[1, -3], ends=[9, -1], axes=[1, 2], opsets=(7, 9)),
    use("Slice", X, ints(-1), ints(-9), ints(2), ints(-2), opsets=(10, 26)),
    use("Split", X, axis=2, split=[1, 3], outputs=2, opsets=(7, 12)),
    use("Pad", X, pads=[0, 1, 2, 0, 0, 1], value=1.5, opsets=(7, 10)),
    use("Pad", X, ints(0, 1, 2, 0, 0, 1), mode="reflect", opsets=(11, 26)),
    use("Gather", X, ints([0, 2], [1, 1]), axis=1),
    use("GatherElements", X, PICKS, axis=2),
    use("GatherND", X, ints([0, 2], [1, -1])),
    use("Scatter", X, PICKS, normal(2, 2, 1), axis=2),
    use("ScatterElements", X, PICKS, normal(2, 2, 1), axis=2),
    use("ScatterND", X, ints([0, 2], [1, 1]), normal(2, 4)),
    use("TopK", X, k=2, outputs=2, opsets=(7, 9)),
    use("TopK", X.round(), ints(2), axis=1, outputs=2, opsets=(10, 26)),
    use("CumSum", X, np.int64(1), exclusive=1, reverse=1),
    use("OneHot", ints([0, 2], [5, 1]), np.int64(3), floats(-1, 2), axis=1),
    use("Compress", X, np.array([True, False, True]), axis=2),
    use("Unique", X.round() + 0, sorted=0, outputs=4),
    use("Unique", ints([2, 1, 2, 0], [3, 1, 3, 5]), axis=1, outputs=4),
    use("ReverseSequence", X, ints(2, 3), batch_axis=0, time_axis=1),
    use("Trilu", X, np.int64(-1), upper=0),
    use("EyeLike", X[0], k=1),
    use("Det", normal(2, 3, 3)),
    use("Einsum", X, normal(2, 4, 5), equation="b...j, bjk -> k...b"),
    use("Einsum", normal(3, 3, 2), Y, equation="iiz,ia"),
    use("MatMul", X, normal(4)),
    use("Gemm", X[0], normal(5, 3), normal(5), alpha=0.5, beta=2.0, transA=1, transB=1),
    use("DepthToSpace", IMAGE, blocksize=2),
    use("DepthToSpace", IMAGE, blocksize=2, mode="CRD", opsets=(11, 26)),
    use("SpaceToDepth", IMAGE, blocksize=2),
    use("Conv", IMAGE, normal(4, 4, 3, 2), normal(4), group=2, pads=[1, 0, 2, 1], strides=[2, 1]),
    use("MaxPool", IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 1]),
    *(use("MaxPool", IMAGE.round(), kernel_shape=[3, 2], pads=[1, 0, 1, 1], storage_order=order,
          outputs=2, opsets=(8, 26)) for order in (0, 1)),
    use("MaxUnpool", normal(1, 2, 2), ints([[1, 2], [4, 7]]), kernel_shape=[2], strides=[2]),
    use("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 1], count_include_pad=1),
    use("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[0] * 4, strides=[2, 2], ceil_mode=1,
        count_include_pad=1, opsets=(19, 26)),
    use("LpPool", IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 1], p=3),
    use("LpPool", IMAGE, kernel_shape=[3, 1], strides=[2, 2], ceil_mode=1, opsets=(18, 26)),
    *(use(f"Global{kind}Pool", IMAGE, opsets=(7, 21)) for kind in ("Average", "Max", "Lp")),
    use("MaxRoiPool", IMAGE, floats([1, 0, 1, 6, 9], [0, 3, 3, 20, 5]), pooled_shape=[2, 3],
        spatial_scale=0.5, opsets=(7, 21)),
    use("BatchNormalization", IMAGE, CHANNELS, -CHANNELS, CHANNELS / 2, np.abs(CHANNELS)),
    use("BatchNormalization", X, X[0], X[1], UNIT[0], POSITIVE[1], spatial=0, opsets=(7, 8)),
    use("InstanceNormalization", IMAGE, CHANNELS, -CHANNELS, epsilon=0.1),
    use("GroupNormalization", IMAGE, CHANNELS, -CHANNELS, num_groups=2),
    use("LayerNormalization", X, X[0], X[1], axis=1, outputs=3),
    use("RMSNormalization", X, normal(4)),
    use("MeanVarianceNormalization", IMAGE),
    use("MeanVarianceNormalization", X, axes=[0, 2]),
    *(use("LpNormalization", X * (Y > 0), p=order) for order in (1, 2)),
    use("LRN", IMAGE, size=3, alpha=0.5),
    use("DFT", normal(2, 5, 3, 1), np.int64(8), onesided=1),
    use("DFT", normal(2, 5, 3, 2), np.int64(2), inverse=1),
    use("STFT", normal(2, 30, 1), np.int64(4), normal(8), np.int64(8)),
    use("STFT", normal(1, 17, 1), np.int64(3), None, np.int64(6), onesided=0),
    use("MelWeightMatrix", *ints(20, 256, 16000), *floats(50, 7600)),
    use("Col2Im", normal(2, 8, 12), ints(5, 4), ints(2, 2), pads=[1, 0, 1, 1], strides=[2, 1]),
    use("Col2Im", normal(2, 8, 9), ints(5, 4), ints(2, 2), fed=(0, 2), dilations=[2, 1]),
]  # fmt: skip


@pytest.mark.parametrize(
    ("operator", "operands", "options"), [case for group in USES for case in group]
)
def test_version(operator, operands, options):
    assert_like_onnxruntime(operator, *operands, **options)


def test_every_tensor_operator_has_a_meaning_in_every_opset_from_7():
    not_for_tensors = ("String", "Regex", "ImageDecoder", "TfIdf")
    missing = set()
    for name in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}:
        for opset in range(7, onnx.defs.onnx_opset_version() + 1):
            if onnx.defs.has(name, opset):
                schema = onnx.defs.get_schema(name, opset)
                converted = schema.since_version in all_converters().get(("", name), {})
                if not (converted or has_function_body(schema)):
                    missing.add(name)
    assert [name for name in missing if not any(word in name for word in not_for_tensors)] == []


@pytest.mark.covers("Cast", oracle="numpy")
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize(
    ("round_mode", "expected"),
    [("up", [1, 2, 2, 2]), ("nearest", [1, 1, 2, 2]), ("down", [1, 1, 1, 1])],
)
def test_cast_to_powers_of_two(round_mode, expected, saturate):
    x = floats(1, 1.25, 1.5, 1.75, 0, 1e-40, np.inf, np.nan)
    extremes = [2.0**-127, 2.0**-127, 2.0**127] if saturate else [np.nan] * 3
    options = {"to": onnx.TensorProto.FLOAT8E8M0, "round_mode": round_mode, "saturate": saturate}
    (y,) = Case("Cast", x, opset=24, **options).quantir()
    np.testing.assert_array_equal(y.astype(float), [*expected, *extremes, np.nan])


@pytest.mark.parametrize(
    "dtype", [np.uint8, np.uint16, np.int32, ml_dtypes.uint4, ml_dtypes.bfloat16]
)
def test_cast_of_an_array_that_went_through_a_pickle(dtype):
    x = pickle.loads(pickle.dumps(ints(3, 200, 70000).astype(dtype)))
    assert_identical(Case("Cast", x, to=onnx.TensorProto.FLOAT).quantir(), [x.astype(np.float32)])


@pytest.mark.covers("Erf", oracle="numpy")
def test_erf_is_accurate_in_its_tails_too():
    x = np.append(np.linspace(-6, 6, 20001), [-np.inf, -1e30, 1e-20, 1e5, np.inf]).astype(
        np.float32
    )
    expected = np.array([math.erf(value) for value in x])
    # Two float32 steps: one for the polynomial and its sums, one for numpy's tanh.
    np.testing.assert_allclose(Case("Erf", x).quantir()[0], expected, rtol=2**-22)


@pytest.mark.covers("GroupNormalization", oracle="numpy")
def test_group_normalization_had_one_scale_per_group_in_opset_18():
    scale, bias = floats(2, 3), floats(-1, 1)
    old = Case("GroupNormalization", IMAGE, scale, bias, num_groups=2, opset=18)
    groups = IMAGE.reshape(2, 2, -1)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    assert_close(old.quantir(), [(y * scale[:, None] + bias[:, None]).reshape(IMAGE.shape)])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Einsum", X, equation="ij->i"), "does not fit"),
        (Case("Einsum", X, equation="ijk->z"), "output of equation"),
        (Case("Det", X), "sides of the matrix"),
        (Case("DepthToSpace", IMAGE, blocksize=3), "cannot reshape"),
        (Case("Split", X, ints(1, 1), axis=2, outputs=2), "must add up"),
        (Case("ReverseSequence", X, ints(1, 3, 1)), "longer than the input"),
        (Case("TensorScatter", X, X[:, :2], ints(0, 2), opset=24), "outside the cache"),
        (Case("STFT", normal(1, 9, 1), np.int64(0), normal(4)), "frame_step"),
        (Case("STFT", normal(1, 3, 1), np.int64(2), normal(4)), "no frame fits"),
        (Case("DFT", normal(1, 4, 2), onesided=1), "last axis"),
        (Case("MaxUnpool", normal(1, 1, 1), ints([[-1]]), kernel_shape=[2]), "negative"),
        (Case("LayerNormalization", X, normal(5)), "does not fit"),
        (Case("InstanceNormalization", IMAGE, normal(1), normal(1)), "of the channels"),
    ],
)
def test_misuse_is_named(case, message):
    with pytest.raises(quantir.QuantirError, match=message):
        case.quantir()
