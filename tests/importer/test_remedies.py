import numpy as np
import pytest

import quantir
from tests.support.models import Case


@pytest.mark.parametrize(
    ("operator", "dtype", "advice"),
    [
        ("com.microsoft.nchwc.Conv", np.float32, "save it at ORT_ENABLE_EXTENDED"),
        ("com.microsoft.BeamSearch", np.int32, "search outside them"),
        ("ai.onnx.ml.ZipMap", np.float32, "zipmap=False"),
        ("ai.onnx.ml.TreeEnsembleRegressor", np.float32, "to tensor operators"),
        ("Identity", object, "without its tokenizer"),
        ("example.Unknown", np.float32, "no converter for this operator$"),
    ],
)
def test_a_refusal_says_what_to_do_instead(operator, dtype, advice):
    with pytest.raises(quantir.UnsupportedError, match=advice):
        quantir.load(Case(operator, np.zeros(1, dtype)).model)
