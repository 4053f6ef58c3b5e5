import numpy as np
import pytest

import quantir
from tests.support.dialects import QONNX, F, assert_gives, by_qonnx, in_every_domain, primitives
from tests.support.models import Case, assert_identical

FLOAT_QUANT = f"{QONNX}.FloatQuant"
FLOAT8 = [(4, 3, 7, 448), (4, 3, 8, 240), (5, 2, 15, 57344), (5, 2, 16, 57344)]
OTHERS = [(2, 1, 1, 6), (3, 2, 3, 1000), (2, 3, 1, 7.5), (4, 3, 7, 240), (5, 10, 15, 65504)]
"""The bits of the exponent and of the mantissa, the bias and the largest value."""
FLAGS = {"has_inf": 0, "has_nan": 1, "has_subnormal": 1, "saturation": 1}


def magnitudes(exponent_bits, mantissa_bits, bias, largest):
    """The value of every bit pattern without a sign, in order."""
    exponent, mantissa = np.divmod(
        np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits
    )
    values = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (exponent.clip(1) - bias)
    return values[values <= largest]


def samples(form):
    """Every value, the ties and quarters between them, and overflows."""
    values = magnitudes(*form)
    x = np.interp(np.arange(4 * len(values)) / 4, np.arange(len(values)), values)
    return F(np.outer([1, -1], [*x, values[-1] * 1.01, values[-1] * 3]))


def specified(x, form, mode):
    positive = magnitudes(*form)
    values = np.concatenate([-positive[:0:-1], positive])
    position = np.interp(x, values, np.arange(len(values)) - (len(positive) - 1))
    rounding = {"ROUND": np.rint, "FLOOR": np.floor, "CEIL": np.ceil}[mode]
    return F(values[rounding(position).astype(int) + len(positive) - 1])


@pytest.mark.covers(FLOAT_QUANT, oracle="numpy")
@pytest.mark.parametrize("form", FLOAT8 + OTHERS)
@pytest.mark.parametrize("mode", ["ROUND", "FLOOR", "CEIL"])
def test_the_result_is_a_neighbouring_value_of_the_format(form, mode):
    x, scale = samples(form), F([[0.25], [2]])
    case = Case(FLOAT_QUANT, x * scale, scale, *F(form), rounding_mode=mode)
    assert_gives(case, specified(x, form, mode) * scale)
    is_qdq = primitives(case) == ["quantize", "dequantize"]
    assert is_qdq == (form in FLOAT8 and mode == "ROUND")


@in_every_domain("FloatQuant", oracle="qonnx")
def test_agreement_with_qonnx(operator):
    for form in FLOAT8 + OTHERS:
        for flags in ({}, {"saturation": 0}, {"saturation": 0, "has_inf": 1}):
            case = Case(operator, samples(form) * F(0.3), F(0.3), *F(form), **FLAGS | flags)
            assert_identical(case.quantir(), [by_qonnx(case)])


def test_a_format_for_each_row_may_be_an_input():
    x, forms = samples(OTHERS[1]), F(OTHERS[:2]).T[..., None]
    expected = [specified(row, form, "ROUND") for row, form in zip(x, OTHERS, strict=False)]
    assert_gives(Case(FLOAT_QUANT, x, F(1), *forms, fed=range(6)), F(expected))


@pytest.mark.parametrize("form", [FLOAT8[0], OTHERS[0]])
def test_infinity_overflows(form):
    operands = F([np.inf, -np.inf, np.nan]), F(1), *F(form)
    assert_gives(Case(FLOAT_QUANT, *operands), F([form[3], -form[3], np.nan]))
    assert_gives(Case(FLOAT_QUANT, *operands, saturation=0, has_infinity=1), operands[0])


def test_an_overflow_must_have_a_value():
    with pytest.raises(quantir.QuantirError, match="has_inf or has_nan"):
        Case(FLOAT_QUANT, F([1]), F(1), *F(FLOAT8[0]), saturation=0).quantir()
