import numpy as np
import pytest
from onnx import TensorProto

import quantir
from quantir.op_converters.quantized.gguf import FORMATS
from tests.support.models import Case, assert_identical


@pytest.mark.covers("DequantizePacked", oracle="onnx.reference")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("rows", "fed", "result"),
    [(128, (0,), TensorProto.FLOAT), (2, (), TensorProto.FLOAT16), (0, (0,), TensorProto.DOUBLE)],
)
def test_gguf_formats(name, rows, fed, result, rng):
    elements, size, _ = FORMATS[name]
    blocks = rng.integers(256, size=(2 * rows, size), dtype=np.uint8)
    blocks[:, 0] = np.arange(len(blocks))  # every value of a one-byte scale
    case = Case(
        "DequantizePacked",
        blocks.ravel(),
        fed=fed,
        opset=29,
        symbolic=True,
        format=name,
        shape=[rows, 2 * elements],
        output_dtype=result,
    )
    with np.errstate(all="ignore"):  # random scales include infinity and NaN
        assert_identical(case.quantir(), case.reference())


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("gguf:iq2_xs", [256], "gguf:iq2_xs.* is not supported"),
        ("gguf:q4_0", [2, 16], "whole blocks"),
        ("gguf:q4_0", [64], "needs 36 bytes"),
    ],
)
def test_gguf_refusals(name, shape, message):
    with pytest.raises(quantir.QuantirError, match=message):
        Case(
            "DequantizePacked", np.zeros(18, np.uint8), opset=29, format=name, shape=shape
        ).quantir()
