import pytest

import quantir
from tests.support.models import Case
from tests.support.standard import assert_like_onnxruntime, normal

IMAGE = normal(2, 3, 6, 7)


@pytest.mark.covers("ImageScaler", oracle="onnxruntime")
def test_image_scaler():
    assert_like_onnxruntime("ImageScaler", IMAGE, opset=8, scale=0.3, bias=[1.0, -2.0, 0.5])


@pytest.mark.covers("Crop", oracle="onnxruntime")
@pytest.mark.parametrize("scale", [{}, {"scale": [2, 5]}])
def test_crop(scale):
    assert_like_onnxruntime("Crop", IMAGE, opset=8, border=[2, 1, 0, 3], **scale)


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("ImageScaler", {"bias": [1.0]}, "an entry for each channel"),
        ("Crop", {"border": [1, 1]}, "must be 4 sizes"),
        ("Crop", {"border": [4, 0, 4, 0]}, "does not fit"),
        ("Crop", {"border": [0, 1, 0, 0], "scale": [6, 1]}, "does not fit"),
    ],
)
def test_attributes_that_do_not_fit(operator, attributes, message):
    with pytest.raises(quantir.QuantirError, match=message):
        Case(operator, IMAGE, opset=8, **attributes).quantir()
