"""Helpers for the tests of ONNX Runtime's fused operators."""

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.models import assert_close

# Values are a few units large, and pass through several float32 sums and an exponential.
TOLERANCE = {"rtol": 1e-4, "atol": 2e-5}

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def covers(*op_types, oracle="onnxruntime"):
    return pytest.mark.covers(*(f"com.microsoft.{name}" for name in op_types), oracle=oracle)


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def maybe(rng, value):
    return value if rng.integers(2) else None


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def assert_agrees(case):
    assert_close(case.quantir(), case.onnxruntime(), **TOLERANCE)
