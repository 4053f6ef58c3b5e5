"""`functions="builtin"` writes TFLite's own operators, and `lower` has their bits."""

import numpy as np
import pytest
from onnx import helper, save

import quantir
from quantir.cli.main import main
from tests.support.layers import EVERY_CODE, Layer
from tests.support.microcontroller import operators, run_everywhere, run_micro

f32 = np.float32
FUNCTIONS = {
    "Sigmoid": {"LOGISTIC"},
    "Tanh": {"TANH"},
    "HardSwish": {"HARD_SWISH"},
    "LeakyRelu": {"LEAKY_RELU"},
    "Swish": {"LOGISTIC", "MUL"},
    "HardSigmoid": {"DEPTHWISE_CONV_2D"},
    "Neg": {"DEPTHWISE_CONV_2D"},
}


def function(name, x_scale, x_zero_point, y, shape=(16, 16)):
    x = EVERY_CODE.reshape(shape), x_scale, x_zero_point
    layer = Layer("Sigmoid" if name == "Swish" else name, x, y=y)
    if name == "Swish":
        layer.model.graph.node[1].output[0] = "gate"
        layer.model.graph.node.insert(2, helper.make_node("Mul", ["gate", "real0"], ["real"]))
    return layer


def calibrated(name, rng, **options):
    """The output's range is that of the function, with some to spare."""
    x_scale, x_zero_point = 2 ** rng.uniform(-5.5, -1), int(rng.integers(-90, 90))
    probe = function(name, x_scale, x_zero_point, (1, 0))
    reals = quantir.load(probe.model).run(probe.inputs, outputs=["real"])["real"]
    low, high = min(reals.min(), 0), max(reals.max(), 0)
    scale = (high - low) / 255 * rng.uniform(0.9, 1.2)
    return function(
        name, x_scale, x_zero_point, (scale, min(round(-low / scale), 255) - 128), **options
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_micro_gives_the_bits_of_lower(name, rng):
    for _ in range(12):
        layer = calibrated(name, rng)
        file = quantir.export_tflite(layer.model, functions="builtin")
        assert FUNCTIONS[name] <= set(operators(file))
        (y,) = run_micro(file, layer.inputs)
        np.testing.assert_array_equal(y, layer.run(quantir.lower(layer.model, functions="builtin")))
        assert layer.steps(y) <= 2


@pytest.mark.parametrize("name", FUNCTIONS)
def test_litert_is_near_with_any_number_of_axes(name, rng):
    layer = calibrated(name, rng, shape=(2, 2, 2, 2, 16))
    for (y,) in run_everywhere(
        quantir.export_tflite(layer.model, functions="builtin"), layer.inputs
    ):
        assert layer.steps(y) <= 3  # it rounds in other ways than Micro


@pytest.mark.parametrize(("name", "y"), [("Gelu", (0.03, -120)), ("Sigmoid", (1e-4, -128))])
def test_a_table_stays_where_no_operator_is_near_enough(name, y):
    layer = function(name, 0.05, 0, y)
    file = quantir.export_tflite(layer.model, functions="builtin")
    assert "GATHER" in operators(file)
    assert layer.steps(*run_micro(file, layer.inputs)) == 0


def test_the_command_line(tmp_path, rng, capsys):
    layer = calibrated("Swish", rng)
    save(layer.model, model := str(tmp_path / "model.onnx"))
    np.savez(inputs := str(tmp_path / "x.npz"), **layer.inputs)
    builtin, golden = ["--rounding", "double", "--functions", "builtin"], str(tmp_path / "y.npz")
    assert main(["export", model, "-o", str(tmp_path / "m.tflite"), *builtin[2:]]) == 0
    assert operators((tmp_path / "m.tflite").read_bytes()) == ["LOGISTIC", "MUL"]
    assert main(["run", model, inputs, *builtin, "--integers-only", "--dump", golden]) == 0
    assert main(["compare", model, inputs, "--against", golden, *builtin, "--strict"]) == 0
    assert main(["compare", model, inputs, "--against", golden, *builtin[:2]]) == 1
    for words in (["run", model, inputs], ["export", model, "-o", str(tmp_path / "m.mlir")]):
        assert main([*words, *builtin[2:]]) == 2
        assert "--functions only applies" in capsys.readouterr().err
