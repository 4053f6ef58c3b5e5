"""Resize, GridSample, the transposed and deformable convolutions, and the box operators."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import quantir
from tests.support.models import Case, assert_close, assert_identical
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


@pytest.mark.covers("ConvTranspose", oracle="onnxruntime")
@settings(max_examples=100)
@given(
    data=st.data(),
    rank=st.integers(1, 3),
    group=st.integers(1, 3),
    opset=st.sampled_from([7, 11, 22]),
)
def test_conv_transpose(data, rank, group, opset):
    def sizes(low, high, count=rank):
        return [data.draw(st.integers(low, high)) for _ in range(count)]

    image, kernel, strides, dilations = sizes(3, 5), sizes(1, 4), sizes(1, 3), sizes(1, 2)
    options = {"group": group, "strides": strides, "dilations": dilations}
    full = (np.array(image) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
    match data.draw(st.sampled_from(["pads", "output_shape", "SAME_UPPER", "SAME_LOWER", "VALID"])):
        case "pads":
            extra = [data.draw(st.integers(0, stride - 1)) for stride in strides]
            options |= {"pads": sizes(0, 1, 2 * rank), "output_padding": extra}
        case "output_shape":
            wanted = full - sizes(0, 2)
            assume((wanted > (np.array(image) - 1) * strides).all())  # ONNX Runtime's limit
            options["output_shape"] = wanted.tolist()
        case auto_pad:
            assume((full >= np.multiply(image, strides)).all())  # else ONNX Runtime falls short
            options["auto_pad"] = auto_pad
    depth, filters = sizes(1, 2, 2)
    bias = normal(group * filters) if data.draw(st.booleans()) else None
    x, w = normal(2, group * depth, *image), normal(group * depth, filters, *kernel)
    assert_like_onnxruntime("ConvTranspose", x, w, bias, opset=opset, **options)


@pytest.mark.covers("DeformConv", oracle="onnxruntime")
def test_deform_conv():
    operands = (
        normal(2, 4, 6, 5),
        normal(6, 2, 3, 2),
        normal(2, 24, 3, 4),
        normal(6),
        normal(2, 12, 3, 4),
    )
    assert_like_onnxruntime(
        "DeformConv", *operands, group=2, offset_group=2, strides=[2, 1], dilations=[1, 2],
        pads=[1, 0, 1, 1], opset=22,
    )  # fmt: skip


@pytest.mark.covers("RoiAlign", oracle="onnxruntime")
@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 1, 2])
def test_roi_align(rng, opset, mode, sampling_ratio):
    corners = np.sort(rng.uniform(-6, 26, (20, 2, 2)), 1).reshape(20, 4).astype(np.float32)
    corners[0] = 3  # an empty region
    assert_like_onnxruntime(
        "RoiAlign", normal(2, 3, 9, 11), corners, rng.integers(0, 2, 20), mode=mode, opset=opset,
        sampling_ratio=sampling_ratio, output_height=2, output_width=3, spatial_scale=0.5,
    )  # fmt: skip


def test_roi_align_without_regions_or_with_a_wrong_image():
    x = normal(1, 3, 4, 4)
    assert_close(Case("RoiAlign", x, normal(0, 4), ints()).quantir(), [normal(0, 3, 1, 1)])
    with pytest.raises(quantir.InputError, match="batch index"):
        Case("RoiAlign", x, normal(1, 4), ints(1)).quantir()


@pytest.mark.covers("NonMaxSuppression", oracle="onnxruntime")
@given(
    seed=st.integers(0, 999),
    count=st.integers(0, 30),
    limit=st.integers(0, 12),
    overlap=st.sampled_from([0, 0.25, 0.5, 1]),
    least=st.sampled_from([None, 0.5]),
    centered=st.integers(0, 1),
)
def test_non_max_suppression(seed, count, limit, overlap, least, centered):
    rng = np.random.default_rng(seed)  # small whole numbers give ties and empty boxes
    boxes = rng.integers(0, 6, (2, count, 4)).astype(np.float32)
    scores = rng.integers(0, 9, (2, 3, count)).astype(np.float32) / 8
    assert_like_onnxruntime(
        "NonMaxSuppression", boxes, scores, ints(limit), floats(overlap), least and floats(least),
        center_point_box=centered,
    )  # fmt: skip
