import numpy as np
import pytest

import quantir
from tests.support.dialects import QONNX, F, assert_gives, by_qonnx, in_every_domain, primitives
from tests.support.models import Case

MULTI_THRESHOLD = f"{QONNX}.MultiThreshold"
LAYOUTS = [("", 2, 1), ("", 3, 2), ("", 4, 1), ("", 5, 1), ("NCW", 3, 1), ("NHWC", 4, 3)]


def operands(rank, channels, count):
    """Unsorted thresholds with repeats, which many of the inputs equal."""
    rng = np.random.default_rng(count)
    x = F(rng.integers(-9, 10, (3,) * rank))
    x.flat[:3] = np.nan, np.inf, -np.inf
    return x, F(rng.choice([*range(-8, 8), np.inf, -np.inf, np.nan], (channels, count)))


def counted(x, thresholds, axis):
    rows = np.broadcast_to(thresholds, (x.shape[axis], thresholds.shape[1]))
    counts = [(x[index] >= rows[index[axis]]).sum() for index in np.ndindex(x.shape)]
    return F(counts).reshape(x.shape)


@pytest.mark.covers(MULTI_THRESHOLD, oracle="numpy")
@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 15, 255, 256])
@pytest.mark.parametrize("fed", [(0,), (0, 1)])
def test_it_counts_the_thresholds_that_are_reached(count, fed):
    for (layout, rank, axis), channels in zip(
        [*LAYOUTS, ("NHWC", 2, 1)], [3, 3, 1, 3, 3, 3, 3], strict=True
    ):
        x, thresholds = operands(rank, channels, count)
        case = Case(MULTI_THRESHOLD, x, thresholds, fed=fed, data_layout=layout, symbolic=True)
        assert_gives(case, counted(x, thresholds, axis))


@in_every_domain("MultiThreshold", oracle="qonnx")
def test_agreement_with_qonnx(operator):
    outputs = [(1.0, 0.0), (0.3, 0.0), (2.0, -1.0), (1.0, -8.0), (0.3, 0.7), (-1.0, 0.0)]
    for (layout, rank, _), (scale, bias) in zip(LAYOUTS, outputs, strict=True):
        attributes = {"out_scale": scale, "out_bias": bias, "data_layout": layout}
        case = Case(operator, *operands(rank, 3, 15), out_dtype="INT4", **attributes)
        assert_gives(case, by_qonnx(case))
        assert (primitives(case)[-1] == "dequantize") == (bias != 0.7)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case(MULTI_THRESHOLD, *operands(2, 2, 3)), "channels"),
        (Case(MULTI_THRESHOLD, *operands(1, 3, 3)), "axis 1"),
        (Case(MULTI_THRESHOLD, *operands(3, 3, 3), data_layout="NHW"), "no channel axis"),
        (Case(MULTI_THRESHOLD, F([[1]]), F([1])), "thresholds"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(quantir.QuantirError, match=message):
        case.quantir()
