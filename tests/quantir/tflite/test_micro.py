"""TFLite Micro gives the bits of `lower` with double rounding."""

import warnings

import numpy as np
import pytest

import quantir
from tests.support import digits
from tests.support.integer_networks import KINDS, MORE_KINDS, IntegerNetwork
from tests.support.microcontroller import narrowed, operators, run_micro
from tests.support.models import Case, assert_identical
from tests.support.networks import Network
from tests.support.odd_layers import odd_layers
from tests.support.quantized import Sampler
from tests.support.random_graphs import RandomNetwork
from tests.support.wide_layers import WIDE_LAYERS, convolution

f32, i8 = np.float32, np.int8
EVERY_CODE = np.arange(-128, 128, dtype=i8)


def check(model, inputs):
    shapes = {name: x.shape for name, x in inputs.items()}
    lowered = quantir.lower(model, rounding="double")
    reasons = " ".join(lowered.floats.values())
    assert not reasons or "finer steps" in reasons or "too fine" in reasons  # extreme scales
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if lowered.floats else "error")
        file = quantir.export_tflite(model, shapes=shapes)
    expected = quantir.load(lowered).run(inputs)
    assert_identical(run_micro(file, inputs), narrowed(expected).values())
    return file


def test_the_demos_model():
    check(digits.MODEL, digits.samples(200))


@pytest.mark.parametrize("kind", dict.fromkeys(KINDS))
def test_each_kind_of_layer(kind):
    for seed in range(9):
        network = IntegerNetwork(seed, [kind])
        check(network.model, network.inputs)


@pytest.mark.parametrize("kind", [*dict.fromkeys(KINDS), *MORE_KINDS])
def test_each_kind_of_layer_in_both_widths(kind):
    for seed in range(3):
        network = IntegerNetwork(seed, [kind], bits=(8, 16) if seed else (16,))
        check(network.model, network.inputs)


@pytest.mark.parametrize("name", sorted(WIDE_LAYERS.keys() - {"unsigned"}))
def test_hard_layers_of_16_bits(name):
    layer = WIDE_LAYERS[name]()
    check(layer.model, layer.inputs)


@pytest.mark.parametrize("y", [(1e-3, np.int16(-99)), (1e-10, np.int16(0))], ids=["zero", "fine"])
def test_a_16_bit_layer_without_an_operator_is_listed_and_near(y):
    layer = convolution(3, 1, y=y)
    with pytest.warns(RuntimeWarning, match="node 'node'"):
        file = quantir.export_tflite(layer.model)
    assert layer.steps(*run_micro(file, layer.inputs)) <= 2


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_masks_tables_and_odd_shapes(dtype):
    for case in odd_layers(dtype).values():
        check(case.model, case.inputs)


@pytest.mark.parametrize("seed", range(60))
def test_random_qdq_networks(seed):
    network = IntegerNetwork(seed)
    check(network.model, network.inputs)


@pytest.mark.parametrize("seed", range(6))
def test_random_qoperator_networks(seed):
    network = Network("qoperator", seed)
    check(network.model, network.inputs)


@pytest.mark.parametrize("seed", range(20))
def test_uint8_edges_and_onnx_runtimes_operators(seed):
    network = RandomNetwork(Sampler(seed))
    check(network.model(), network.inputs)


@pytest.mark.parametrize("operator", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize("scales", [(0.5, 0.25, 1), (0.013, 0.2, 0.07), (1e-6, 1, 3), (1, 1, 1e-3)])
def test_every_pair_of_codes(operator, scales):
    a, b, y = ((f32(scale), i8(zero)) for scale, zero in zip(scales, (-128, 5, 127), strict=True))
    case = Case(
        f"com.microsoft.{operator}", EVERY_CODE[:, None], *a, EVERY_CODE, *b, *y, fed=(0, 3)
    )
    written = operators(check(case.model, case.inputs))
    # LiteRT's int8 kernels would wrap at the finest scale, so that is computed in int32.
    assert written[-1:] == ["QUANTIZE"] if scales[2] < 0.01 else written == [operator[7:].upper()]


@pytest.mark.parametrize("y_scale", [2.0**-8, 1, 1 + 2.0**-23, 3, 2.0**31, 2.0**33, 1e30])
@pytest.mark.parametrize("filters", [1, 3])
def test_the_corners_of_a_multiplier(y_scale, filters):
    """It is above one, rounds up to a power of two, or vanishes."""
    w = np.array([[1, -127, 64]], i8)[:, :filters]
    operands = f32(1 + 2.0**-23), i8(0), w, f32(1 - 2.0**-23), i8(0), f32(y_scale), i8(1)
    case = Case("QLinearMatMul", EVERY_CODE[:, None], *operands)
    check(case.model, case.inputs)


def test_quantizing_takes_ties_away_from_zero():
    x = np.array([-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 300], f32)
    case = Case("QuantizeLinear", x, f32(1), i8(0))
    (y,) = run_micro(check(case.model, case.inputs), case.inputs)
    assert y.tolist() == [-3, -2, -1, 0, 1, 2, 3, 127]


def test_codes_that_are_read_with_another_scale_than_they_were_made_with():
    network = IntegerNetwork(0, ["conv"])
    again = network.node("DequantizeLinear", "x_q", f32(0.3), network.dtype(7))
    codes = network.node("QuantizeLinear", network.node("Add", again, "x_dq"), f32(0.5), i8(0))
    check(network.so_far([codes, "x_dq", again, "x_q", "x"]), network.inputs)
