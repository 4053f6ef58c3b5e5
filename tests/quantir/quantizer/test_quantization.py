import itertools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import quantir
from quantir import InputError
from quantir.quantizer import Range
from quantir.quantizer.planning.alignment import Alignment, read_policies
from quantir.quantizer.planning.channels import find_channels
from quantir.quantizer.planning.network import Network
from quantir.quantizer.planning.steps import StaticPlan
from tests.support.float_networks import (
    PLAIN,
    Net,
    branching_net,
    check_standard,
    decibels,
    joined,
    operators,
    primitives,
    stored_arrays,
)
from tests.support.models import relative_error
from tests.support.standard import parse

DIGITS = Path(__file__).parents[3] / "examples" / "digits"
FORMATS = ["qdq", "qoperator"]
# One 8-bit rounding of normal values gives about 40 dB, and a fault in a scale or a bias under 15.
SOUND = 25


def check_in_onnxruntime(model, inputs):
    """As users run it, with every optimisation."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    ours = quantir.load(model).run(inputs).values()
    for actual, expected in zip(ours, session.run(None, inputs), strict=True):
        # A tie may round the other way where one of the two computes in floats.
        assert relative_error(actual, expected) < 0.01


def checked(net, *outputs, opset=17, **options):
    """Quantize, and check the result against the standard, the float model and onnxruntime."""
    original, batches = net.model(*outputs, opset=opset), net.batches()
    untouched = original.SerializeToString()
    model = quantir.quantize(original, batches, **options)
    assert original.SerializeToString() == untouched
    check_standard(model)
    for output in original.graph.output:
        assert decibels(model, original, joined(batches), output.name) > SOUND
    check_in_onnxruntime(model, joined(batches))
    return model


@pytest.mark.parametrize(
    ("format", "per_channel", "activations", "symmetric", "align"),
    [
        *itertools.product(FORMATS, [False, True], ["uint8", "int8"], [False, True], [None]),
        *itertools.product(FORMATS, [False, True], ["uint8"], [False], ["none", "largest_input"]),
    ],
)
def test_every_form_is_standard_and_accurate(format, per_channel, activations, symmetric, align):
    options = {"activations": activations, "symmetric": symmetric, "align": align}
    if align == "largest_input":  # the mean of codes with their own scale is often an exact tie
        options["align"] = dict.fromkeys(["Add", "Concat", "MaxPool"], align)
    model = checked(branching_net(), format=format, per_channel_activations=per_channel, **options)
    assert not {"conv", "matmul"} & set(primitives(model))
    assert ("QLinearConv" in operators(model)) == (format == "qoperator")
    zero_point = stored_arrays(model)["hidden_zero_point"]  # after a Relu, and in no group
    assert zero_point.dtype == activations
    assert np.all(zero_point == np.iinfo(activations).min + 128 * symmetric)


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy", "mse"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_digit_classifier_keeps_its_accuracy(method, per_channel):
    pixels, labels = np.load(DIGITS / "inputs.npz")["pixels"], np.load(DIGITS / "labels.npy")
    options = {"method": method, "per_channel_activations": per_channel}
    model = quantir.quantize(DIGITS / "float.onnx", [{"pixels": pixels[:120]}], **options)
    inputs = {"pixels": pixels[120:]}
    assert np.mean(quantir.load(model).run(inputs)["logits"].argmax(1) == labels[120:]) > 0.97
    assert decibels(model, DIGITS / "float.onnx", inputs, "logits") > SOUND


def uneven_net():
    """Narrow channels that matter as much as the wide ones."""
    net, gain = Net(4, 6, 6), np.geomspace(1, 40, 8)
    net("Relu", "features", net.conv("sums", "x", 4, 8, gain))
    net(
        "Conv",
        "y",
        "features",
        net.random(4, 4, 1, 1) / gain.reshape(2, 4, 1, 1).repeat(2, 0),
        group=2,
    )
    return net


@pytest.mark.parametrize("given", ["batches", "ranges"])
@pytest.mark.parametrize(
    "options",
    [{"per_channel_activations": True}, {"per_channel_activations": False, "equalize": True}],
)
def test_uneven_channels_gain(options, given):
    net = uneven_net()
    model, batches = net.model(), net.batches()
    data = {given: batches if given == "batches" else quantir.calibrate(model, batches)}
    plain, better = (
        quantir.quantize(model, batches, **PLAIN),
        quantir.quantize(model, **data, **options),
    )
    inputs = joined(batches)
    assert decibels(better, model, inputs) > decibels(plain, model, inputs) + 3
    assert ("Mul" in operators(better)) != ("equalize" in options)


@pytest.mark.parametrize("per_channel", [False, True])
def test_bias_correction_removes_the_mean_error(per_channel):
    net = Net(256)
    net("MatMul", "y", "x", net.random(256, 32))
    inputs = {"x": (net.rng.uniform(2, 3, (2000, 256)) * np.geomspace(1, 4, 256)).astype("f4")}
    expected = quantir.load(net.model()).run(inputs)["y"]

    def mean_error(on):
        options = {"bias_correction": on, "per_channel_activations": per_channel}
        model = quantir.quantize(net.model(), [inputs], **options)
        return np.abs((quantir.load(model).run(inputs)["y"] - expected).mean(0)).mean()

    assert mean_error(True) < mean_error(False) / 10


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("per_channel", [False, True])
class TestUnusualModels:
    @pytest.fixture
    def options(self, format, per_channel):
        return {"format": format, "per_channel_activations": per_channel}

    def test_dead_channels_and_a_bias_without_weights(self, options):
        net = Net(2, 4, 4)
        weight = net.random(4, 2, 1, 1) * np.reshape([1, 0, 1e-12, 0], (4, 1, 1, 1))
        net("Relu", "features", net("Conv", "sums", "x", weight, [0.0, -1.0, 2.0, 0.0]))
        dead = net.conv("after", net.conv("dead", "x", 2, 2, gain=0), 2, 2)
        net("Add", "y", net.conv("mixed", "features", 4, 2), dead)
        arrays = stored_arrays(checked(net, **options))
        assert all(np.all(array > 0) for name, array in arrays.items() if "_scale" in name)

    def test_normalization_and_constants_are_folded(self, options):
        net = Net(2, 4, 4)
        statistics = net.random(3), net.random(3), net.random(3), net.rng.uniform(0.5, 2, 3)
        net("BatchNormalization", "normal", net.conv("sums", "x", 2, 3), *statistics, epsilon=0.1)
        net("Add", "y", net("Mul", "scaled", net.random(3, 1, 1), "normal"), net.random(1, 3, 1, 1))
        names = {node.name for node in checked(net, **options).graph.node if node.op_type != "Mul"}
        assert not {"normal", "scaled"} & names
        assert not {"BatchNormalization", "Add", "Mul"} & set(operators(checked(net, **PLAIN)))

    def test_a_constant_along_another_axis_is_no_bias(self, options):
        net = Net(2, 3, 3)
        net("Add", "y", net.conv("sums", "x", 2, 3), net.random(3))
        assert "Add" in operators(checked(net, **options))

    def test_float_operators_between_layers(self, options):
        net = Net(2, 4, 4)
        net("Sigmoid", "gate", net.conv("a", "x", 2, 4, gain=3))
        net("LeakyRelu", "leaky", net.conv("b", "gate", 4, 4))
        net("MatMul", "y", net("Tanh", "soft", net.conv("c", "leaky", 4, 4)), net.random(4, 3))
        checked(net, "y", "a", **options)

    def test_consumers_that_sum_over_different_axes(self, options):
        net = Net(2, 4, 4)
        net("MatMul", "y", net.conv("a", "x", 2, 4, gain=[1, 2, 3, 4]), net.random(4, 3))
        checked(net, "y", net.conv("z", "a", 4, 2), **options)

    def test_channels_are_followed_through_moves(self, options):
        net = Net(2, 4, 4)
        net.conv("a", "x", 2, 4, gain=[1, 2, 3, 4])
        net("MatMul", "y", net("Transpose", "last", "a", perm=[0, 2, 3, 1]), net.random(4, 3))
        net("Gemm", "z", net("Reshape", "flat", "a", [-1, 64]), net.random(64, 3))
        model = checked(net, "y", "z", **options)
        assert primitives(model).count("quantize") == 1  # the moves are on codes
        plan = StaticPlan(Network.read(net.model("y", "z")), {})
        families = Alignment(plan, read_policies(None), find_channels(plan.network)).families
        assert {(*x.places, x.size) for x in families} == {("x", 2), ("a", "flat", "last", 4)}

    def test_broadcast_joins_and_a_slice(self, options):
        net = Net(2, 4, 4)
        net("GlobalAveragePool", "mean", net.conv("a", "x", 2, 4))
        net("Add", "sum", net("Add", "shifted", "a", "mean"), net.conv("one", "x", 2, 1))
        net.conv("y", net("Slice", "half", "sum", [1], [3], [1]), 2, 2)
        for align in ("none", "largest_input", {"Add": "output"}):
            checked(net, align=align, **options)

    def test_an_add_aligned_to_its_output_keeps_negative_inputs(self, options):
        net = Net(2, 4, 4)
        net("Relu", "y", net("Add", "sum", net.conv("a", "x", 2, 2), "x"))
        checked(net, align="output", **options)

    def test_a_subgraph_reads_a_quantized_tensor(self, options):
        net = Net(2, 4, 4)
        net.conv("a", "x", 2, 2)
        result = helper.make_tensor_value_info("a_codes", onnx.TensorProto.FLOAT, None)
        body = helper.make_graph([helper.make_node("Neg", ["a"], ["a_codes"])], "g", [], [result])
        positive = net("Greater", "test", net("ReduceMax", "top", "x", keepdims=0), 0.0)
        net.conv("y", net("If", "chosen", positive, then_branch=body, else_branch=body), 2, 2)
        checked(net, **options)

    @pytest.mark.parametrize("opset", [7, 11])
    def test_old_opsets_are_upgraded(self, options, opset):
        net = Net(2, 4, 4)
        net("Softmax", "soft", net.conv("a", "x", 2, 2), axis=1)  # which used to flatten
        net("Unsqueeze", "y", "soft", axes=[0])
        net.nodes.reverse()
        assert checked(net, "y", opset=opset, **options).opset_import[0].version == 13


def test_a_transformer_block_quantizes_its_weights_and_nothing_else():
    net = Net("tokens")
    ids = net("Cast", "ids", net("Abs", "size", net("Mul", "wide", "x", 99.0)), to=7)
    net("Gather", "words", net.random(2048, 32), ids)
    net("Add", "query", net("MatMul", "product", "words", net.random(32, 32) / 30), net.random(32))
    net("MatMul", "scores", "query", net("Transpose", "keys", "words", perm=[0, 2, 1]))
    net("MatMul", "context", net("Softmax", "weights", "scores"), "words")
    net("Add", "y", net("MatMul", "mixed", "context", net.random(32, 32) / 6), "words")
    original = net.model()
    batches = [{"x": net.random(4, tokens).astype(np.float32)} for tokens in (5, 9)]
    summaries = []
    options = {"per_channel_activations": True, "report": summaries.append}
    model = quantir.quantize(original, iter(batches), **options)
    check_standard(model)
    check_in_onnxruntime(model, batches[0])
    assert operators(model).count("QuantizeLinear") == 2
    (summary,) = summaries
    assert summary.quantized == {"Gather": 1, "MatMul": 2}
    assert {"wide", "scores", "context", "y"} <= {node.name for node in summary.floats}
    assert summary.quantized_bytes == model.ByteSize() < 0.3 * summary.float_bytes
    assert decibels(model, original, batches[0]) > SOUND


@pytest.mark.parametrize(("exclude", "left"), [(["side"], 1), (["g*", "side"], 3), ("Conv", 5)])
def test_excluded_layers_keep_their_float_weights(exclude, left):
    assert primitives(checked(branching_net(), exclude=exclude)).count("conv") == left


def test_external_data_functions_and_metadata(tmp_path):
    net = Net(2, 4, 4)
    net("Block", "y", "x", net.random(2, 2, 1, 1), net.random(2, 4, 4), domain="local")
    original = net.model()
    body = [helper.make_node("Conv", ["i", "w"], ["t"]), helper.make_node("Sub", ["t", "c"], ["o"])]
    opsets = original.opset_import[:1]
    original.functions.append(helper.make_function("local", "Block", "iwc", "o", body, opsets))
    helper.set_model_props(original, {"labels": "cat,dog"})
    path, batches = tmp_path / "float.onnx", net.batches()
    onnx.save(original, path, save_as_external_data=True, size_threshold=0)
    model = quantir.quantize(path, batches)
    check_standard(model)
    assert decibels(model, path, batches[0]) > SOUND
    assert model.metadata_props == original.metadata_props


def test_a_nan_is_traced_to_its_input():
    net = Net(2)
    net("MatMul", "y", net("Tanh", "soft", "x"), net.random(2, 2))
    with pytest.raises(InputError, match="batch 0: input 'x' holds NaN, and tensor 'soft' holds"):
        quantir.quantize(net.model(), [{"x": [[np.nan, 1]]}])


def test_bad_requests():
    net = branching_net()
    model, batches = net.model(), net.batches(1)
    ranges = quantir.calibrate(model, batches)
    whole = {name: Range(entry.low, entry.high) for name, entry in ranges.items()}
    for options, message in (
        ({"activations": "int4"}, "one of uint8, int8"),
        ({"format": "QDQ!"}, "one of qdq, qoperator"),
        ({"align": "widest"}, "one of largest_input, output, none"),
        ({"align": {"Mul": "none"}}, "not 'Mul'"),
        ({"exclude": ["typo"]}, "cannot exclude 'typo'"),
        ({"exclude": ["*"]}, "nothing to quantize"),
        ({"ranges": {"x": ranges["x"]}}, "the ranges lack tensor"),
        ({"ranges": whole, "equalize": True}, "calibrated per channel"),
        ({"ranges": whole, "per_channel_activations": True}, "calibrated per channel"),
    ):
        with pytest.raises(InputError, match=message):
            quantir.quantize(model, batches, **options)
    with pytest.raises(InputError, match="no calibration data"):
        quantir.quantize(model)
    for format in FORMATS:
        with pytest.raises(InputError, match="quantized already"):
            quantir.quantize(quantir.quantize(model, batches, format=format), batches)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("per_channel", [False, True])
def test_omitted_inputs_and_outputs(format, per_channel):
    net = Net(3, 4, 4)
    net("Resize", "large", net.conv("first", "x", 3, 4), "", [1.0, 1, 2, 2])
    net("Clip", "low", net.conv("second", "large", 4, 4), "", 1.0)
    net("Slice", "half", net.conv("third", "low", 4, 4), [0, 0], [99, 2], "", [1, 1])
    net("MaxPool", "pooled", "half", kernel_shape=[8, 8])
    net.nodes[-1].output.append("")
    net("Gemm", "product", net("Flatten", "flat", "pooled"), net.random(2, 5), "")
    net("Dropout", "y", "product", "", np.False_)
    checked(net, format=format, per_channel_activations=per_channel, equalize=True)


@pytest.mark.parametrize("opset", [11, 17])
def test_an_output_that_is_listed_twice_keeps_its_places(opset):
    net = Net(3, 4, 4)
    net.conv("b", net.conv("a", "x", 3, 4), 4, 4)
    model = quantir.quantize(net.model("a", "a", "b", opset=opset), net.batches(), report=str)
    check_standard(model)
    assert [output.name for output in model.graph.output] == ["a", "a", "b"]


def test_a_sequence_stays_in_floats_and_is_measured():
    model = parse("""g (float[2, 2] x) => (seq(float[1, 2]) s) <float[2, 2] w = {1, -1, 2, 3}> {
        product = MatMul(x, w)
        s = SplitToSequence(product)
    }""")
    inputs, summaries = {"x": np.float32([[1, 2], [3, -1]])}, []
    quantized = quantir.quantize(model, [inputs], report=summaries.append)
    rows = quantir.load(quantized).run(inputs)["s"]
    np.testing.assert_allclose(rows, [[[5, 5]], [[1, -6]]], atol=0.1)  # a step is 11 / 255
    assert "s[1]" in str(summaries[0])
