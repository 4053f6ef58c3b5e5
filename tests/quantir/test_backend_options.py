import numpy as np
import pytest
from onnx import helper

from quantir import backend
from tests.support import digits


def test_an_unknown_option_is_named():
    with pytest.warns(UserWarning, match="'kernel' is ignored; prepare takes kernels"):
        prepared = backend.prepare(digits.MODEL, kernel="numpy")
    with pytest.warns(UserWarning, match="'threads' is ignored"):
        prepared.run(digits.samples(), threads=1)


@pytest.mark.filterwarnings("error")
def test_the_options_of_load_and_of_the_test_runner_pass_quietly():
    options = {"kernels": "numpy", "rtol": 0.1, "atol": 0.1, "opset_version": 13}
    assert backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.int32(2)], **options).y == -2
