import json

import numpy as np
import pytest

import quantir
from quantir import ir
from quantir.cli.main import main
from quantir.ir import primitives as p
from quantir.lowering.rescaler import TOO_FINE
from tests.support import digits
from tests.support.integer_networks import KINDS, IntegerNetwork
from tests.support.models import Case, assert_identical
from tests.support.networks import Network
from tests.support.quantized import Sampler
from tests.support.random_graphs import RandomNetwork

f32, i8 = np.float32, np.int8
pytestmark = pytest.mark.filterwarnings("error")


def run(graph, inputs, **options):
    return list(quantir.load(graph, **options).run(inputs).values())


def float_primitives(graph):
    return [
        op.primitive for op in graph.ops if any(v.dtype == f32 for v in op.inputs[:1] + op.outputs)
    ]


@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("kind", dict.fromkeys(KINDS))
def test_a_layer_has_no_floats_and_is_within_two_steps_of_onnx(kind, rounding):
    for seed in range(8):
        network = IntegerNetwork(seed, [kind], ("random", "binary")[seed % 2])
        graph = quantir.lower(network.model, rounding=rounding)
        assert (graph.floats, graph.overflows) == ({}, {})
        assert set(float_primitives(graph)) <= {p.QUANTIZE, p.QUANTIZE_AWAY, p.DEQUANTIZE}
        expected = run(network.model, network.inputs, fuse_qdq=False)
        pairs = zip(network.outputs, run(graph, network.inputs), expected, strict=True)
        for name, ours, theirs in pairs:
            steps = np.abs(ours - theirs).max() / network.scale[name]
            assert steps < 2.01, (seed, name)
            if steps:
                break  # the later layers no longer have the same input


@pytest.mark.parametrize("seed", range(30))
def test_the_layout_and_the_kernels_change_no_result(seed):
    network, rounding = IntegerNetwork(seed), ("double", "single")[seed % 2]
    first, last = (
        quantir.lower(network.model, rounding=rounding, layout=each) for each in ("nchw", "nhwc")
    )
    expected = run(first, network.inputs, kernels="numpy")
    for graph in (first, last, ir.decompose(last)):
        assert_identical(run(graph, network.inputs), expected)


@pytest.mark.parametrize("seed", range(12))
def test_both_forms_of_a_network_give_the_same_codes(seed):
    qoperator, qdq = (Network(form, seed) for form in ("qoperator", "qdq"))
    graphs = [quantir.lower(network.model) for network in (qoperator, qdq)]
    assert [float_primitives(graph) for graph in graphs] == [[p.QUANTIZE_AWAY, p.DEQUANTIZE]] * 2
    assert_identical(*(run(graph, qdq.inputs) for graph in graphs))


@pytest.mark.parametrize("seed", range(20))
def test_the_inputs_and_outputs_stay_as_they_are(seed):
    model = RandomNetwork(Sampler(seed)).model()
    original, lowered = map(quantir.load, (model, quantir.lower(model, layout="nhwc")))
    assert (lowered.inputs, lowered.outputs) == (original.inputs, original.outputs)


def test_channels_last_has_transposes_only_at_the_edges():
    network = IntegerNetwork(3, ["conv", "max_pool", "add", "resize", "pad", "conv", "concat"])
    graph = quantir.lower(network.so_far(network.outputs[-1:]), layout="nhwc")
    turns = [op for op in graph.ops if op.primitive is p.TRANSPOSE]
    assert turns == [graph.ops[0], graph.ops[-1]]
    assert np.uint8 not in {value.dtype.type for op in graph.ops for value in op.outputs}


def test_a_chain_of_functions_is_one_table():
    network = IntegerNetwork(1, ["requantize"])
    real = network.node("Tanh", network.node("Mul", "x_dq", network.node("Erf", "x_dq")))
    codes = network.node("QuantizeLinear", real, f32(0.01), i8(0))
    model = network.so_far([codes])
    graph = quantir.lower(model, rounding="single")
    assert [op.primitive for op in graph.ops] == [p.QUANTIZE, p.TABLE]
    assert_identical(run(graph, network.inputs), run(model, network.inputs))


def test_what_stays_in_floats_is_listed_with_the_reason():
    network = IntegerNetwork(1, ["requantize"])
    sizes = np.array(network.shape["x_dq"]) * [1, 1, 2, 2]
    cubic = network.node("Resize", "x_dq", "", "", sizes, mode="cubic", name="cubic")
    codes = network.node("QuantizeLinear", cubic, f32(1e-9), i8(0))
    model = network.so_far([codes, network.node("Exp", "x_dq", name="exp")])
    graph = quantir.lower(model, rounding="single")
    assert {origin.name: reason for origin, reason in graph.floats.items()} == {
        "cubic": TOO_FINE,
        "exp": "it is not between a dequantize and a quantize with stored scales",
    }
    assert_identical(run(graph, network.inputs), run(model, network.inputs))


@pytest.mark.parametrize(("terms", "overflows"), [(66_311, False), (66_312, True)])
def test_a_sum_that_could_overflow_in_the_model_is_listed(terms, overflows):
    x, w = np.zeros((1, terms), i8), np.full((terms, 2), 127, i8)
    model = Case("QLinearMatMul", x, f32(1), i8(-128), w, f32(1), i8(0), f32(1e8), i8(0)).model
    assert (255 * 127 * terms >= 2**31) == overflows
    assert bool(quantir.lower(model).overflows) == overflows


def test_a_dump_has_the_models_names_and_the_constants_that_give_its_codes():
    inputs, model = digits.samples(2), quantir.load(quantir.lower(digits.MODEL, rounding="single"))
    dump = model.dump(inputs, integers_only=True)
    assert {array.dtype.name for array in dump.values()} == {"int8", "int32"}
    assert dump.keys() < model.dump(inputs).keys()
    sums, multiplier, shift = (
        dump[f"sums2_quantized:{part}"].astype(np.int64)
        for part in ("accumulator", "multiplier", "shift")
    )
    codes = ((sums * multiplier + (1 << shift - 1)) >> shift) + dump["sums2_zero_point"]
    np.testing.assert_array_equal(dump["sums2_quantized"], codes.clip(-128, 127))


def test_lowering_again_changes_nothing_or_is_refused():
    graph, inputs = quantir.lower(digits.MODEL), digits.samples()
    assert_identical(run(quantir.lower(graph, layout="nhwc"), inputs), run(graph, inputs))
    with pytest.raises(quantir.InputError, match="already lowered"):
        quantir.lower(graph, rounding="single")


@pytest.mark.parametrize("option", [{"rounding": "nearest"}, {"layout": "NHWC"}])
def test_an_unknown_option_is_refused(option):
    with pytest.raises(quantir.InputError, match="must be"):
        quantir.lower(digits.MODEL, **option)


def test_the_command_line_signs_off_its_own_dump(tmp_path, capsys):
    dump, flags = str(tmp_path / "dump.npz"), ["--rounding", "double"]
    written = ["--layout", "nhwc", "--integers-only", "--dump", dump]
    assert main(["run", digits.MODEL, digits.INPUTS, *flags, *written]) == 0
    assert np.load(dump)["sums1_quantized"].shape[1:] == (8, 8, 8)
    capsys.readouterr()
    against = ["compare", digits.MODEL, digits.INPUTS, "--against", dump, "--json"]
    assert main([*against, *flags]) == 0
    assert json.loads(capsys.readouterr().out)["ok"]
    assert main([*against, "--rounding", "single"]) == 1
    assert main(["show", digits.MODEL, *flags]) == 0
    assert " = rescale(" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags", ["--layout nhwc", "--integers-only", "--rounding double --no-fuse-qdq"]
)
def test_a_flag_that_would_do_nothing_is_refused(flags):
    assert main(["run", digits.MODEL, "--random", *flags.split()]) == 2
