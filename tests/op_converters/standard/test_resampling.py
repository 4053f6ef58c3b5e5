"""Resize, Upsample and GridSample."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantir
from tests.support.models import Case, assert_identical
from tests.support.standard import assert_like_onnxruntime, floats, ints, normal

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def pairs(elements):
    return st.tuples(elements, elements)


@pytest.mark.covers("Resize", oracle="onnxruntime")
@settings(max_examples=150)
@given(
    sizes=pairs(st.integers(4, 9)),
    scales=pairs(st.sampled_from([0.3, 0.5, 0.7, 1.5, 2, 2.6, 3])),
    by_sizes=st.booleans(),
    mode=st.sampled_from(["nearest", "linear", "cubic"]),
    transform=st.sampled_from(TRANSFORMS),
    rounding=st.sampled_from(ROUNDINGS),
    exclude_outside=st.booleans(),
)
def test_resize(sizes, scales, by_sizes, mode, transform, rounding, exclude_outside):
    x, scales = normal(2, 3, *sizes), floats(1, 1, *scales)
    target = (None, (x.shape * scales).astype(np.int64)) if by_sizes else (scales,)
    assert_like_onnxruntime(
        "Resize", x, None, *target, mode=mode, coordinate_transformation_mode=transform,
        nearest_mode=rounding, exclude_outside=int(exclude_outside and mode == "cubic"),
    )  # fmt: skip


@pytest.mark.covers("Resize", oracle="onnxruntime")
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(2, 3), (0.6, 0.5), (0.7, 1.6)])
def test_older_resizes(mode, scales):
    x, scales = normal(1, 2, 7, 6), floats(1, 1, *scales)
    assert_like_onnxruntime("Resize", x, scales, mode=mode, opset=10)
    assert_like_onnxruntime("Resize", x, scales, mode=mode, opset=10, fed=(0, 1))
    assert_like_onnxruntime("Resize", x, floats(), floats(), ints(1, 2, 5, 9), mode=mode, opset=11)
    assert_like_onnxruntime(
        "Resize",
        x,
        floats(),
        scales,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        opset=11,
    )


@pytest.mark.covers("Upsample", oracle="onnxruntime")
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(mode):
    x, scales = normal(1, 2, 3, 4), [1.0, 1.0, 2.0, 1.5]
    assert_like_onnxruntime("Upsample", x, scales=scales, mode=mode, opset=7)
    assert_like_onnxruntime("Upsample", x, floats(*scales), mode=mode, opset=9)


@pytest.mark.covers("Resize", oracle="onnxruntime")
@settings(max_examples=150)
@given(
    shape=st.sampled_from([(5, 7), (2, 3, 6, 5), (1, 2, 3, 4, 5)]),
    scales=pairs(st.sampled_from([0.5, 0.7, 1, 1.5, 2, 2.6, 3])),
    dtype=st.sampled_from([np.uint8, np.int8, np.int32]),
    transform=st.sampled_from(TRANSFORMS),
    levels=st.sampled_from([2, 256]),
)
def test_linear_resize_of_codes_is_bit_exact(shape, scales, dtype, transform, levels):
    """With few levels many sums are a rounding error away from a whole number."""
    x = (255 - np.random.default_rng(0).integers(0, levels, shape)).astype(dtype)
    assert_like_onnxruntime(
        "Resize", x, None, floats(*[1] * (x.ndim - 2), *scales), mode="linear",
        coordinate_transformation_mode=transform,
    )  # fmt: skip


@pytest.mark.covers("Resize", oracle="onnx.reference")
@pytest.mark.parametrize("mode", ["nearest", "cubic"])
def test_interpolated_integers_round_and_saturate(mode):
    case = Case("Resize", ints([0, 255, 0, 7, 90], dtype=np.uint8), None, floats(1, 3), mode=mode)
    assert_identical(case.quantir(), case.reference())


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ((floats(1, 0),), "positive"),
        ((floats(1e9, 1e9),), "tensor_bytes"),
        ((None, ints(2, -1)), "cannot resize"),
        ((), "exactly one"),
    ],
)
@pytest.mark.parametrize("fed", [(0,), (0, 2, 3)])
def test_senseless_resizes(target, error, fed):
    with pytest.raises(quantir.QuantirError, match=error):
        Case("Resize", normal(2, 2), None, *target, fed=fed).quantir()


@pytest.mark.covers("GridSample", oracle="onnxruntime")
@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "opset"), [("nearest", 16), ("bilinear", 16), ("cubic", 20)])
def test_grid_sample(mode, opset, padding_mode, align_corners):
    assert_like_onnxruntime(
        "GridSample", normal(2, 3, 4, 5), normal(2, 6, 7, 2), mode=mode, opset=opset,
        padding_mode=padding_mode, align_corners=align_corners,
    )  # fmt: skip
