import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

import quantir
from quantir.runtime.ir.builder import Builder
from tests.support.models import Case, assert_identical
from tests.support.quantized import (
    EIGHT_BIT,
    FLOAT8,
    FLOAT_CODES,
    INTEGER_CODES,
    assert_matches_onnxruntime,
    dequantized,
    repeated,
    samplers,
    saturated,
)

ONE = np.float32(1)


def layout(s, shape):
    """Attributes, the parameters' shape, and the way to spread the parameters over the data."""
    kind = s.pick("tensor", "axis", "blocks") if shape else "tensor"
    if kind == "tensor":
        return {}, s.pick((), (1,)), lambda parameter: parameter.reshape(())
    axis = s.between(-len(shape), len(shape) - 1)
    if kind == "axis":
        ones = [1] * (len(shape) - 1 - axis % len(shape))
        return {"axis": axis}, (shape[axis],), lambda parameter: parameter.reshape(-1, *ones)
    sizes = [1] * len(shape)
    sizes[axis] = s.between(2, 4)
    counts = tuple(-(-dim // size) for dim, size in zip(shape, sizes, strict=True))
    return {"axis": axis, "block_size": sizes[axis]}, counts, lambda v: repeated(v, sizes, shape)


def near_ties(s, dtype, scale, shape):
    """Multiples of half a step, over more than the whole range of the codes."""
    reach = 2 * 2 ** ml_dtypes.iinfo(dtype).bits
    return np.asarray(s.rng.integers(-reach, reach, shape) / 2 * scale, np.float32)


def onnx_type(dtype):
    return np_dtype_to_tensor_dtype(np.dtype(dtype))


@pytest.mark.covers("QuantizeLinear", "com.microsoft.QuantizeLinear", oracle="onnxruntime")
@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@given(samplers)
def test_quantize_matches_onnxruntime(domain, s):
    dtype, real = s.pick(*EIGHT_BIT, np.int16, np.uint16), s.pick(np.float32, np.float16)
    shape = s.shape(s.between(1, 4), 2, 5)
    attributes, counts, spread = layout(s, shape)
    if "block_size" in attributes and (domain or counts == (1,)):  # which ONNX Runtime refuses
        attributes, counts, spread = layout(s, ())
    if domain and dtype not in EIGHT_BIT:
        real = np.float32  # its only kernel for 16-bit codes
    scale, zero_point = s.parameters(dtype, counts)
    x = near_ties(s, dtype, spread(scale), shape).astype(real)
    operands = x, scale.astype(real), zero_point
    opset = s.pick(21, 23, 25)  # float16 divides in float32 before opset 23
    assert_matches_onnxruntime(
        s.case(f"{domain}QuantizeLinear", *operands, opset=opset, **attributes)
    )


@pytest.mark.covers("DequantizeLinear", "com.microsoft.DequantizeLinear", oracle="onnxruntime")
@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@given(samplers)
def test_dequantize_matches_onnxruntime(domain, s):
    dtype, shape = s.pick(*EIGHT_BIT, np.int16, np.uint16), s.shape(s.between(1, 4), 2, 5)
    attributes, counts, _ = layout(s, shape)
    if "block_size" in attributes and (domain or counts == (1,)):  # which ONNX Runtime refuses
        attributes, counts, _ = layout(s, ())
    scale = s.scales(counts, dtype=np.float32 if domain else s.pick(np.float32, np.float16))
    operands = s.codes(dtype, shape), scale, s.pick(s.codes(dtype, counts), None)
    assert_matches_onnxruntime(s.case(f"{domain}DequantizeLinear", *operands, **attributes))


@pytest.mark.covers("QuantizeLinear", "DequantizeLinear", oracle="numpy")
@pytest.mark.parametrize("dtype", INTEGER_CODES)
@given(samplers)
def test_integer_codes_in_every_layout(dtype, s):
    """Negative axes, equal sizes, short last blocks, ties, odd zero points and empty tensors."""
    shape = s.shape(s.between(0, 4), s.pick(0, 1, 3, 3), 5)
    attributes, counts, spread = layout(s, shape)
    scale, zero_point = s.parameters(dtype, counts)
    x = near_ties(s, dtype, spread(scale), shape)
    codes = saturated(x / spread(scale), spread(zero_point))
    case = s.case("QuantizeLinear", x, scale, zero_point, opset=25, **attributes)
    assert_identical(case.quantir(), [codes])
    fed = s.pick((), (0,), (0, 1, 2))
    case = Case("DequantizeLinear", codes, scale, zero_point, fed=fed, opset=25, **attributes)
    assert_identical(case.quantir(), [dequantized(codes, spread(scale), spread(zero_point))])


@pytest.mark.parametrize("opset", [10, 13, 19, 21, 23, 24, 25, 28])
def test_ties_go_to_even_before_the_zero_point_is_added(opset):
    x = np.float32([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5])
    case = Case("QuantizeLinear", x, ONE, np.uint8(7), opset=opset)
    assert_identical(case.quantir(), [np.uint8([5, 5, 7, 7, 9, 9])])


@pytest.mark.parametrize("dtype", INTEGER_CODES)
def test_huge_values_saturate_and_nan_is_the_lowest_code(dtype):
    x, info = np.float32([np.inf, 3e9, 1e38, -np.inf, -3e9, np.nan]), ml_dtypes.iinfo(dtype)
    case = Case("QuantizeLinear", x, ONE / 8, opset=25, output_dtype=onnx_type(dtype))
    assert_identical(case.quantir(), [np.array([info.max] * 3 + [info.min] * 3).astype(dtype)])


@pytest.mark.parametrize("real", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("opset", [19, 23])
def test_narrow_floats_round_to_nearest(real, opset):
    x = np.array([0.75, -0.75, 1.75, -1.75, 2.5], real)
    case = Case("QuantizeLinear", x, np.array(1, real), np.int8(0), opset=opset)
    assert_identical(case.quantir(), [np.int8([1, -1, 2, -2, 2])])


@pytest.mark.parametrize(
    ("scale", "precision", "expected"),
    [
        (np.float16(1), 0, 2048),
        (np.float16(1), TensorProto.FLOAT, 2049),
        (ONE, 0, 2049),
        (ONE, TensorProto.FLOAT16, 2048),
        (np.array(1, ml_dtypes.float8_e8m0fnu), 0, 2049),
    ],
)
def test_precision_is_the_type_of_the_division(scale, precision, expected):
    x = np.float32([2049])  # the first integer that float16 lacks
    case = Case("QuantizeLinear", x, scale, np.int16(0), opset=24, precision=precision)
    assert_identical(case.quantir(), [np.int16([expected])])


@pytest.mark.covers("QuantizeLinear", "DequantizeLinear", oracle="onnx.reference")
@pytest.mark.parametrize("dtype", FLOAT_CODES)
@pytest.mark.parametrize("saturate", [0, 1])
def test_float_codes(dtype, saturate):
    levels = np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    finite = np.unique(levels.astype(np.float32))
    finite = finite[np.isfinite(finite)]
    halves = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([finite, halves, halves * 1.001, finite * 3, np.float32([1e9, -1e9])])
    zero = np.zeros((), dtype)
    for case in (
        Case("QuantizeLinear", x * 2, ONE * 2, zero, opset=28, saturate=saturate),
        Case("DequantizeLinear", levels, np.float32(0.3), opset=28),
        Case("DequantizeLinear", np.tile(levels, 8), np.float32(0.3), zero, opset=28, fed=()),
    ):
        (ours,), (theirs,) = case.quantir(), case.reference()
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours.astype(np.float32), theirs.astype(np.float32))


@pytest.mark.parametrize("dtype", FLOAT8)
def test_saturate_decides_what_overflow_gives(dtype):
    def quantize(saturate):
        case = Case("QuantizeLinear", np.float32(1e9), ONE, np.zeros((), dtype), saturate=saturate)
        return float(case.quantir()[0])

    assert quantize(1) == float(ml_dtypes.finfo(dtype).max)
    assert not np.isfinite(quantize(0))


@given(samplers)
def test_dequantize_rounds_once_to_output_dtype(s):
    reals = np.float32, np.float16, ml_dtypes.bfloat16
    scale, result = s.scales(7, dtype=s.pick(*reals, ml_dtypes.float8_e8m0fnu)), s.pick(*reals)
    codes, zero_point = s.codes(np.int16, (3, 7)), s.codes(np.int16, 7)
    case = s.case(
        "DequantizeLinear", codes, scale, zero_point, opset=24, output_dtype=onnx_type(result)
    )
    expected = dequantized(codes, scale.astype(np.float32), zero_point).astype(result)
    assert_identical(case.quantir(), [expected])


@given(samplers)
def test_parameters_of_shape_1_need_no_axis(s):
    bias, scale = s.codes(np.int32, 5), s.scales(1)
    case = s.case("DequantizeLinear", bias, scale, np.zeros(1, np.int32), opset=13)
    assert_identical(case.quantir(), [bias.astype(np.float32) * scale])


@pytest.mark.covers("DynamicQuantizeLinear", oracle="onnxruntime")
@given(samplers)
def test_dynamic_quantize(s):
    x = s.reals(s.shape(s.between(0, 3), s.pick(0, 1, 2)), s.pick(1e-3, 1, 1e4))
    x = s.pick(x, x, np.abs(x), -np.abs(x), x * 0)
    assert_matches_onnxruntime(s.case("DynamicQuantizeLinear", x, outputs=3))


def test_dynamic_quantize_takes_ties_to_even_in_codes_and_zero_point():
    x = np.float32([-2.5, 0.5, 1.5, 252.5]) / 16
    expected = [np.uint8([0, 2, 4, 254]), np.array(ONE / 16), np.array(2, np.uint8)]
    assert_identical(Case("DynamicQuantizeLinear", x, outputs=3).quantir(), expected)


def test_dynamic_quantize_leaves_nan_out_of_the_range():
    case = Case("DynamicQuantizeLinear", np.float32([np.nan, 200, -55, np.nan]), outputs=3)
    assert_identical(case.quantir(), [np.uint8([0, 255, 0, 0]), np.float32(1), np.uint8(55)])


@pytest.mark.covers("quantir.QuantizeLinear", "quantir.DequantizeLinear", oracle="numpy")
@given(samplers)
def test_blocks_along_several_axes(s):
    dtype, rank = s.pick(*INTEGER_CODES), s.between(0, 4)
    counts, sizes = s.shape(rank, s.pick(0, 1, 1), 3), s.shape(rank, 1, 3)
    shape = tuple(np.multiply(counts, sizes))
    parameters = s.parameters(dtype, counts)
    scale, zero_point = (repeated(v, sizes, shape) for v in parameters)
    x = near_ties(s, dtype, scale, shape)
    codes = saturated(x / scale, zero_point)
    assert_identical(s.case("quantir.QuantizeLinear", x, *parameters).quantir(), [codes])
    case = s.case("quantir.DequantizeLinear", codes, *parameters)
    assert_identical(case.quantir(), [dequantized(codes, scale, zero_point)])


@given(samplers)
def test_builder_takes_a_block_size_for_each_axis(s):
    counts, sizes = s.shape(3, 1, 3), s.shape(3, 1, 4)
    even = [s.flip() for _ in range(3)]
    short = [0 if even[axis] else s.between(0, sizes[axis] - 1) for axis in range(3)]
    shape = tuple(np.multiply(counts, sizes) - short)
    parameters = s.parameters(np.int8, counts)
    scale, zero_point = (repeated(v, sizes, shape) for v in parameters)
    x, order = near_ties(s, np.int8, scale, shape), s.rng.permutation(3).tolist()
    blocks = tuple((axis, 0 if even[axis] else sizes[axis]) for axis in order)
    b = Builder()
    operands = [b.constant(v.transpose(order)) for v in parameters]
    codes = b.quantize(b.input("x", np.float32, [None] * 3), *operands, blocks)
    graph = b.finish({"codes": codes, "y": b.dequantize(codes, *operands, blocks)})
    expected = saturated(x / scale, zero_point)
    results = list(quantir.load(graph).run({"x": x}).values())
    assert_identical(results, [expected, dequantized(expected, scale, zero_point)])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("operator", "counts", "attributes", "message"),
    [
        ("DequantizeLinear", (4,), {}, "does not fit"),
        ("DequantizeLinear", (6,), {"axis": 2}, "out of range|cannot reshape"),
        ("DequantizeLinear", (4, 3), {}, "does not fit"),
        ("DequantizeLinear", (4, 3), {"block_size": 3}, "does not fit"),
        ("DequantizeLinear", (2, 3), {"block_size": 2}, "does not fit"),
        ("DequantizeLinear", (4, 3), {"block_size": -2}, "negative"),
        ("quantir.DequantizeLinear", (2, 4), {}, "does not fit"),
        ("quantir.DequantizeLinear", (2,), {}, "rank 2"),
    ],
)
def test_scales_that_do_not_fit(operator, counts, attributes, message, symbolic):
    operands = np.zeros((4, 6), np.int8), np.ones(counts, np.float32)
    with pytest.raises(quantir.QuantirError, match=message):
        Case(operator, *operands, fed=(0, 1), symbolic=symbolic, **attributes).quantir()


def test_output_dtype_must_agree_with_the_zero_point():
    with pytest.raises(quantir.QuantirError, match="output_dtype is int8"):
        Case("QuantizeLinear", ONE, ONE, np.uint8(0), output_dtype=TensorProto.INT8).quantir()


def test_a_zero_point_of_unknown_length_may_be_per_tensor():
    operands = np.float32([1, 2]), np.float32(0.5), np.uint8([3])
    (y,) = Case("QuantizeLinear", *operands, fed=(0, 2), symbolic=True).quantir()
    assert y.tolist() == [5, 7]
