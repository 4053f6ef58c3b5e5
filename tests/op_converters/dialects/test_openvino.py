from itertools import combinations

import numpy as np
import pytest

import quantir
from tests.support.dialects import F, around_ties, assert_gives, primitives
from tests.support.models import Case, assert_close, assert_identical

FAKE_QUANTIZE = "org.openvinotoolkit.FakeQuantize"
covers = pytest.mark.covers(FAKE_QUANTIZE, oracle="numpy")


def specified(x, low, high, out_low, out_high, levels):
    with np.errstate(all="ignore"):
        level = np.rint((x - low) / (high - low) * (levels - 1))
        inside = level / (levels - 1) * (out_high - out_low) + out_low
    outside = [x <= np.minimum(low, high), x > np.maximum(low, high)]
    return np.select(outside, [out_low, out_high], inside)


def assert_same_levels(case, levels):
    """`dequantize` rounds once and the formula three times, each by 2^-24 of the range at most."""
    operands = list(case.arrays.values())
    result, width = case.quantir(), np.max(operands[4] - operands[3])
    assert_close(result, [specified(*operands, levels)], rtol=0, atol=2.0**-22 * width)
    assert_gives(case, result[0])
    assert primitives(case)[-1] == "dequantize"


@covers
@pytest.mark.parametrize(
    ("bounds", "levels"),
    [
        ((-1, 1, -1, 1), 256),
        ((1, 3, 1, 3), 5),
        ((2, -1, 0.5, 3), 16),
        ((-1, 2, 4, -3), 7),
        ((0.5, 0.5, -1, 1), 2),
        ((0, 0, 0, 0), 255),
        ((0, 4, 0, 4), 2**20),
    ],
)
@pytest.mark.parametrize("fed", [(0,), range(5)])
def test_levels_that_no_codes_hold_follow_the_formula(bounds, levels, fed):
    operands = around_ties(20, 0.25), *F(bounds)
    assert_gives(
        Case(FAKE_QUANTIZE, *operands, levels=levels, fed=fed), specified(*operands, levels)
    )


@covers
@pytest.mark.parametrize(
    ("levels", "zero"),
    [(256, 0), (256, 128), (256, 100), (256, 37), (255, 127), (16, 8), (1024, 3)],
)
@pytest.mark.parametrize("shape", [(), (3, 1)])
def test_levels_that_include_zero_become_codes(levels, zero, shape):
    rng = np.random.default_rng(0)
    scale = rng.uniform(0.01, 0.02, shape)
    steps = rng.integers(-levels, levels, (3, 400)) + rng.uniform(-0.49, 0.49, (3, 400))
    bounds = F(-zero * scale), F((levels - 1 - zero) * scale)
    case = Case(FAKE_QUANTIZE, F(steps * scale), *bounds, *bounds, levels=levels)
    assert_same_levels(case, levels)
    assert (primitives(case)[0] == "quantize") == (zero % 2 == 0)


@pytest.mark.parametrize("low", range(-4, 1))
@pytest.mark.parametrize("levels", [5, 9])
def test_ties_go_to_the_even_level(low, levels):
    operands = np.arange(-24, 40, dtype=F) / 4, *F([low, low + levels - 1] * 2)
    assert_gives(Case(FAKE_QUANTIZE, *operands, levels=levels), specified(*operands, levels))


def test_stored_weights_get_the_formulas_levels_even_beside_ties():
    bounds = F([-127 * 0.3, 127 * 0.3] * 2)
    assert_same_levels(Case(FAKE_QUANTIZE, around_ties(130, 0.3), *bounds, levels=255, fed=()), 255)


@pytest.mark.parametrize("source", [(0.1, 0.8), (2, -1), (0.5, 0.5), (-2, 1.75), (-1, 2.75)])
def test_the_input_may_have_another_range(source):
    x = np.random.default_rng(0).normal(0, 2, 500)
    assert_same_levels(Case(FAKE_QUANTIZE, F(x), *F([*source, 0, 1.5]), levels=16), 16)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_floats(dtype):
    operands = np.arange(-9, 9, dtype=dtype) / 4, *np.array([-1, 1, -1, 1], dtype)
    assert_gives(Case(FAKE_QUANTIZE, *operands, levels=5), specified(*operands, 5))


@pytest.mark.parametrize(("low", "high"), [(-8, 7), (-7, 7), (-3, 12)])
def test_nan_becomes_the_lowest_code(low, high):
    case = Case(FAKE_QUANTIZE, F([np.nan]), *F([low, high] * 2), levels=high - low + 1)
    assert_identical(case.quantir(), [F([low])])


@pytest.mark.other_compilers
@pytest.mark.parametrize(
    ("levels", "zero"), [(256, 0), (256, 128), (256, 37), (255, 127), (16, 8), (256, 20.3)]
)
def test_openvino_differs_only_beside_ties(levels, zero):
    openvino, rng = pytest.importorskip("openvino"), np.random.default_rng(0)
    scale = rng.uniform(0.01, 0.02, (4, 1, 1))
    steps = rng.uniform(-3, levels + 2, (1, 4, 500, 500))
    bounds = F(-zero * scale), F((levels - 1 - zero) * scale)
    case = Case(FAKE_QUANTIZE, F((steps - zero) * scale), *bounds, *bounds, levels=levels)
    (x,), core = case.inputs.values(), openvino.Core()
    model = core.read_model(case.model.SerializeToString())
    reference = openvino.Tensor(openvino.Type.f32, x.shape)
    assert model.evaluate([reference], [openvino.Tensor(x)])
    on_cpu = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
    results = {"quantir": case.quantir()[0], "reference": reference.data, "CPU": on_cpu}
    beside_tie = np.abs(steps % 1 - 0.5) <= 2.0**-22 * levels  # four roundings of the range
    for one, other in combinations(results, 2):
        moved = np.rint(np.abs(results[one] - results[other]) / scale)
        print(f"{one} and {other} differ in {np.count_nonzero(moved)} of a million")
        assert np.all(moved <= beside_tie)


def test_one_level_is_refused():
    with pytest.raises(quantir.QuantirError, match="levels=1"):
        Case(FAKE_QUANTIZE, F([1]), *F([0, 1, 0, 1]), levels=1).quantir()
