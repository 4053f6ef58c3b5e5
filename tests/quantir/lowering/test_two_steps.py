"""A lowered layer is within two steps of the model, or stays in floats and is listed."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import quantir
from tests.support.layers import HARD_LAYERS, Layer, codes, dense, pair, pool, resize, softmax
from tests.support.models import make_model

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("options", [("double", "nhwc"), ("single", "nchw")], ids="-".join)
@pytest.mark.parametrize("name", HARD_LAYERS)
def test_in_integers(name, options):
    layer = HARD_LAYERS[name]()
    graph = quantir.lower(layer.model, rounding=options[0], layout=options[1])
    assert (graph.floats, graph.overflows) == ({}, {})
    y = layer.run(graph)
    assert layer.steps(y) <= 2
    np.testing.assert_array_equal(layer.run(quantir.ir.decompose(graph)), y)


def test_only_sums_that_can_overflow_are_clamped():
    for model, clamps in ((sum_of_long_products(), False), (dense(5e4).model, True)):
        assert ("= max(" in str(quantir.lower(model))) == clamps


def sum_of_long_products():
    """The codes of a long product are as small as any others."""
    layer = dense(0.01, depth=4096)
    operands = ["y", "sy", "zy"] * 2 + ["sy", "zy"]
    add = helper.make_node("QLinearAdd", operands, ["z"], domain="com.microsoft")
    stored = {each.name: numpy_helper.to_array(each) for each in layer.model.graph.initializer}
    return make_model([*layer.model.graph.node, add], layer.inputs, ["z"], stored, opset=21)


def biased():
    x, w = (np.eye(3), 1, 0), (codes(3, 2) // 100, 1, 0)
    return Layer("Gemm", x, w, np.float32([0.4, -0.3]), y=(0.02, 0))


def long_row():
    x = np.repeat([[127, -12]], [1, 39_999], 1)  # the small terms all round to nothing
    return Layer("Softmax", (x, 0.1, 0), y=(1 / 256, -128))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: pool(3, 1000), "too fine"),
        (lambda: resize((8, 8), (24, 24), "half_pixel", 100), "too fine"),
        (lambda: softmax(1000, y_scale=1e-9), "too fine"),
        (lambda: pair("Sub", 1e7), "too fine"),
        (biased, "the bias needs finer steps"),
        (long_row, "too long"),
    ],
)
def test_in_floats(make, reason):
    layer = make()
    graph = quantir.lower(layer.model)
    assert [(node.name, reason in text) for node, text in graph.floats.items()] == [("node", True)]
    assert layer.steps(layer.run(graph)) <= 1


def test_a_softmax_of_open_length_refuses_the_rows_that_it_may_get_wrong():
    layer = long_row()
    layer.model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    lowered = quantir.load(quantir.lower(layer.model))
    assert lowered.run({"x0": np.int8([[5, 5]])})["y"].tolist() == [[0, 0]]
    with pytest.raises(quantir.InputError, match="only at a fixed size"):
        lowered.run(layer.inputs)


def test_the_golden_vectors_have_a_softmaxs_exponentials():
    layer = softmax(8)
    table = quantir.load(quantir.lower(layer.model)).dump(layer.inputs)["real:exponentials"]
    # The series is good to 22 bits.
    np.testing.assert_allclose(table / 2**31, np.exp(-0.05 * np.arange(256)), atol=2**-21)
