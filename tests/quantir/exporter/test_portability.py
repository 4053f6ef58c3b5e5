"""What is written gives quantir's result in runtimes that have their default options."""

import sys
from functools import partial

import numpy as np
import onnx.parser
import pytest

import quantir
from quantir.comparison.diagnosis.saturation import emulator
from quantir.exporter.export import FORMS
from tests.support.float_networks import (
    Net,
    check_standard,
    decibels,
    in_onnxruntime,
    operators,
    random_net,
)
from tests.support.models import make_model, relative_error


def in_openvino(model, inputs):
    sys.modules["openvino_telemetry"] = None
    core = pytest.importorskip("openvino").Core()
    options = {"INFERENCE_PRECISION_HINT": "f32"}  # the default, but for processors with bfloat16
    return {
        "y": core.compile_model(core.read_model(model.SerializeToString()), "CPU", options)(inputs)[
            0
        ]
    }


@pytest.fixture(
    params=[in_onnxruntime, pytest.param(in_openvino, marks=pytest.mark.other_compilers)]
)
def runtime(request):
    return request.param


def check(runtime, model, original, inputs):
    """Ties may round the other way, but that cannot add a quarter to the error."""
    check_standard(model)
    assert decibels(model, original, inputs) > 15  # 4 bits give 20
    exact, ours = (quantir.load(each).run(inputs)["y"] for each in (original, model))
    assert relative_error(runtime(model, inputs)["y"], exact) < 1.25 * relative_error(ours, exact)


def pool(**window):
    return lambda net: net("AveragePool", "t", "a", **{"kernel_shape": [3, 3], **window})


def signs(net, name):
    return net("Tanh", f"{name}_sign", net("Mul", f"{name}_large", name, 9.0))


def largest_channel(net):
    return net.conv("gate", net("ReduceMax", "top", net("Tanh", "bent", "a"), [1]), 1, 1)


def both_signs(net):
    return net("Concat", "both", "a", net("Neg", "negated", "a"), axis=1)


MIDDLES = {
    "padded pool": pool(pads=[1] * 4, count_include_pad=1),
    "pool without its padding": pool(pads=[1, 2, 2, 1]),
    "same pool": pool(auto_pad="SAME_LOWER", strides=[2, 2], count_include_pad=1),
    "overhanging pool": pool(strides=[2, 2], ceil_mode=1, count_include_pad=1),
    "dilated pool": pool(dilations=[2, 1]),
    "pad and pool": lambda net: net(
        "AveragePool", "t", net("Pad", "p", "a", [0, 0, 1, 1] * 2), kernel_shape=[3, 3]
    ),
    "pad with axes": lambda net: net("Pad", "t", "a", [1, 2, 0, 1], "", [2, 3]),
    "scales with axes": lambda net: net("Resize", "t", "a", "", [2.0, 3, 1, 1], axes=[2, 3, 0, 1]),
    "sizes with axes": lambda net: net("Resize", "t", "a", "", "", [16, 12], axes=[-2, -1]),
    "concat": lambda net: net("Concat", "t", "a", "x", axis=2),
    "clip": lambda net: net("Clip", "t", "a", 0.21, 0.4),
    "hard swish": lambda net: net("HardSwish", "t", "a"),
    "attention": lambda net: net("MatMul", "t", signs(net, "a"), signs(net, "x")),
    "largest channel": lambda net: net("Mul", "t", "a", largest_channel(net)),
    "both signs": lambda net: net(
        "Slice", "t", net("Relu", "r", both_signs(net)), [0], [16], [1], [2]
    ),
    "turned and resized": lambda net: net(
        "Resize",
        "t",
        net("Transpose", "p", "a", perm=[0, 3, 1, 2]),
        "",
        [1.0, 1, 2, 2],
        mode="linear",
    ),
    "biased product": lambda net: net(
        "Add", "t", net("MatMul", "p", "a", net.random(8, 8)), net.random(8)
    ),
}


@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "qoperator"},
        {"integer_only": True},
        {"activations": "int8", "symmetric": True, "integer_only": True},
    ],
)
def test_nodes_between_two_layers(runtime, middle, options):
    net = Net(8, 8, 8)
    net.conv("a", "x", 8, 8)
    net.conv("y", MIDDLES[middle](net), 8, 8, size=1)
    original, (inputs,) = net.model(opset=21), net.batches(1)
    original.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 8  # more is fused then
    check(runtime, quantir.quantize(original, [inputs], **options), original, inputs)


@pytest.mark.parametrize("integer_only", [False, True])
def test_a_padded_pool_with_an_overhang(integer_only):
    """OpenVINO miscomputes this one in floats too."""
    net = Net(8, 8, 8)
    net.conv("a", "x", 8, 8)
    pool(strides=[2, 2], pads=[0, 1, 0, 1], ceil_mode=1, count_include_pad=1)(net)
    net.conv("y", "t", 8, 8)
    (inputs,) = net.batches(1)
    model = quantir.quantize(net.model(), [inputs], integer_only=integer_only)
    check(in_onnxruntime, model, net.model(), inputs)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_a_layer_that_is_left_in_floats_stays_so(runtime, op_type):
    net = Net(8, 4, 4)
    weight = net.random(8, 8, 1, 1)
    weight[0] *= 300  # for a dead channel: one scale for all would leave nothing of the others
    last = net.random(8, 8, 1, 1)
    net(
        op_type,
        "t",
        net.conv("a", "x", 8, 8, gain=[0, *[1] * 7]),
        weight.swapaxes(0, op_type == "Conv"),
    )
    net("Conv", "y", "t", last)
    original, (inputs,) = net.model(), net.batches(1)
    model = quantir.quantize(original, [inputs], exclude="t")
    check(runtime, model, original, inputs)


@pytest.mark.parametrize("form", [None, *FORMS])
@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "weights"},
        {"scheme": "weights", "weight_bits": 4},
        {"scheme": "weights", "weight_bits": 4, "format": "qdq"},
        {"activations": "uint16"},
    ],
)
def test_a_loud_feature_does_not_drown_the_others(runtime, options, form):
    net = Net(64)
    weight, (inputs,) = net.random(64, 16), net.batches(1)
    inputs["x"][:, ::32], weight[::32] = 1000, 0
    net("Gemm", "y", "x", weight, net.random(16))
    model = quantir.quantize(net.model(), [inputs], **options)
    check(runtime, quantir.export(model, form=form) if form else model, net.model(), inputs)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("format", ["qdq", "qoperator"])
@pytest.mark.parametrize("activations", ["uint8", "int8"])
def test_an_export_does_not_saturate(runtime, form, format, activations):
    net = Net(8, 4, 4)
    net("Conv", "a", "x", net.rng.uniform(0.8, 1, (8, 8, 1, 1)))
    net("Gemm", "y", net("Flatten", "flat", "a"), net.rng.uniform(0.8, 1, (5, 128)), transB=1)
    inputs = {"x": net.rng.uniform(0.5, 1, (4, 8, 4, 4)).astype(np.float32)}
    options = {"format": format, "activations": activations, "full_range": True}
    source = quantir.quantize(net.model(), [inputs], target_db=-99, **options)
    model = quantir.export(source, form=form)
    assert not emulator(quantir.from_onnx(model))[1]
    expected = quantir.load(source).run(inputs)["y"]
    assert relative_error(runtime(model, inputs)["y"], expected) < 0.004  # a step of 255


@pytest.mark.parametrize("per_channel", [False, True])
def test_sixteen_bits_beside_a_transpose_and_a_relu(runtime, per_channel):
    net = Net(8, 8, 8)
    net("Transpose", "t", net.conv("a", "x", 8, 8, size=1), perm=[0, 3, 1, 2])
    net.conv("y", net("Relu", "r", net.conv("b", "t", 8, 8)), 8, 8)
    (inputs,) = net.batches(1)
    options = {"activations": "uint16", "per_channel_activations": per_channel}
    check(runtime, quantir.quantize(net.model(), [inputs], **options), net.model(), inputs)


def quantized_and_checked(runtime, net, **options):
    (inputs,) = net.batches(1)
    model = quantir.quantize(net.model(), [inputs], **options)
    check(runtime, model, net.model(), inputs)
    return model, inputs


@pytest.mark.parametrize("activations", ["uint8", "uint16", "int16"])
@pytest.mark.parametrize("op_type", ["GlobalMaxPool", "MatMul"])
def test_a_scale_for_each_channel_after_a_float_node(runtime, op_type, activations):
    net = Net(8, 8, 8)
    net(op_type, "t", *[net("Abs", "a", "x")] * (1 + (op_type == "MatMul")))
    net.conv("y", "t", 8, 8, size=1)
    quantized_and_checked(runtime, net, activations=activations, per_channel_activations=True)


@pytest.mark.parametrize("per_channel", [False, True])
def test_sixteen_bits_beside_signed_bytes(runtime, per_channel):
    net = Net(8, 8, 8)
    net.conv("y", net("Neg", "t", net.conv("a", "x", 8, 8)), 8, 8)
    options = {"activations": "int8", "sixteen_bit": "y", "per_channel_activations": per_channel}
    quantized_and_checked(runtime, net, **options)


@pytest.mark.parametrize("op_type", ["Add", "Mul"])
def test_arithmetic_on_codes_in_a_qoperator_file_that_openvino_loads(runtime, op_type):
    net = Net(8, 8, 8)
    net(op_type, "y", net.conv("a", "x", 8, 8, size=1), "x")
    model, _ = quantized_and_checked(runtime, net, format="qoperator", activations="int8")
    assert f"QLinear{op_type}" not in operators(model)


def test_a_layer_keeps_its_bias_if_its_open_sizes_are_read(runtime):
    net = Net(8, 6, 6)
    net("Relu", "b", net.conv("sums", net("Relu", "r", net.conv("a", "x", 8, 8)), 8, 8))
    net("Shape", "shape", "b")
    sizes = [
        net("Unsqueeze", f"size{axis}", net("Gather", f"dim{axis}", "shape", axis), [0])
        for axis in (2, 3)
    ]
    net.conv("context", net("GlobalAveragePool", "mean", "b"), 8, 8, size=1)
    net("Resize", "wide", "context", "", "", net("Concat", "target", [8, 8], *sizes, axis=0))
    net.conv("y", net("Add", "sum", "wide", "b"), 8, 8)
    (inputs,), net.shape = net.batches(1), (8, "height", "width")
    check(runtime, quantir.quantize(net.model(), [inputs]), net.model(), inputs)


@pytest.mark.parametrize("form", [None, "qdq"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("depth", [5, 40])
def test_a_depth_that_fills_no_whole_block(runtime, depth, bits, form):
    net = Net(3, depth)
    net("MatMul", "y", "x", net.random(depth, 16))
    model = quantir.quantize(net.model(), scheme="weights", weight_bits=bits)
    model = quantir.export(model, form=form) if form else model
    assert all(t.dims[0] != depth for t in model.graph.initializer if len(t.dims) == 2)
    check(runtime, model, net.model(), net.batches(1)[0])


@pytest.mark.parametrize("options", [{}, {"scheme": "weights", "weight_bits": 4}])
def test_a_layer_after_a_sequence(runtime, options):
    net = Net(32)
    net("SequenceEmpty", "none")
    body = onnx.parser.parse_graph(
        "body(int64 i, bool go, seq(float[N, 32]) before) => (bool on, seq(float[N, 32]) after)"
        " {on = Identity(go) row = Sin(x) after = SequenceInsert(before, row)}"
    )
    net("Loop", "rows", net("Size", "count", net("Shape", "shape", "x")), True, "none", body=body)
    net("ConcatFromSequence", "all", "rows", axis=0, new_axis=1)
    net("MatMul", "y", "all", net.random(32, 8))
    (inputs,), original = net.batches(1), net.model()
    model = quantir.quantize(original, [inputs], **options)
    exact = quantir.load(original).run(inputs)["y"]
    assert relative_error(runtime(model, inputs)["y"], exact) < 0.1  # 4 bits give 22 dB


def test_a_float16_tensor_times_itself():
    net = Net(8, 8, 8)
    net("Div", "y", net("MatMul", "square", net.conv("a", "x", 8, 8), "a"), 4.0)
    stored = {name: array.astype(np.float16) for name, array in net.stored.items()}
    inputs = {"x": net.random(2, 8, 8, 8).astype(np.float16)}
    original = make_model(net.nodes, inputs, ["y"], stored)
    check(in_onnxruntime, quantir.quantize(original, [inputs]), original, inputs)


def rounded(net, name, x, scale=0.05, zero_point=0):
    parameters = np.float32(scale), np.int8(zero_point)
    codes = net("QuantizeLinear", f"{name}_codes", x, *parameters)
    return net("DequantizeLinear", name, codes, *parameters)


def lowest_mask(net):
    lowest = np.finfo(np.float32).min
    net("Mul", "mask", net("Cast", "is", net("Less", "below", "x", 0.0), to=1), lowest)
    net("Sigmoid", "y", rounded(net, "coded", "mask", lowest / -255, 127))


def constant_quantized_twice(net):
    net("DequantizeLinear", "stored", np.int8([[9, -30, 0, 7]]), 0.02, np.int8(0))
    net("Add", "sum", rounded(net, "a", "x"), rounded(net, "b", "stored"))
    rounded(net, "y", "sum", 0.07)


def cast_to_integers(op_type, *operands):
    return lambda net: net(op_type, "y", net("Cast", "n", rounded(net, "a", "x"), to=7), *operands)


def scalar_given_an_axis(net):
    net("Unsqueeze", "b", rounded(net, "a", net("ReduceMax", "top", "x", keepdims=0)), [0])
    net("QuantizeLinear", "wide", "x", 0.001, np.int16(0))  # which needs opset 21
    net("Mul", "y", "b", net("DequantizeLinear", "c", "wide", 0.001, np.int16(0)))


@pytest.mark.parametrize(
    "make",
    [
        *(lowest_mask, constant_quantized_twice, scalar_given_an_axis),
        *(cast_to_integers("Pad", [0, 1, 0, 1], -1), cast_to_integers("ReduceSum")),
        cast_to_integers("Clip", 1),
    ],
)
def test_the_export_of_an_unusual_graph(runtime, make):
    make(net := Net(4))
    source, (inputs,) = net.model(opset=21), net.batches(1)
    model = quantir.export(source)
    check_standard(model)
    expected = quantir.load(source).run(inputs)["y"]
    np.testing.assert_allclose(runtime(model, inputs)["y"], expected, atol=0.005)  # under a step


def test_the_integer_form_of_a_gate(runtime):
    net, codes = Net(4, 8, 8), (0.03, np.uint8(120))
    net("QuantizeLinear", "a", "x", *codes)
    contrib = partial(net, domain="com.microsoft")
    contrib("QLinearGlobalAveragePool", "mean", "a", *codes, *codes)
    contrib("QLinearSigmoid", "gate", "mean", *codes, 1 / 255, np.uint8(0))
    contrib("QLinearMul", "gated", "a", *codes, "gate", 1 / 255, np.uint8(0), *codes)
    contrib("QLinearMul", "scaled", "gated", *codes, "mean", *codes, 0.005, np.uint8(120))
    net("DequantizeLinear", "y", "scaled", 0.005, np.uint8(120))
    model, (inputs,) = quantir.export(net.model(), form="integer"), net.batches(1)
    assert "Gather" in operators(model)  # the sigmoid's table
    expected = quantir.load(net.model()).run(inputs)["y"]
    np.testing.assert_allclose(runtime(model, inputs)["y"], expected, atol=0.0051)  # a step


def test_a_scale_for_each_channel_of_the_last_axis(runtime):
    net = Net(8, 64)
    net("MatMul", "y", net("Add", "shifted", "x", net.random(64)), net.random(64, 64))
    (inputs,) = net.batches(1)
    model = quantir.quantize(net.model(), [inputs], per_channel_activations=True)
    check(runtime, model, net.model(), inputs)


def test_an_embedding_of_4_bits(runtime):
    net = Net(16)
    ids = net("Cast", "ids", net("Abs", "size", net("Mul", "wide", "x", 99.0)), to=7)
    net("MatMul", "y", net("Gather", "words", net.random(1024, 64), ids), net.random(64, 16))
    model = quantir.quantize(net.model(), scheme="weights", weight_bits=4)
    assert "MatMulNBits" in operators(model)
    check(runtime, model, net.model(), net.batches(1)[0])


def test_safe_weights_are_exported_as_they_are():
    net = Net(8, 4, 4)
    net.conv("y", "x", 8, 4)
    quantized = quantir.quantize(net.model(), net.batches(), per_channel_activations=False)
    model = quantir.export(quantized)
    assert [t.data_type for t in model.graph.initializer if len(t.dims) == 4] == [3]
    assert set(operators(model)) == {"QuantizeLinear", "DequantizeLinear", "Conv"}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("op_type", "x_type", "w_type"), [("ConvInteger", "i1", "u1"), ("MatMulInteger", "u1", "i1")]
)
def test_bare_integer_products_do_not_saturate(form, op_type, x_type, w_type):
    net = Net()
    net(op_type, "y", "x", "w")
    pairs = zip("xw", (x_type, w_type), strict=True)
    inputs = {name: np.full((1, 2, 2, 2), np.iinfo(kind).max, kind) for name, kind in pairs}
    source = make_model(net.nodes, inputs, ["y"], {})
    model = quantir.export(source, form=form)
    assert not emulator(quantir.from_onnx(model))[1]
    expected = quantir.load(source).run(inputs)["y"]
    np.testing.assert_array_equal(in_onnxruntime(model, inputs)["y"], expected)


@pytest.mark.parametrize("seed", [101, 107, 151, 167])
def test_channels_with_scales_of_their_own_among_other_nodes(runtime, seed):
    net = random_net(seed)
    batches = net.batches(3)
    model = quantir.quantize(net.model(), batches, per_channel_activations=True)
    check(runtime, model, net.model(), batches[0])
