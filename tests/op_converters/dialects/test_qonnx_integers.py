import decimal
from itertools import product

import numpy as np
import pytest

import quantir
from tests.support.dialects import (
    QONNX,
    F,
    around_ties,
    assert_gives,
    by_qonnx,
    in_every_domain,
    primitives,
)
from tests.support.models import Case, assert_identical

QUANT, TRUNC = f"{QONNX}.Quant", f"{QONNX}.Trunc"
MODES = {
    "ROUND": decimal.ROUND_HALF_EVEN,
    "half_even": decimal.ROUND_HALF_EVEN,
    "CEIL": decimal.ROUND_CEILING,
    "floor": decimal.ROUND_FLOOR,
    "UP": decimal.ROUND_UP,
    "DOWN": decimal.ROUND_DOWN,
    "HALF_UP": decimal.ROUND_HALF_UP,
    "HALF_DOWN": decimal.ROUND_HALF_DOWN,
}
QUARTERS = np.arange(-80, 80, dtype=F).reshape(4, -1) / 4


def rounded(x, mode):
    numbers = [float(decimal.Decimal(float(v)).to_integral_value(MODES[mode])) for v in x.flat]
    return F(numbers).reshape(x.shape)


def integers(bits, signed, narrow):
    if signed:
        return narrow - 2.0 ** (bits - 1), 2.0 ** (bits - 1) - 1
    return 0, 2.0**bits - 1 - narrow


def specified(x, scale, zero_point, bits, signed=1, narrow=0, rounding_mode="ROUND"):
    steps = np.clip(x / scale + zero_point, *integers(bits, signed, narrow))
    return F((rounded(steps, rounding_mode) - zero_point) * scale)


@in_every_domain("Quant", "IntQuant", oracle="numpy")
def test_quant_follows_the_specification(operator):
    for mode, (signed, narrow, zero_point) in zip(
        MODES, [*product([0, 1], [0, 1], [0, 3])], strict=True
    ):
        operands = QUARTERS, F(0.5), F(zero_point), F(4)
        attributes = {"signed": signed, "narrow": narrow, "rounding_mode": mode}
        assert_gives(Case(operator, *operands, **attributes), specified(*operands, **attributes))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("zero_point", [0, 1, 2, -300, 0.25])
def test_every_rounding_mode_acts_after_the_zero_point(mode, zero_point):
    operands = QUARTERS, F(1), F(zero_point), np.int32(5)
    assert_gives(Case(QUANT, *operands, rounding_mode=mode), specified(*operands, 1, 0, mode))


@in_every_domain("Quant", "IntQuant", oracle="qonnx")
def test_quant_agrees_with_qonnx_beside_ties(operator):
    for mode, zero_point in product(MODES, [0, 128]):
        operands = around_ties(140, 0.3), F(0.3), F(zero_point), F(8)
        case = Case(operator, *operands, signed=int(not zero_point), narrow=1, rounding_mode=mode)
        assert_identical(case.quantir(), [by_qonnx(case)])


@pytest.mark.parametrize("bits", [1, 2, 3, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 32, 33, 64, 2.5])
@pytest.mark.parametrize("signed", [0, 1])
def test_any_bit_width(bits, signed):
    x = np.append(np.random.default_rng(0).normal(0, 2.0**bits / 20, 200), [np.inf, -np.inf, 0])
    for narrow, zero_point, mode in product([0, 1], [0, 1], ["ROUND", "HALF_UP"]):
        operands = F(x), F(0.1), F(zero_point), F(bits)
        case = Case(QUANT, *operands, signed=signed, narrow=narrow, rounding_mode=mode)
        assert_gives(case, by_qonnx(case))


@pytest.mark.parametrize("shape", [(1,), (4,), (3, 1), (2, 1, 1), (2, 3, 1), (5, 1, 1, 1)])
@pytest.mark.parametrize("fed", [(), (0,), (0, 1), (0, 1, 2, 3)])
@pytest.mark.parametrize("symbolic", [False, True])
def test_parameters_broadcast_and_may_be_inputs(shape, fed, symbolic):
    rng = np.random.default_rng(0)
    x, scale = F(rng.normal(0, 3, (2, 3, 4))), F(rng.uniform(0.1, 1, shape))
    for zero_point in (F(0), np.zeros(shape, F), F(rng.integers(-3, 4, shape))):
        case = Case(QUANT, x, scale, zero_point, F(4), fed=fed, symbolic=symbolic)
        assert_gives(case, specified(x, scale, zero_point, 4))


def test_a_bit_width_for_each_row():
    case = Case(QUANT, QUARTERS[[0, 3]], F(1), F(0), F([[1], [3]]))
    assert_gives(case, np.repeat(F([[-1], [3]]), 40, 1))


@pytest.mark.parametrize(
    ("bits", "attributes", "expected"),
    [
        (8, {}, ["quantize", "dequantize"]),
        (8, {"narrow": 1}, ["quantize", "max", "dequantize"]),
        (4, {"signed": 0}, ["quantize", "min", "dequantize"]),
        (3, {}, ["quantize", "max", "min", "dequantize"]),
        (16, {}, ["quantize", "dequantize"]),
    ],
)
def test_quant_is_a_qdq_pair_with_clamps_on_the_codes(bits, attributes, expected):
    assert primitives(Case(QUANT, QUARTERS, F(0.3), F(0), F(bits), **attributes)) == expected


@pytest.mark.parametrize(("bits", "nan"), [(4, -8), (32, -(2**31)), (40, np.nan)])
def test_nan_becomes_the_lowest_code_if_there_are_codes(bits, nan):
    assert_identical(Case(QUANT, F([np.nan]), F(1), F(0), F(bits)).quantir(), [F([nan])])


@in_every_domain("BipolarQuant", oracle="qonnx")
def test_bipolar_quant(operator):
    case = Case(operator, F([[-1e-30, -0.0, 0], [np.nan, -np.inf, 7]]), F([[0.5], [3]]))
    assert_gives(case, F([[-0.5, 0.5, 0.5], [-3, -3, 3]]))
    assert_gives(case, by_qonnx(case))
    assert primitives(case)[-1] == "dequantize"


@pytest.mark.parametrize("mode", ["floor", "CEIL", "ROUND"])
@pytest.mark.parametrize("zero_point", [0, 3, 4])
def test_trunc_follows_the_specification(mode, zero_point):
    x, scale, zero_point = QUARTERS * 2, F(0.5), F(zero_point)
    steps = (rounded(x / scale + zero_point, "ROUND")) / 4
    first = Case(TRUNC, x, scale, zero_point, F(6), F(4), rounding_mode=mode)
    assert_gives(first, (rounded(steps, mode) - zero_point) * scale)
    second = Case(TRUNC, x, scale, zero_point, F(6), F(2), F(4), rounding_mode=mode)
    assert_gives(second, (rounded(steps.clip(-8, 7), mode) - zero_point / 4) * 2)


@in_every_domain("Trunc", oracle="qonnx")
def test_trunc_agrees_with_qonnx(operator):
    given = around_ties(140, 0.3), F(0.3), F(8), F(8)
    first = Case(operator, *given, F(5), rounding_mode="FLOOR")
    assert_gives(first, by_qonnx(first))
    for signed, narrow in product([0, 1], [0, 1]):
        attributes = {"signed": signed, "narrow": narrow, "rounding_mode": "FLOOR"}
        second = Case(operator, *given, F(2.4), F(4), **attributes)
        second.model.opset_import[1].version = 2
        assert_gives(second, by_qonnx(second, version=2))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(QUANT, QUARTERS, F(1), F(0), F(4), rounding_mode="DPU_ROUND"), "DPU_ROUND"),
        (Case(QUANT, QUARTERS, F(1), F(0), F(0)), "at least 1"),
        (Case(QUANT, QUARTERS, F(1), F(0), F(np.nan), signed=0), "at least 1"),
        (Case(QUANT, QUARTERS, F(1), F(0), F(-1), fed=(0, 3)), "at least 1"),
        (Case(QUANT, QUARTERS, F([1, 2, 3]), F(0), F(4)), "broadcast"),
        (Case(QUANT, np.float16(QUARTERS), F(1), F(0), F(4)), "float16"),
        (Case(TRUNC, QUARTERS, F(1), F(0), F(8), F(4), signed=0), "output scale"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(quantir.QuantirError, match=message):
        case.quantir()
