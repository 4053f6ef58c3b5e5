"""The choices that docs/arithmetic.md lists for the operators that are not quantized."""

import numpy as np
import pytest

from tests.support.models import Case
from tests.support.standard import assert_like_onnxruntime, floats, ints

ROW = floats(1, 2, 3, 4, 5, 6).reshape(1, 1, 6)
FIVE, TWO, ONE = ROW[..., :5], ROW[..., :2], ROW[..., :1]
SAME = {"auto_pad": "SAME_UPPER"}
CROP = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}


def tokens(*values):
    return floats(*values).reshape(1, 1, -1, 1)


@pytest.mark.parametrize("padding", [{}, {"pads": [0, 0]}, {"auto_pad": "VALID"}])
@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("AveragePool", {"count_include_pad": 1}),
        ("AveragePool", {}),
        ("MaxPool", {}),
        ("LpPool", {}),
    ],
)
def test_every_spelling_of_no_padding_means_the_same(operator, attributes, padding):
    window = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1, **padding, **attributes}
    assert_like_onnxruntime(operator, FIVE, **window)
    assert Case(operator, FIVE, **window).quantir()[0][0, 0, 2] == 5


@pytest.mark.parametrize(
    ("operator", "operands", "options"),
    [
        ("ConvTranspose", (TWO, TWO), {"output_shape": [2], "opset": 10}),
        ("ReduceMean", (ints(dtype=np.int32),), {}),
        ("Clip", (floats(np.inf, -np.inf),), {"opset": 7}),
    ],
)
def test_where_quantir_follows_onnxruntime(operator, operands, options):
    assert_like_onnxruntime(operator, *operands, **options)


@pytest.mark.parametrize(
    ("operator", "operands", "options", "expected"),
    [
        ("Clip", (floats(np.inf, -np.inf), np.float32(0)), {}, [np.inf, 0]),
        ("Clip", (floats(np.inf, -np.inf), None, np.float32(0)), {}, [0, -np.inf]),
        ("Slice", (floats(1, 2), ints(1), ints(2**63 - 1), ints(0), ints(-1)), {}, []),
        ("Resize", (TWO[0], floats(0, 0, 1, 0.5), floats(1, 2)), CROP, [1, 1.5]),
        ("Resize", (TWO[0], None, floats(1, 1.25)), {"mode": "linear"}, [1, 1.7]),
        (
            "AffineGrid",
            (np.eye(2, 3, dtype=np.float32)[None], ints(1, 1, 1, 1)),
            {"align_corners": 1},
            [0, 0],
        ),
        ("MaxPool", (FIVE,), {"kernel_shape": [2], "dilations": [2], **SAME}, [2, 3, 4, 5, 4]),
        ("AveragePool", (ROW,), {"kernel_shape": [1], "strides": [3], **SAME}, [1, 4]),
        ("ConvTranspose", (TWO, ONE), {"strides": [3], **SAME}, [1, 0, 0, 2, 0, 0]),
        ("RNN", (ONE, ONE, ONE), {"activations": ["Affine"], "hidden_size": 1}, [1]),
        ("RNN", (ONE, ONE, ONE), {"activations": ["ScaledTanh"], "hidden_size": 1}, [np.tanh(1)]),
        ("RNN", (ONE, ONE, ONE), {"activations": ["ThresholdedRelu"], "hidden_size": 1}, [0]),
        (
            "Attention",
            (tokens(0), tokens(0, 0), tokens(2, 9), None, tokens(0), tokens(4)),
            {"is_causal": 1, "opset": 23, "outputs": 3},
            [3],
        ),
        ("OneHot", (ints(-1), np.array(2), floats(0, 1)), {"opset": 9}, [0, 0]),
        ("NonZero", (np.float32(1),), {}, []),
        ("ReduceMean", (floats(),), {}, [np.nan]),
    ],
)
def test_where_quantir_differs_from_onnxruntime(operator, operands, options, expected):
    case = Case(operator, *operands, **options)
    for kernels in ("auto", "numpy"):
        np.testing.assert_allclose(case.quantir(kernels=kernels)[0].ravel(), expected, rtol=1e-6)
    theirs = case.onnxruntime()[0].ravel()
    assert len(theirs) != len(expected) or not np.allclose(theirs, expected, equal_nan=True)


def test_dropout_keeps_everything_in_its_mask():
    assert Case("Dropout", FIVE, outputs=2, opset=10).quantir()[1].all()
