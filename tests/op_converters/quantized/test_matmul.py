import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import quantir
from tests.support.models import Case, assert_identical
from tests.support.quantized import (
    EIGHT_BIT,
    FLOAT8,
    assert_matches_onnxruntime,
    centered,
    requantized,
    samplers,
)

ONE = np.float32(1)
OUTPUT_STEP = 0.5  # leaves most results of the sampled operands unsaturated


def operands(s, kinds=EIGHT_BIT, *, smallest=1):
    """Two operands in any pairing of types, whose batch axes broadcast."""
    rows, inner, columns = s.shape(3, smallest, s.pick(3, 19))
    batch = s.shape(s.pick(0, 1, 2), 1, 3)
    left = s.codes(s.pick(*kinds), (*s.broadcastable(batch), rows, inner))
    return left, s.codes(s.pick(*kinds), (*s.broadcastable(batch), inner, columns))


def plain_operands(s):
    """What ONNX Runtime has kernels for: no int8 by uint8, and no batches of weights."""
    left, right = s.pick((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    rows, inner, columns = s.shape(3, 1, 40)
    batch = s.shape(s.between(0, 2), 1, 2)
    return s.codes(left, (*batch, rows, inner)), s.codes(right, (inner, columns))


def row_parameters(s, left):
    """Scale and zero point as a model has them, and then as numpy broadcasts them."""
    shape = s.pick((), left.shape[-2:-1], (*left.shape[:-1], 1))
    parameters = s.parameters(left.dtype, shape)
    return parameters, [v[:, None] if v.ndim == 1 else v for v in parameters]


def column_parameters(s, right):
    shape = s.pick((), right.shape[-1:], (*right.shape[:-2], 1, right.shape[-1]))
    return s.parameters(right.dtype, shape)


@pytest.mark.covers("MatMulInteger", oracle="onnxruntime")
@given(samplers)
def test_matmul_integer_matches_onnxruntime(s):
    left, right = plain_operands(s)
    zero_points = s.codes(left.dtype), s.codes(right.dtype, s.pick((), right.shape[-1:]))
    optional = [s.pick(zero_point, zero_point, None) for zero_point in zero_points]
    assert_matches_onnxruntime(s.case("MatMulInteger", left, right, *optional))


@pytest.mark.covers("MatMulInteger", "QLinearMatMul", oracle="numpy")
@given(samplers)
def test_per_row_and_per_column_parameters_in_every_pairing(s):
    left, right = operands(s, smallest=s.pick(0, 1, 3))
    (a, (a_scale, a_zero)), w = row_parameters(s, left), column_parameters(s, right)
    sums = (centered(left, a_zero) @ centered(right, w[1])).astype(np.int32)
    assert_identical(s.case("MatMulInteger", left, right, a[1], w[1]).quantir(), [sums])
    shape = s.pick((), sums.shape[-1:], (sums.shape[-2], 1))
    y = s.parameters(s.pick(*EIGHT_BIT), shape, OUTPUT_STEP)
    case = s.case("QLinearMatMul", left, *a, right, *w, *y)
    assert_identical(case.quantir(), [requantized(sums, a_scale, w[0], *y)])


@given(samplers)
def test_vector_operands(s):
    shapes = s.pick([(5,), (5, 3)], [(2, 4, 5), (5,)], [(5,), (5,)], [(5,), (2, 5, 3)])
    left, right = (s.codes(s.pick(*EIGHT_BIT), shape) for shape in shapes)
    a, w = s.parameters(left.dtype), s.parameters(right.dtype)
    y = s.parameters(np.uint8, near=OUTPUT_STEP)
    sums = np.asarray(centered(left, a[1]) @ centered(right, w[1]), np.int32)
    real = np.asarray(sums.astype(np.float32) * (a[0] * w[0]))
    for case, expected in [
        (s.case("MatMulInteger", left, right, a[1], w[1]), sums),
        (s.case("QLinearMatMul", left, *a, right, *w, *y), requantized(sums, a[0], w[0], *y)),
        (s.case("com.microsoft.MatMulIntegerToFloat", left, right, a[0], w[0], a[1], w[1]), real),
    ]:
        assert_identical(case.quantir(), [expected])


@pytest.mark.parametrize("fed", [(0,), (0, 1)])
@pytest.mark.parametrize("inner", [2, 64, 4099, 70_000])
def test_sums_never_saturate_and_wrap_only_in_32_bits(inner, fed):
    left, right = np.full((2, inner), 255, np.uint8), np.tile(np.int8([127, -128]), (inner, 1))
    expected = (centered(left, None) @ centered(right, None)).astype(np.int32)
    assert_identical(Case("MatMulInteger", left, right, fed=fed).quantir(), [expected])


@pytest.mark.covers("QLinearMatMul", oracle="onnxruntime")
@given(samplers)
def test_qlinear_matmul_matches_onnxruntime(s):
    left, right = plain_operands(s)
    opset, real = s.pick((10, np.float32), (21, np.float32), (21, np.float16))
    a, w, y = (
        (scale.astype(real), zero_point)
        for scale, zero_point in (
            s.parameters(left.dtype),
            s.parameters(right.dtype, s.pick((), right.shape[-1:])),
            s.parameters(left.dtype, near=OUTPUT_STEP),
        )
    )
    assert_matches_onnxruntime(s.case("QLinearMatMul", left, *a, right, *w, *y, opset=opset))


@pytest.mark.covers("QLinearMatMul", oracle="numpy")
@pytest.mark.parametrize("dtype", FLOAT8)
def test_qlinear_matmul_of_float8(dtype, rng):
    left, right = rng.integers(-8, 9, (2, 4, 4))  # exact in every float8 type, and so are the sums
    zero, scales = np.zeros((), dtype), np.float32([1, 2, 0.5, 4096])
    case = Case(
        "QLinearMatMul",
        *(left.astype(dtype), ONE, zero, right.astype(dtype), scales, zero, ONE * 2, zero),
    )
    largest = float(ml_dtypes.finfo(dtype).max)
    expected = np.clip(left @ right * scales / 2, -largest, largest).astype(dtype)
    assert_identical(case.quantir(), [expected])


@pytest.mark.covers("com.microsoft.QGemm", oracle="onnxruntime")
@given(samplers)
def test_qgemm_matches_onnxruntime(s):
    left, right = plain_operands(s)
    left = left.reshape(-1, len(right))
    rows, columns = len(left), right.shape[1]
    shape = s.pick((), (columns,), (rows, 1), (rows, columns))
    bias = s.pick(s.codes(np.int16, shape).astype(np.int32), None)
    y = s.pick(s.parameters(left.dtype, near=OUTPUT_STEP), ())
    flips = {"transA": int(s.flip()), "transB": int(s.flip())}
    case = s.case(
        "com.microsoft.QGemm",
        *(left.T.copy() if flips["transA"] else left, *s.parameters(left.dtype)),
        right.T.copy() if flips["transB"] else right,
        *s.parameters(right.dtype, s.pick((), (columns,))),
        *(bias, *y),
        alpha=s.pick(1.0, 0.5, 1.3),
        **flips,
    )
    assert_matches_onnxruntime(case)


@pytest.mark.covers("com.microsoft.QGemm", oracle="numpy")
@given(samplers)
def test_qgemm_in_every_pairing(s):
    rows, inner, columns = s.shape(3, 0, 5)
    left, right = (s.codes(s.pick(*EIGHT_BIT), d) for d in [(rows, inner), (inner, columns)])
    a, w = s.parameters(left.dtype), (s.scales(columns), s.codes(right.dtype))
    y = s.parameters(s.pick(*EIGHT_BIT), near=OUTPUT_STEP)
    bias = s.codes(np.int16, columns).astype(np.int32)
    sums = centered(left, a[1]) @ centered(right, w[1]) + bias
    case = s.case("com.microsoft.QGemm", left, *a, right, *w, bias, *y)
    assert_identical(case.quantir(), [requantized(sums, a[0], w[0], *y)])


@pytest.mark.covers("com.microsoft.MatMulIntegerToFloat", oracle="onnxruntime")
@given(samplers)
def test_matmul_integer_to_float_matches_onnxruntime(s):
    left, right = plain_operands(s)
    a_scale, a_zero = s.parameters(left.dtype)
    w_scale, w_zero = s.parameters(right.dtype, s.pick((), right.shape[-1:]))
    scales = s.pick((a_scale, w_scale), (w_scale, a_scale))
    bias = s.pick(s.reals(right.shape[-1]), None)
    assert_matches_onnxruntime(
        s.case("com.microsoft.MatMulIntegerToFloat", left, right, *scales, a_zero, w_zero, bias)
    )


@pytest.mark.covers("com.microsoft.MatMulIntegerToFloat", oracle="numpy")
@given(samplers)
def test_matmul_integer_to_float_per_row_leaves_the_bias_unscaled(s):
    """ONNX Runtime multiplies the bias by a per-row scale."""
    (left, right), real = operands(s, smallest=s.pick(0, 2)), s.pick(np.float32, np.float16)
    a_scale, a_zero = s.parameters(left.dtype, (left.shape[-2], 1))
    w_scale, w_zero = column_parameters(s, right)
    a_scale, w_scale, bias = (v.astype(real) for v in (a_scale, w_scale, s.reals(right.shape[-1])))
    sums = (centered(left, a_zero) @ centered(right, w_zero)).astype(np.float32)
    expected = (sums * (a_scale.astype(np.float32) * w_scale) + bias).astype(real)
    case = s.case(
        "com.microsoft.MatMulIntegerToFloat", left, right, a_scale, w_scale, a_zero, w_zero, bias
    )
    assert_identical(case.quantir(), [expected])


@pytest.mark.covers("com.microsoft.DynamicQuantizeMatMul", oracle="onnxruntime")
@given(samplers)
def test_dynamic_quantize_matmul(s):
    left, right = plain_operands(s)
    scale, zero_point = s.parameters(right.dtype, s.pick((), right.shape[-1:]))
    optional = s.pick(zero_point, None), s.pick(s.reals(right.shape[-1]), None)
    assert_matches_onnxruntime(
        s.case("com.microsoft.DynamicQuantizeMatMul", s.reals(left.shape), right, scale, *optional)
    )


@pytest.mark.covers("com.microsoft.MatMulInteger16", oracle="numpy")
@given(samplers)
def test_matmul_integer16_wraps_in_32_bits(s):
    left, right = operands(s, [np.int16, np.uint16], smallest=s.pick(0, 1))
    result = np.uint32 if left.dtype == right.dtype == np.uint16 else np.int32
    expected = (centered(left, None) @ centered(right, None)).astype(result)
    assert_identical(s.case("com.microsoft.MatMulInteger16", left, right).quantir(), [expected])


SQUARE, WIDE = np.ones((3, 3), np.uint8), np.ones((3, 5), np.uint8)
TO_FLOAT = "com.microsoft.MatMulIntegerToFloat"


@pytest.mark.parametrize(
    ("operator", "inputs", "message"),
    [
        ("MatMulInteger", (SQUARE, SQUARE, SQUARE[:1]), "summed axis"),
        ("MatMulInteger", (SQUARE, SQUARE, None, SQUARE[:, :1]), "summed axis"),
        ("MatMulInteger", (SQUARE, WIDE, None, SQUARE[0]), "does not fit"),
        ("MatMulInteger", (SQUARE, SQUARE, np.int8(0)), "types differ"),
        ("MatMulInteger", (WIDE, SQUARE), "differ"),
        (TO_FLOAT, (SQUARE, SQUARE, ONE, ONE, SQUARE[0]), "ambiguous"),
        (TO_FLOAT, (SQUARE, WIDE, np.ones(3, np.float32), ONE), "each output column"),
        (TO_FLOAT, (SQUARE, SQUARE[:, :1], ONE, np.ones(3, np.float32)), "does not fit"),
    ],
)
def test_parameters_that_do_not_fit(operator, inputs, message):
    with pytest.raises(quantir.QuantirError, match=message):
        Case(operator, *inputs).quantir()
