import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.standard import assert_like_onnxruntime, normal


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
