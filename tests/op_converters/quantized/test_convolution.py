import numpy as np
import pytest
from hypothesis import given

import quantir
from tests.support.exporting import checked_export, in_onnxruntime
from tests.support.models import Case, assert_identical
from tests.support.quantized import (
    EIGHT_BIT,
    Sampler,
    assert_matches_onnxruntime,
    centered,
    requantized,
    samplers,
)


def convolution(s, x_type, w_type):
    """Input, weights and attributes: 1-D to 3-D, and plain, grouped or depthwise."""
    attributes, sizes = s.window(s.pick(1, 2, 2, 3))
    group = attributes["group"] = s.pick(1, 1, 2, 5)
    inputs, outputs = s.pick((1, 1), s.shape(2, 1, 5))
    x = s.codes(x_type, (s.between(1, 2), group * inputs, *sizes))
    w = s.codes(w_type, (group * outputs, inputs, *attributes["kernel_shape"]))
    return x, w, attributes


def exact_sums(x, x_zero, w, w_zero, attributes):
    """A float convolution of the centered codes. Here no sum reaches 2^24, so none rounds."""
    weights = centered(w, w_zero.reshape(-1, *[1] * (w.ndim - 1)))
    operands = centered(x, x_zero).astype(np.float32), weights.astype(np.float32)
    return Case("Conv", *operands, **attributes).onnxruntime()[0].astype(np.int32)


@pytest.mark.covers("ConvInteger", oracle="onnxruntime")
@given(samplers)
def test_conv_integer_matches_onnxruntime(s):
    x, w, attributes = convolution(s, s.pick(*EIGHT_BIT), s.pick(*EIGHT_BIT))
    zero_points = [s.pick(s.codes(codes.dtype), None) for codes in (x, w)]
    assert_matches_onnxruntime(s.case("ConvInteger", x, w, *zero_points, **attributes))


@pytest.mark.covers("QLinearConv", "com.microsoft.QLinearConv", oracle="onnxruntime")
@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@given(samplers)
def test_qlinear_conv_matches_onnxruntime(domain, s):
    types = s.pick((np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8))
    x, w, attributes = convolution(s, *types)
    if domain and s.flip():
        x, attributes["channels_last"] = np.moveaxis(x, 1, -1).copy(), 1
    case = s.case(
        f"{domain}QLinearConv",
        *(x, *s.parameters(x.dtype), w, *s.parameters(w.dtype, s.pick((), (1,), (len(w),)))),
        *s.parameters(x.dtype, near=0.5),
        s.pick(s.codes(np.int16, len(w)).astype(np.int32), None),
        **attributes,
    )
    assert_matches_onnxruntime(case)


@pytest.mark.covers("ConvInteger", "QLinearConv", oracle="numpy")
@given(samplers)
def test_per_channel_zero_points_in_every_pairing(s):
    x, w, attributes = convolution(s, s.pick(*EIGHT_BIT), s.pick(*EIGHT_BIT))
    (x_scale, x_zero), (w_scale, w_zero) = s.parameters(x.dtype), s.parameters(w.dtype, len(w))
    sums = exact_sums(x, x_zero, w, w_zero, attributes)
    x, sums = s.pick((x, sums), (x, sums), (x[:0], sums[:0]))
    assert_identical(s.case("ConvInteger", x, w, x_zero, w_zero, **attributes).quantir(), [sums])
    y = s.parameters(s.pick(*EIGHT_BIT), near=0.5)
    case = s.case("QLinearConv", x, x_scale, x_zero, w, w_scale, w_zero, *y, **attributes)
    expected = requantized(sums, x_scale, w_scale.reshape(-1, *[1] * (x.ndim - 2)), *y)
    assert_identical(case.quantir(), [expected])


@pytest.mark.parametrize(("channels", "group", "width"), [(1101, 1, 3), (2, 2, 1101)])
def test_long_sums_of_extreme_codes_are_exact(channels, group, width):
    x = np.full((1, channels, width), 255, np.uint8)
    w = np.full((2, channels // group, width), 127, np.int8)
    case = Case("ConvInteger", x, w, None, np.int8(-128), group=group)
    assert_identical(case.quantir(), [np.full((1, 2, 1), w[0].size * 255 * 255, np.int32)])


def test_zero_points_must_match_the_output_channels():
    x, w = np.ones((1, 2, 3), np.uint8), np.ones((4, 2, 1), np.uint8)
    with pytest.raises(quantir.QuantirError, match="does not fit"):
        Case("ConvInteger", x, w, None, np.ones(2, np.uint8)).quantir()


@pytest.mark.parametrize("kernel", [(1, 2), (3, 3)])
@pytest.mark.parametrize("operator", ["ConvInteger", "QLinearConv"])
def test_a_kernel_whose_size_only_the_run_tells(operator, kernel):
    s = Sampler(0)
    x, w = s.codes(np.uint8, (2, 4, 6, 5)), s.codes(np.uint8, (4, 2, *kernel))
    zero, scale = np.uint8(120), np.float32(0.125)
    operands, fed = (x, w, zero, zero), (0, 1)
    if operator == "QLinearConv":
        operands, fed = (x, scale, zero, w, scale, zero, np.float32(16), zero), (0, 3)
    case = Case(operator, *operands, fed=fed, symbolic=True, group=2, auto_pad="SAME_UPPER")
    assert_matches_onnxruntime(case)
    assert_identical(in_onnxruntime(checked_export(case.model), case.inputs), case.onnxruntime())
    assert "y0:accumulator" in quantir.load(case.model).dump(case.inputs)
