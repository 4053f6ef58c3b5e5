import numpy as np
import pytest
from hypothesis import given

from tests.support.models import assert_identical
from tests.support.quantized import (
    EIGHT_BIT,
    assert_within_one_step,
    dequantized,
    samplers,
    saturated,
)


def reduction(s):
    x = s.codes(s.pick(*EIGHT_BIT), s.shape(s.between(1, 4)))
    axes = s.rng.permutation(x.ndim)[: s.between(1, x.ndim)] - s.pick(0, x.ndim)
    return x, tuple(axes.tolist()), s.pick(0, 1)


@pytest.mark.covers("com.microsoft.QLinearReduceMean", oracle="numpy")
@given(samplers)
def test_reduce_mean(s):
    x, axes, keepdims = reduction(s)
    source, (scale, zero_point) = s.parameters(x.dtype), s.parameters(x.dtype)
    mean = dequantized(x, *source).mean(axes, np.float64, keepdims=bool(keepdims))
    expected = saturated(mean.astype(np.float32) / scale, zero_point)
    operands = x, *source, scale, zero_point
    case = s.case("com.microsoft.QLinearReduceMean", *operands, axes=axes, keepdims=keepdims)
    if s.ties:  # every partial sum is exact
        assert_identical(case.quantir(), [expected])
    else:  # the schema leaves the order of the float sum open
        assert_within_one_step(*case.quantir(), expected)


@pytest.mark.covers("com.microsoft.ReduceSumInteger", oracle="numpy")
@given(samplers)
def test_reduce_sum_integer(s):
    x, axes, keepdims = reduction(s)
    x = s.pick(x, x, x[:0])
    expected = x.sum(axes, np.int32 if x.dtype == np.int8 else np.uint32, keepdims=bool(keepdims))
    case = s.case("com.microsoft.ReduceSumInteger", x, axes=axes, keepdims=keepdims)
    assert_identical(case.quantir(), [np.asarray(expected)])
