import numpy as np
import pytest
from hypothesis import given

from tests.support.models import Case, assert_identical
from tests.support.quantized import (
    EIGHT_BIT,
    assert_matches_onnxruntime,
    assert_within_one_step,
    dequantized,
    samplers,
    saturated,
)


def image(s, sizes, channels_last):
    batch, channels = s.between(1, 2), s.between(1, 9)
    shape = (batch, *sizes, channels) if channels_last else (batch, channels, *sizes)
    return s.codes(s.pick(*EIGHT_BIT), shape)


def pool_window(s, *, dilations):
    attributes, sizes = s.window(s.between(1, 3), dilations=dilations)
    if "auto_pad" not in attributes:
        attributes["ceil_mode"] = int(s.flip())
    return attributes, sizes


def reduction(s):
    x = s.codes(s.pick(*EIGHT_BIT), s.shape(s.between(1, 4)))
    axes = s.rng.permutation(x.ndim)[: s.between(1, x.ndim)] - s.pick(0, x.ndim)
    return x, tuple(axes.tolist()), s.pick(0, 1)


@pytest.mark.covers("com.microsoft.QLinearAveragePool", oracle="onnxruntime")
@pytest.mark.parametrize("count_include_pad", [0, 1])
@given(samplers)
def test_average_pool(count_include_pad, s):
    attributes, sizes = pool_window(s, dilations=False)
    if s.between(0, 5) == 0:  # one window over the whole image has a formula of its own
        attributes = {"kernel_shape": sizes}
    attributes |= {"channels_last": s.pick(0, 1), "count_include_pad": count_include_pad}
    x = image(s, sizes, attributes["channels_last"])
    operands = x, *s.parameters(x.dtype), *s.parameters(x.dtype)
    assert_matches_onnxruntime(s.case("com.microsoft.QLinearAveragePool", *operands, **attributes))


@pytest.mark.covers("com.microsoft.QLinearGlobalAveragePool", oracle="onnxruntime")
@given(samplers)
def test_global_average_pool(s):
    channels_last = s.pick(0, 1)
    x = image(s, s.shape(s.between(1, 3)), channels_last)
    operands = x, *s.parameters(x.dtype), *s.parameters(x.dtype)
    assert_matches_onnxruntime(
        s.case("com.microsoft.QLinearGlobalAveragePool", *operands, channels_last=channels_last)
    )


@pytest.mark.covers("com.microsoft.NhwcMaxPool", oracle="onnxruntime")
@given(samplers)
def test_nhwc_max_pool(s):
    attributes, sizes = pool_window(s, dilations=True)
    x = image(s, sizes, channels_last=True)
    assert_matches_onnxruntime(s.case("com.microsoft.NhwcMaxPool", x, **attributes))


@pytest.mark.covers("com.microsoft.QLinearSoftmax", oracle="onnxruntime")
@given(samplers)
def test_softmax(s):
    x = s.codes(s.pick(*EIGHT_BIT), s.shape(s.between(1, 3), 1, 12))
    scale = np.float32(s.pick(1 / 256, 1 / 255, 0.003))
    zero_point = np.array(np.iinfo(x.dtype).min + s.pick(0, 3), x.dtype)
    case = s.case(
        "com.microsoft.QLinearSoftmax",
        *(x, *s.parameters(x.dtype), scale, zero_point),
        axis=s.between(-x.ndim, x.ndim - 1),
    )
    # The operator has an attribute of the same name as the model's opset.
    case.model.graph.node[0].attribute.add(name="opset", type="INT", i=s.pick(11, 13))
    assert_matches_onnxruntime(case)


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


@pytest.mark.parametrize(
    ("operator", "attributes", "shape"),
    [
        ("QLinearAveragePool", {"kernel_shape": [2]}, (0, 2, 3)),
        ("QLinearGlobalAveragePool", {}, (0, 2, 1)),
        ("QLinearReduceMean", {"axes": [1], "keepdims": 0}, (0, 4)),
    ],
)
def test_an_empty_batch(operator, attributes, shape):
    parameters = np.float32(1), np.int8(3)
    x = np.zeros((0, 2, 4), np.int8)
    case = Case(f"com.microsoft.{operator}", x, *parameters, *parameters, **attributes)
    assert_identical(case.quantir(), [np.zeros(shape, np.int8)])
