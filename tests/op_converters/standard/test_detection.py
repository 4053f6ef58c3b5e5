import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantir
from tests.support.models import Case, assert_close
from tests.support.standard import assert_like_onnxruntime, floats, ints, normal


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
