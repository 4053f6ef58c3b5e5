"""Each scheme, on each kind of source."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import quantir
from quantir import InputError
from quantir.quantizer import Ranges
from quantir.quantizer.options import Options
from quantir.quantizer.quantization import prepare
from tests.support import digits
from tests.support.float_networks import (
    PLAIN,
    Net,
    branching_net,
    check_standard,
    decibels,
    in_onnxruntime,
    joined,
    operators,
    primitives,
    stored_arrays,
    summarized,
)
from tests.support.memory import peak_memory
from tests.support.models import make_model, relative_error

SCHEMES = [
    {},
    {"format": "qoperator"},
    {"per_channel_activations": True},
    {"activations": "int16"},
    {"scheme": "dynamic"},
    {"scheme": "weights"},
    {"scheme": "weights", "format": "qoperator"},
]

ONES = {"x": np.ones((1, 3, 8, 8), np.float32)}


def language_model(width=64, dtype=np.float32):
    """An embedding, a layer with a bias, and a head whose weight is the embedding's."""
    rng = np.random.default_rng(0)
    stored = {
        "head": rng.normal(size=(width, 2048)),
        "w": rng.normal(size=(width, width)) / 8,
        "b": rng.normal(size=width) / 4,
    }
    nodes = [
        helper.make_node("Transpose", ["head"], ["table"]),
        helper.make_node("Gather", ["table", "ids"], ["words"]),
        helper.make_node("MatMul", ["words", "w"], ["product"]),
        helper.make_node("Add", ["b", "product"], ["biased"]),
        helper.make_node("Tanh", ["biased"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "head"], ["y"]),
    ]
    inputs, stored = (
        {"ids": rng.integers(2048, size=(2, 50))},
        {name: array.astype(dtype) for name, array in stored.items()},
    )
    shapes = {"ids": ["batch", "tokens"]}
    return make_model(nodes, inputs, ["y"], stored, opset=17, shapes=shapes), inputs


def check_both_runtimes(model, original, inputs, least):
    check_standard(model)
    exact = quantir.load(original).run(inputs)["y"]
    for actual in (quantir.load(model).run(inputs)["y"], in_onnxruntime(model, inputs)["y"]):
        assert actual.dtype == exact.dtype
        assert -20 * np.log10(relative_error(actual, exact)) > least


@pytest.mark.parametrize("format", ["qdq", "qoperator"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("width", "block_size"), [(64, 32), (96, 32), (45, 16), (64, 128)])
@pytest.mark.parametrize(("bits", "least"), [(4, 14), (8, 36)])  # three roundings of 20 or 44 dB
def test_weights_in_blocks(format, symmetric, width, block_size, bits, least):
    original, inputs = language_model(width)
    options = {"format": format, "symmetric": symmetric, "block_size": block_size}
    model, summary = summarized(original, scheme="weights", weight_bits=bits, **options)
    check_both_runtimes(model, original, inputs, least)
    assert summary.quantized == {"Gather": 1, "MatMul": 2}
    assert operators(model).count("MatMulNBits") == (2 if format == "qoperator" else 0)
    assert format == "qoperator" or not any(node.domain for node in model.graph.node)


def test_tied_weights_are_stored_once():
    model = quantir.quantize(
        language_model()[0], scheme="weights", weight_bits=4, format="qoperator"
    )
    assert model.ByteSize() < 1.5 * 2048 * 64 / 2


def test_dynamic_needs_no_data_and_quantizes_a_shared_input_once():
    net = branching_net()
    net("MatMul", "z", "biased", net.random(9, 3))
    model = quantir.quantize(net.model("y", "z"), scheme="dynamic")
    check_both_runtimes(model, net.model("y", "z"), net.batches()[0], 25)
    counts = [operators(model).count(x) for x in ("ConvInteger", "MatMulInteger")]
    assert (*counts, operators(model).count("DynamicQuantizeLinear")) == (5, 5, 9)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("activations", "symmetric"), [("uint16", False), ("int16", True)])
def test_sixteen_bits_everywhere(per_channel, activations, symmetric):
    net = branching_net()
    original, batches = net.model(), net.batches()
    options = {"per_channel_activations": per_channel, "symmetric": symmetric}
    narrow = quantir.quantize(original, batches, **options)
    model = quantir.quantize(original, batches, activations=activations, **options)
    inputs = net.batches(1)[0]
    check_both_runtimes(
        model, original, inputs, decibels(narrow, original, inputs) + 2
    )  # weights stay
    assert stored_arrays(model)["x_zero_point"].dtype == activations


@pytest.mark.parametrize("format", ["qdq", "qoperator"])
@pytest.mark.parametrize("chosen", ["grouped", "hidden_sums", "sum", "side"])
def test_sixteen_bits_for_chosen_nodes(format, chosen):
    net = branching_net()
    batches = net.batches()
    model = quantir.quantize(net.model(), batches, sixteen_bit=[chosen], format=format)
    check_both_runtimes(model, net.model(), batches[0], 25)
    source = next(node.input[0] for node in net.nodes if node.name == chosen)
    arrays = stored_arrays(model)
    assert arrays[f"{source}_zero_point"].dtype == np.uint16
    assert arrays["x_zero_point"].dtype == np.uint8


def in_float16(net):
    stored = {k: x.astype(np.float16) if x.dtype == "f4" else x for k, x in net.stored.items()}
    inputs, shapes = {"x": np.zeros((), np.float16)}, {"x": ["batch", *net.shape]}
    return make_model(net.nodes, inputs, ["y"], stored, opset=17, shapes=shapes)


@pytest.mark.parametrize("options", SCHEMES)
def test_float16_sources(options):
    original, inputs = language_model(dtype=np.float16)
    check_both_runtimes(quantir.quantize(original, [inputs], **options), original, inputs, 25)
    net = branching_net()
    original, inputs = in_float16(net), {"x": joined(net.batches())["x"].astype(np.float16)}
    model, summary = summarized(original, [inputs], **options)
    check_both_runtimes(model, original, inputs, 25)
    assert summary.quantized["Gemm"] == 2


def merged_decoder():
    """Two branches that use the same names, share one weight, and have one of their own each."""
    net = Net(64)

    def branch(gain):
        own = numpy_helper.from_array(np.float32(net.random(64, 64) * gain), "own")
        shift = numpy_helper.from_array(np.float32([gain]), "shift")
        nodes = [
            helper.make_node("MatMul", ["first", "own"], ["a"], "inner"),
            helper.make_node("Max", ["a", "shift"], ["b"]),
            helper.make_node("MatMul", ["b", shared], ["out"], "shared"),
        ]
        result = helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, None)
        return helper.make_graph(nodes, "branch", [], [result], [own, shift])

    shared = net.store(net.random(64, 512))
    net("MatMul", "first", "x", net.random(64, 64) / 8)
    net("Greater", "test", net("ReduceMean", "mean", "x", keepdims=0), 0.0)
    net("If", "y", "test", then_branch=branch(1), else_branch=branch(100))
    return net.model(), [{"x": np.float32(net.random(32, 64) + mean)} for mean in (0.2, -0.2)]


@pytest.mark.parametrize("options", SCHEMES)
def test_layers_inside_an_if(options):
    original, batches = merged_decoder()
    data = None if options.get("scheme") == "dynamic" else batches
    model, summary = summarized(original, data, evaluation=batches, **options)
    for inputs in batches:
        check_both_runtimes(model, original, inputs, 25)
    assert summary.quantized == {"MatMul": 5}
    assert len(summary.layers) == 5
    assert all(25 < layer.decibels < 60 for layer in summary.layers)


def test_branches_share_their_codes():
    model = quantir.quantize(merged_decoder()[0], scheme="dynamic")
    assert [x.shape for x in stored_arrays(model).values()].count((64, 512)) == 1


def test_a_branch_that_no_batch_takes_stays_in_floats():
    original, (taken, other) = merged_decoder()
    model, summary = summarized(original, [taken])
    check_both_runtimes(model, original, other, 25)
    assert summary.quantized == {"MatMul": 3}
    assert "calibrate on data that takes each branch" in str(summary)


def test_layers_that_no_batch_reaches_are_named_as_the_cause():
    original, (taken, _) = merged_decoder()
    del original.graph.node[-1].attribute[1].g.node[:]
    original.graph.node[-1].attribute[1].g.node.append(helper.make_node("Neg", ["x"], ["out"]))
    with pytest.raises(InputError, match="no batch takes a branch with a layer"):
        quantir.quantize(original, [taken], exclude="first")


def test_a_branch_that_only_held_back_batches_take_is_scored_quantized():
    original, batches = merged_decoder()
    model, summary = summarized(original, batches)
    assert summary.scored_on == "calibration"
    assert summary.decibels["y"] == pytest.approx(decibels(model, original, batches[1]), 1e-4)


def test_a_model_that_is_quantized_in_part_keeps_that_part():
    original, inputs = language_model()
    half = quantir.quantize(original, scheme="weights", weight_bits=4, exclude=iter(["y"]))
    model = quantir.quantize(half, scheme="dynamic")
    check_both_runtimes(model, half, inputs, 30)
    assert all(
        tensor in model.graph.initializer
        for tensor in half.graph.initializer
        if tensor.name != "head"
    )


def test_ranges_reach_into_branches():
    original, batches = merged_decoder()
    ranges = quantir.calibrate(original, batches)
    assert ranges["y/else_branch/b"].high > 20 * ranges["y/then_branch/b"].high
    assert quantir.quantize(original, ranges=ranges) == quantir.quantize(original, batches, **PLAIN)


@pytest.mark.parametrize("options", [{}, *SCHEMES[-3::2]])
def test_untouched_nodes_come_out_as_they_went_in(options):
    net = Net(5, 16)
    net(
        "BiasGelu",
        "a",
        net("MatMul", "first", "x", net.random(16, 16)),
        net.random(16),
        domain="com.microsoft",
    )
    net(
        "SkipLayerNormalization", "b", "a", "x", net.random(16), epsilon=0.5, domain="com.microsoft"
    )
    net.nodes[-1].output.extend(["", "", "sum"])
    net.nodes[-1].doc_string = "fused"
    net("Hardmax", "c", "sum", axis=1)
    net.nodes[-1].ClearField("name")
    net("MatMul", "y", "b", net.random(16, 16))
    original = net.model("y", "c")
    model = quantir.quantize(original, net.batches(), **options)
    assert all(node in model.graph.node for node in original.graph.node[1:4])
    assert {tensor.name for tensor in model.graph.initializer} > {"stored1", "stored2"}


def test_a_fused_product_is_found_by_what_it_does():
    net = Net(3, 16)
    net("FusedMatMul", "a", "x", net.random(8, 16), transB=1, alpha=0.5, domain="com.microsoft")
    net("Div", "y", net("Sub", "b", "a", net.random(8)), net.rng.uniform(1, 2, 8))
    batches = net.batches()
    model = quantir.quantize(net.model(), batches)
    check_both_runtimes(model, net.model(), batches[0], 30)
    assert not {"FusedMatMul", "Sub", "Div"} & set(operators(model))


@pytest.mark.parametrize("options", [{}, {"scheme": "dynamic"}, {"integer_only": True}])
def test_a_layer_is_found_inside_any_operator(options):
    net = Net(4, 6, 6)
    fused = {"activation": "Relu", "domain": "com.microsoft"}
    net("FusedConv", "a", "x", net.random(8, 4, 1, 1), net.random(8), **fused)
    net("Einsum", "b", "a", net.random(8, 5), equation="nchw,cd->nhwd")
    net("Einsum", "c", "b", net.random(3, 6, 5), equation="nhwd,ewd->nhe")
    net("Gemm", "y", net("Flatten", "flat", "c"), net.random(18, 18), "flat")
    original, batches = net.model(), net.batches()
    model, summary = summarized(original, batches, **options)
    check_both_runtimes(model, original, batches[0], 25)
    assert {layer.name for layer in summary.layers} >= {"a", "b", "c", "y"}
    assert not {"conv", "matmul", "einsum"} & set(primitives(model))
    if not options:
        assert "Einsum" in operators(quantir.quantize(original, batches, exclude="b"))
        assert "b" in summarized(original, batches, sixteen_bit="b")[1].widened


@pytest.mark.parametrize("options", SCHEMES[:4])
@pytest.mark.parametrize("activations", ["uint8", "int8"])
def test_whatever_only_selects_keeps_codes(options, activations):
    net = Net(2, 4, 4)
    net("DepthToSpace", "b", net("Dropout", "same", net.conv("a", "x", 2, 8)), blocksize=2)
    net("Expand", "d", net("Tile", "c", "b", [1, 2, 1, 1]), [1, 4, 1, 1])
    net.conv("y", net("SpaceToDepth", "e", "d", blocksize=2), 16, 2)
    batches = net.batches()
    model, summary = summarized(net.model(), batches, **{"activations": activations, **options})
    check_both_runtimes(model, net.model(), batches[0], 25)
    assert not summary.floats


@pytest.mark.parametrize("scheme", ["dynamic", "weights"])
def test_a_large_model_is_read_and_written_a_layer_at_a_time(scheme, tmp_path):
    net, name = Net(256), "x"
    for index in range(48):
        name = net("Tanh", f"t{index}", net("MatMul", f"p{index}", name, net.random(256, 256) / 16))
    source, target = tmp_path / "float.onnx", tmp_path / "out.onnx"
    onnx.save(net.model(opset=21), source, save_as_external_data=True)

    with peak_memory() as peak:
        result = prepare(source, None, None, Options(scheme=scheme), None, summarized=False)
        assert result.serializer.save(target, limit=1000).name == "out.onnx.data"

    assert peak() < 48 * 256 * 256 * 4  # the float weights
    assert decibels(target, source, net.batches()[0], name) > 20


def test_calibration_holds_few_tensors_at_once():
    net, name = Net(64), "x"
    for index in range(40):
        name = net("Sin", f"t{index}", name)
    batches = net.batches(1, 4096)
    with peak_memory() as peak:
        quantir.calibrate(net.model(), batches)
    assert peak() < 15 * batches[0]["x"].nbytes


def test_ranges_that_the_first_release_saved():
    """The file is what quantir 0.1.0 wrote for the first 120 digits."""
    path = Path(__file__).with_name("data") / "digits_ranges_v1.json"
    pixels = np.load(digits.INPUTS)["pixels"]
    saved, found = (
        Ranges.load(path),
        quantir.calibrate(digits.FLOAT_MODEL, {"pixels": pixels[:120]}),
    )
    assert saved.keys() == found.keys()
    for name, entry in saved.items():  # float sums may be taken in another order
        assert entry.axis == found[name].axis
        np.testing.assert_allclose(entry.high, found[name].high, 1e-5)
    model = quantir.quantize(digits.FLOAT_MODEL, ranges=path)
    assert decibels(model, digits.FLOAT_MODEL, {"pixels": pixels[120:]}, "logits") > 30


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "gptq"}, "one of static, dynamic, weights"),
        ({"weight_bits": 4}, "weight_bits belongs to the scheme 'weights', not 'static'"),
        ({"scheme": "weights", "weight_bits": 3}, "one of 4, 8"),
        ({"scheme": "weights", "block_size": 33}, "one of 16, 32"),
        ({"scheme": "dynamic", "method": "mse"}, "method belongs to"),
        ({"scheme": "dynamic", "error_compensation": True}, "no calibration data"),
        ({"scheme": "dynamic", "target_db": 30}, "needs data"),
        ({"scheme": "dynamic", "evaluation": [], "report": str}, "no evaluation data"),
        ({"scheme": "dynamic", "rank": True}, "needs a report"),
        ({"scheme": "dynamic", "bias_correction": False}, "bias_correction belongs to"),
        ({"scheme": "dynamic", "batches": ONES, "evaluation": ONES}, "nothing is calibrated"),
        ({"percentile": 99.999}, "belongs to the method 'percentile'"),
        ({"ranges": "ranges.json", "method": "mse"}, "given ranges replace"),
        ({"activations": "int16", "sixteen_bit": "side"}, "all activations have 16 bits"),
        ({"activations": "int16", "full_range": True}, "full range anyway"),
        ({"sixteen_bit": "side", "exclude": "side"}, "no codes of its own"),
        ({"target_db": np.nan}, "a number of decibels"),
        ({"sixteen_bit": ["typo"]}, "cannot give 16 bits to 'typo'"),
        ({"max_drop": -1}, "0 or more"),
        ({"max_drop": 1, "batches": ONES}, "needs a metric, or an evaluation folder"),
        ({"metric": len}, "needs a max_drop"),
        ({"metric": 1, "max_drop": 1}, "must be a function"),
        ({"metric": str, "max_drop": 1, "batches": ONES}, "must return a number"),
        ({"metric": lambda model: np.nan, "max_drop": 1, "batches": ONES}, "float model is nan"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(InputError, match=message):
        quantir.quantize(branching_net().model(), **options)
