import numpy as np
import pytest
from hypothesis import given

from tests.support.models import Case, assert_identical
from tests.support.quantized import EIGHT_BIT, assert_matches_onnxruntime, samplers


def image(s, sizes, channels_last):
    batch, channels = s.between(1, 2), s.between(1, 9)
    shape = (batch, *sizes, channels) if channels_last else (batch, channels, *sizes)
    return s.codes(s.pick(*EIGHT_BIT), shape)


def pool_window(s, *, dilations):
    attributes, sizes = s.window(s.between(1, 3), dilations=dilations)
    if "auto_pad" not in attributes:
        attributes["ceil_mode"] = int(s.flip())
    return attributes, sizes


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
