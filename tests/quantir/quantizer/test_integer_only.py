"""With nothing left in floats, a model lowers to integers and becomes a .tflite file of them."""

import re

import numpy as np
import onnx.parser
import pytest
from ai_edge_litert.interpreter import Interpreter

import quantir
from quantir import UnsupportedError
from tests.support.float_networks import (
    PLAIN,
    Net,
    branching_net,
    check_standard,
    in_onnxruntime,
    joined,
    scale_of,
    summarized,
)
from tests.support.integer_road import arrives
from tests.support.models import make_model, relative_error


def statistics(net, count):
    return net.rng.uniform(0.5, 2, count), *net.random(2, count), net.rng.uniform(0.5, 2, count)


def mobile_net():
    net = Net(3, 8, 8)
    net("Div", "scaled", net("Sub", "centered", "x", net.random(3, 1, 1)), [[[1.0]], [[2]], [[3]]])
    net("HardSwish", "a", net.conv("stem", net("Pad", "padded", "scaled", [0, 0, 1, 0] * 2), 3, 8))
    net("Mul", "silu", net.conv("b", "a", 8, 8, group=8), net("Sigmoid", "s", "b"))
    net.conv("squeezed", net("GlobalAveragePool", "mean", "silu"), 8, 8, size=1)
    net("Mul", "excited", "silu", net("HardSigmoid", "gate", "squeezed"))
    net("Relu", "c", net("BatchNormalization", "normal", "excited", *statistics(net, 8)))
    net("PRelu", "d", net.conv("late", "c", 8, 8), net.rng.uniform(0, 0.5, (8, 1, 1)))
    net("ReduceMean", "pooled", "d", axes=[2, 3], keepdims=0)
    net("Softmax", "y", net("Gemm", "logits", "pooled", net.random(8, 5) / 2, net.random(5)))
    return net


def u_net():
    net = Net(2, 8, 8)
    net("LeakyRelu", "a", net.conv("down", "x", 2, 4))
    net("MaxPool", "small", "a", kernel_shape=[2, 2], strides=[2, 2])
    net("ConvTranspose", "up", "small", net.random(4, 6, 2, 2) / 2, net.random(6), strides=[2, 2])
    net("Relu", "b", net("BatchNormalization", "normal", "up", *statistics(net, 6)))
    net("Resize", "large", "small", "", [1.0, 1, 2, 2])
    net("Split", "left", net("Concat", "joined", "b", "a", "large", axis=1), [8, 6], axis=1)
    net.nodes[-1].output.append("right")
    net("ConvTranspose", "c", "left", net.random(8, 3, 3, 3) / 6, group=2, pads=[1] * 4)
    net("Tanh", "y", net("Add", "sum", "c", "right"))
    return net


def attention_net():
    net = Net(6, 16)
    net("Add", "placed", "x", net.random(1, 6, 16))
    net("LayerNormalization", "normal", "placed", net.rng.uniform(0.5, 1, 16), net.random(16) / 4)
    q, k, v = (net("MatMul", name, "normal", net.random(16, 16) / 4) for name in "qkv")
    net("MatMul", "scores", q, net("Transpose", "keys", k, perm=[0, 2, 1]))
    net("MatMul", "context", net("Softmax", "shares", net("Div", "cool", "scores", 4.0)), v)
    net(
        "Add", "hidden", net("MatMul", "product", "context", net.random(16, 16) / 4), net.random(16)
    )
    net("Add", "one", net("Erf", "erf", net("Div", "narrow", "hidden", 2**0.5)), 1.0)
    net("Add", "y", net("Mul", "gelu", net("Mul", "twice", "hidden", "one"), 0.5), "placed")
    return net


def spelled_normalization_net():
    """As exporters wrote it before opset 17."""
    net = Net(6, 16)
    net("Sub", "centered", "x", net("ReduceMean", "mean", "x", axes=[-1]))
    net("ReduceMean", "variance", net("Pow", "square", "centered", 2.0), axes=[-1])
    net("Div", "normal", "centered", net("Sqrt", "deviation", net("Add", "safe", "variance", 1e-5)))
    net("MatMul", "y", net("Mul", "scaled", "normal", net.random(16)), net.random(16, 4))
    return net


@pytest.mark.parametrize(
    "make", [spelled_normalization_net, branching_net, mobile_net, u_net, attention_net]
)
@pytest.mark.parametrize("options", [{}, {"activations": "int8", "symmetric": True}])
def test_nothing_is_left_in_floats(make, options):
    net = make()
    batches = net.batches()
    inputs = joined(batches)
    model, summary = summarized(net.model(), batches, integer_only=True, **options)
    check_standard(model)
    assert not summary.floats
    lowered = quantir.lower(model)
    assert lowered.floats == {}
    exact = quantir.load(net.model()).run(inputs)["y"]
    for actual in (quantir.load(lowered).run(inputs), in_onnxruntime(model, inputs)):
        assert relative_error(actual["y"], exact) < 0.06  # some twenty roundings of 1% each
    content = quantir.export_tflite(model, io="int8", shapes={"batch": 1})
    tensors = Interpreter(model_content=content).get_tensor_details()
    assert all(np.issubdtype(tensor["dtype"], np.integer) for tensor in tensors)


def test_what_has_no_integer_form_is_refused_unless_it_is_excluded():
    net = Net(2, 4, 4)
    net.conv("y", net("ReduceProd", "product", net.conv("a", "x", 2, 2), axes=[2]), 2, 2)
    with pytest.raises(UnsupportedError, match=r"no integer form(.|\n)*'product'"):
        quantir.quantize(net.model(), net.batches(), integer_only=True)
    model, summary = summarized(net.model(), net.batches(), integer_only=True, exclude="ReduceProd")
    assert [node.name for node in summary.floats] == ["product"]
    assert [origin.name for origin in quantir.lower(model).floats] == ["product"]


def in_a_loop(net):
    body = onnx.parser.parse_graph(
        "body(int64 i, bool go, float[N, 8] before) => (bool on, float[N, 8] after)"
        " {[inner] after = Tanh(before) top = ReduceMax<keepdims=0>(after) on = IsNaN(top)}"
    )
    net("Loop", "t", 2, True, "a", body=body)


def in_one_node(net):
    net("Mod", "t", "a", np.linspace(5, 6, 8), fmod=1)


def in_several_nodes(net):
    net("ReduceProd", "product", net("Unsqueeze", "rows", "a", [2]), axes=[2], keepdims=0)
    net("Mod", "t", "product", np.linspace(5, 6, 8), fmod=1)


@pytest.mark.parametrize("middle", [in_a_loop, in_one_node, in_several_nodes])
def test_a_refusal_names_nodes_that_can_be_excluded(middle):
    net = Net(8)
    net("MatMul", "a", "x", net.random(8, 8) / 3)
    middle(net)
    net("MatMul", "y", "t", net.random(8, 8))
    batches = net.batches()
    with pytest.raises(UnsupportedError, match="Exclude them") as refusal:
        quantir.quantize(net.model(), batches, integer_only=True)
    names = re.findall(r"node '(.+?)'", str(refusal.value))
    summary = summarized(net.model(), batches, integer_only=True, exclude=names)[1]
    assert [node.name for node in summary.floats] == names


def test_float16_is_refused_as_a_whole():
    net, inputs = Net(), {"x": np.ones((2, 8), np.float16)}
    net("MatMul", "y", "x", net.random(8, 8).astype(np.float16))
    with pytest.raises(UnsupportedError, match="needs a float32 model"):
        quantir.quantize(
            make_model(net.nodes, inputs, ["y"], net.stored), [inputs], integer_only=True
        )


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (2, 2), (3, 3)])
def test_a_padded_pool_that_rounds_open_sizes_up(kernel, stride):
    net = Net(2, "height", "width")
    window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [1] * 4}
    net("AveragePool", "t", net.conv("a", "x", 2, 4), ceil_mode=1, count_include_pad=1, **window)
    net.conv("y", "t", 4, 4, size=1)
    batches = [{"x": np.float32(net.random(4, 2, size, size + 1))} for size in (6, 7, 8)]
    model = quantir.quantize(net.model(), batches, integer_only=True)
    for inputs in batches:
        exact = quantir.load(net.model()).run(inputs)["y"]
        assert relative_error(in_onnxruntime(model, inputs)["y"], exact) < 0.05  # four roundings


def test_nodes_with_several_outputs():
    net = Net(8)
    net("Dropout", "kept", net("MatMul", "a", "x", net.random(8, 8)))
    net.nodes[-1].output.append("unused")
    net("Split", "left", "kept", [4, 4], axis=1)
    net.nodes[-1].output.append("right")
    net("Mul", "y", "left", net("Sigmoid", "gate", "right"))
    model, decibels = arrives(net.model(), net.batches())
    assert decibels > 30
    assert scale_of(model, "left") == scale_of(model, "right") == scale_of(model, "a")


@pytest.mark.parametrize("activations", ["uint8", "int16"])
@pytest.mark.parametrize("test", ["Less", "GreaterOrEqual", "Equal"])
@pytest.mark.parametrize("bound", [-100.0, 0.0, 0.5])
def test_a_comparison_is_one_of_codes(test, bound, activations):
    net = Net(8)
    net(test, "y", net("Relu", "b", net("MatMul", "a", "x", net.random(8, 8) / 3)), bound)
    (inputs,) = net.batches(1, 64)
    options = {"activations": activations, "target_db": -100, **PLAIN}
    model = quantir.quantize(net.model(), [inputs], integer_only=True, **options)
    graph = quantir.lower(model)
    assert not graph.floats
    found = quantir.load(graph).run(inputs, ["y", "b_codes"])
    (scale,), zero = scale_of(model, "b").flat, 0 if activations == "int16" else -128
    real = (found["b_codes"].astype(int) - zero) * scale
    compare = {"Less": np.less, "GreaterOrEqual": np.greater_equal, "Equal": np.equal}[test]
    np.testing.assert_array_equal(found["y"], compare(real, bound))


@pytest.mark.parametrize("options", [{"activations": "int16"}, {"sixteen_bit": "y"}])
def test_a_layer_that_calibration_saw_nearly_dead_still_has_an_integer_form(options):
    net = Net(2)
    net("MatMul", "y", net("Relu", "b", net("MatMul", "a", "x", [[1.0, 1e-6], [-1, 0]])), np.eye(2))
    batches = [{"x": np.repeat(batch["x"][:, :1], 2, 1)} for batch in net.batches()]
    model = quantir.quantize(net.model(), batches, integer_only=True, target_db=-100, **options)
    assert not quantir.lower(model).floats
