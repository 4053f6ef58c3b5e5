import math

import ml_dtypes
import numpy as np
import pytest

from quantir.comparison.differences import measure


@pytest.mark.parametrize(
    ("ours", "baseline", "dtype", "steps"),
    [
        (0, 255, np.uint8, 255),
        (-128, 127, np.int8, 255),
        (-8, 7, ml_dtypes.int4, 15),
        (2**62, 2**62 + 1, np.int64, 1),
        (2**64 - 1, 2**64 - 3, np.uint64, 2),
        (True, False, bool, 1),
    ],
)
def test_integers_differ_in_steps(ours, baseline, dtype, steps):
    difference = measure("y", np.array(ours, dtype), np.array(baseline, dtype))
    assert (difference.steps, difference.differing) == (steps, 1)


@pytest.mark.parametrize(
    ("ours", "baseline", "snr_db"),
    [
        ([3, 4.05], [3, 4], 40),
        ([3e200, 4.05e200], [3e200, 4e200], 40),
        ([math.nan, -math.inf, 1.1], [math.nan, -math.inf, 1], 20),
        ([0.0, math.nan], [-0.0, math.nan], math.inf),
        ([], [], math.inf),
        ([math.nan, 1], [1, 1], -math.inf),
        ([1, 1], [math.inf, 1], -math.inf),
        ([1e-30], [0.0], -math.inf),
    ],
)
def test_floats_differ_as_signal_to_noise(ours, baseline, snr_db):
    difference = measure("y", np.array(ours, float), np.array(baseline, float))
    assert difference.snr_db == pytest.approx(snr_db)
