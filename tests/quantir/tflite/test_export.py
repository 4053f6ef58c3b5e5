import warnings

import numpy as np
import pytest

import quantir
import quantir.tflite
from quantir.cli.main import main
from tests.support import digits, fuzz_corpus
from tests.support.integer_networks import IntegerNetwork
from tests.support.microcontroller import as_taken, lite_runner, narrowed, operators, run_micro
from tests.support.models import Case, assert_close, assert_identical, relative_error

f32, i8 = np.float32, np.int8


def test_the_default_delegate_runs_it_by_the_models_names():
    inputs = digits.samples(100)
    actual = lite_runner(quantir.export_tflite(digits.MODEL, shapes={"batch": 100}))(**inputs)
    # XNNPACK rescales in float32, as ONNX does.
    assert_identical([actual["logits"]], quantir.load(digits.MODEL).run(inputs).values())


@pytest.mark.parametrize("seed", range(20))
def test_the_default_delegate_takes_every_kind_of_layer(seed):
    network = IntegerNetwork(seed, scales="random")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        actual = lite_runner(quantir.export_tflite(network.model))(**network.inputs)
    expected = quantir.load(quantir.lower(network.model)).run(network.inputs)
    assert {name: y.shape for name, y in actual.items()} == {
        n: y.shape for n, y in expected.items()
    }
    first = network.outputs[1]  # its roundings are others, so later layers drift apart
    assert np.abs(actual[first] - expected[first]).max() < 2.01 * network.scale[first]


def test_onnxs_float_node_tests_are_right_or_refused():
    written = 0
    for model, inputs in fuzz_corpus.node_tests()[::3]:
        try:
            graph = quantir.from_onnx(model, shapes={name: x.shape for name, x in inputs.items()})
            if any(quantir.ir.Trait.CONVERTS in op.primitive.traits for op in graph.ops):
                continue  # ties and casts out of range differ
            file = quantir.export_tflite(graph)
        except quantir.UnsupportedError:
            continue
        actual = lite_runner(file)(**as_taken(file, inputs))
        expected = narrowed(quantir.load(graph).run(inputs))
        assert_close([actual[name] for name in expected], expected.values(), rtol=1e-4, atol=1e-5)
        written += 1
    assert written > 150


@pytest.mark.parametrize("seed", range(6))
def test_int8_edges_are_the_codes_with_the_channels_last(seed):
    network = IntegerNetwork(seed, ["conv", "max_pool", "conv"], spatial=2)
    last = network.outputs[-1]
    model = network.so_far([last])
    file = quantir.export_tflite(model, io="int8")
    assert not {"DEQUANTIZE", "TRANSPOSE"} & set(operators(file))
    dump = quantir.load(quantir.lower(model, layout="nhwc")).dump(network.inputs)
    assert_identical(run_micro(file, {"x": dump["x_q"]}), [dump[last.replace("_dq", "_q")]])
    runner = lite_runner(file)
    for details, name in (
        (runner.get_input_details()["x"], "x_dq"),
        (runner.get_output_details()[last], last),
    ):
        scale, zero_point = network.codes[name]
        assert details["quantization"] == (
            scale,
            int(zero_point) - 128 * (network.dtype is np.uint8),
        )


@pytest.mark.parametrize("edge", ["input", "output"])
def test_int8_edges_are_refused_where_floats_are_computed(edge):
    network = IntegerNetwork(0, ["conv"])
    y = network.node("Exp", "x" if edge == "input" else "x_dq", name="y")
    outputs = [network.node("QuantizeLinear", y, f32(1), i8(0)) if edge == "input" else y]
    with pytest.raises(quantir.UnsupportedError, match=f"{edge} '.' is not"):
        quantir.export_tflite(network.so_far(outputs), io="int8")


def product(rng, w):
    x = rng.integers(-128, 128, (50, len(w)), i8)
    return Case("QLinearMatMul", x, f32(0.02), i8(3), w, f32(0.01), i8(-9), f32(0.04), i8(0))


def test_a_weights_zero_point_is_taken_from_the_codes_where_they_have_room(rng):
    case = product(rng, rng.integers(-100, 100, (8, 5), i8))
    file = quantir.export_tflite(case.model)
    assert operators(file) == ["FULLY_CONNECTED"]
    assert_identical(
        run_micro(file, case.inputs),
        quantir.load(quantir.lower(case.model)).run(case.inputs).values(),
    )


def test_otherwise_the_layer_goes_into_floats_and_is_listed(rng):
    case = product(rng, np.linspace(-128, 127, 40).astype(i8).reshape(8, 5))
    with pytest.warns(RuntimeWarning, match=r"node 'node'.*quantize them symmetrically"):
        file = quantir.export_tflite(case.model)
    (actual,), (expected,) = run_micro(file, case.inputs), case.quantir()
    assert np.abs(actual.astype(int) - expected).max() <= 1
    placement = quantir.check(case.model, target="tflite").placement
    assert ([node.node for node in placement.in_floats], placement.host) == (["node"], [])


def test_a_dynamically_quantized_layer_goes_into_floats_and_is_listed(rng):
    x, w = rng.normal(size=(4, 16)).astype(f32), rng.integers(-127, 128, (16, 8), i8)
    case = Case("com.microsoft.DynamicQuantizeMatMul", x, w, f32(0.01), i8(0))
    with pytest.warns(RuntimeWarning, match="quantize the result too"):
        file = quantir.export_tflite(case.model)
    assert relative_error(lite_runner(file)(**case.inputs)["y0"], case.quantir()[0]) < 1e-6


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case("MatMulInteger", np.ones((2, 2), i8), np.ones((2, 2), i8)), "codes, not sums"),
        (Case("MaxPool", np.ones((1, 1, 5), f32), kernel_shape=[2], dilations=[2]), "no dilation"),
        (Case("NonZero", np.ones(3, f32)), "known only at run time"),
        (Case("Det", np.ones((2, 2), f32)), "no TFLite operator is written for this det"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_refusal_names_the_node_and_coverage_foretells_it(case, reason):
    with pytest.raises(quantir.UnsupportedError, match=f"node 'node'.*{reason}"):
        quantir.export_tflite(case.model)
    report = quantir.check(case.model, target="tflite")
    assert not report.ok
    assert [(node.node, reason in node.reasons[0]) for node in report.placement.host] == [
        ("node", True)
    ]


def test_open_sizes_are_refused_with_the_remedy():
    with pytest.raises(quantir.InputError, match=r"'pixels' is float32\[batch.*--dim"):
        quantir.export_tflite(digits.MODEL)


def test_the_command_line_prints_the_edges(tmp_path, capsys):
    path = tmp_path / "model.tflite"
    assert main(["export", digits.MODEL, "-o", str(path), "--dim", "batch=1", "--io", "int8"]) == 0
    assert path.read_bytes() == quantir.export_tflite(digits.MODEL, io="int8", shapes={"batch": 1})
    scale, zero_point = lite_runner(path.read_bytes()).get_input_details()["pixels"]["quantization"]
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("input"))
    assert row.split()[-4:] == [str(f32(scale)), str(zero_point), "channels", "last"]
    assert main(["coverage", digits.MODEL, "--target", "tflite", "--dim", "batch=1"]) == 0


@pytest.mark.parametrize("flags", ["-o a.onnx --io int8", "-o a.tflite --form qdq --dim batch=1"])
def test_a_flag_of_the_other_format_is_refused(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["export", digits.MODEL, *flags.split()]) == 2
    assert not list(tmp_path.iterdir())
