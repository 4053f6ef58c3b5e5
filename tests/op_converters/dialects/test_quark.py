import ml_dtypes
import numpy as np
import pytest

import quantir
from tests.support.dialects import F, assert_gives
from tests.support.models import Case, assert_identical

NAMES = ("com.amd.quark.Extended", "com.vai.quantize.Vitis")
QUANTIZE, DEQUANTIZE = (f"{NAMES[0]}{step}Linear" for step in ("Quantize", "Dequantize"))
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]
BFLOAT16 = ml_dtypes.bfloat16
SCALE = F([0.5, 0.3])


def under_both_names(op_type):
    names = [name + op_type for name in NAMES]
    cases = [pytest.param(name, marks=pytest.mark.covers(name, oracle="numpy")) for name in names]
    return pytest.mark.parametrize("operator", cases)


@under_both_names("QuantizeLinear")
@pytest.mark.parametrize("dtype", INTEGERS)
def test_quantizing_adds_the_zero_point_exactly_and_defaults_to_axis_0(operator, dtype):
    info = np.iinfo(dtype)
    x = F([[-1e12, -0.75, -0.25, 0.25, 0.75, 1.25, 1e3, 1e8, 1e12]] * 2)
    zero_point = np.array([5, info.max - 2], dtype)
    steps = np.rint(x / SCALE[:, None]).astype(np.int64) + zero_point[:, None]
    expected = steps.clip(info.min, info.max).astype(dtype)
    assert_gives(Case(operator, x, SCALE, zero_point), expected)
    assert_gives(Case(operator, x.T, SCALE, zero_point, axis=-1), expected.T)


@under_both_names("DequantizeLinear")
@pytest.mark.parametrize("dtype", INTEGERS)
def test_dequantizing_subtracts_exactly(operator, dtype):
    info = np.iinfo(dtype)
    codes = np.array([[info.min, 1, info.max - 1, info.max]] * 2, dtype)
    zero_point = np.array([5, info.max - 2], dtype)
    expected = F(codes.astype(np.int64) - zero_point[:, None]) * SCALE[:, None]
    assert_gives(Case(operator, codes, SCALE, zero_point), expected)


def test_bfloat16_codes_are_scaled_and_shifted():
    parameters = F(0.5), np.array(1, BFLOAT16)
    (codes,) = Case(QUANTIZE, F([0, 128, 129, -3]), *parameters).quantir()
    assert_identical([codes], [np.array([1, 256, 260, -5], BFLOAT16)])
    assert_identical(Case(DEQUANTIZE, codes, *parameters).quantir(), [F([0, 127.5, 129.5, -3])])


def test_float16_codes_saturate():
    parameters, codes = (F(1), np.float16(0)), np.float16([2048, 65504, -65504])
    assert_gives(Case(QUANTIZE, F([2049, 1e6, -np.inf]), *parameters), codes)
    assert_gives(Case(DEQUANTIZE, codes, *parameters), F(codes))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(QUANTIZE, F([1]), F(2), np.float16(0)), "need scale 1"),
        (Case(DEQUANTIZE, np.float16([1]), F(1), np.float16(1)), "zero point 0"),
        (Case(QUANTIZE, F([[1, 2]]), SCALE, np.int32([0, 0])), "sizes of the axis"),
        (Case(QUANTIZE, F([1]), F(1), np.int64(0)), "int64"),
        (Case(DEQUANTIZE, np.int8([1]), F(1), np.uint32(0)), "uint32"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(quantir.QuantirError, match=message):
        case.quantir()
