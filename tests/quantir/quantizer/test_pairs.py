"""Quotients and comparisons of two activations, in integers."""

import numpy as np
import pytest
from onnx import helper

import quantir
from quantir import UnsupportedError
from tests.support.float_networks import Net, summarized
from tests.support.integer_road import arrives
from tests.support.layers import EVERY_CODE, Layer
from tests.support.models import make_model, relative_error

i16 = np.int16


def unquantized(layer, dtype):
    """The layer's model without its last QuantizeLinear."""
    model = layer.model
    del model.graph.node[-1]
    model.graph.node[-1].output[0] = "y"
    model.graph.output[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
    return model


@pytest.mark.parametrize("scale", [100, 1e-2, 1e-4, 1e-9])
@pytest.mark.parametrize("zero_point", [0, -32768])
def test_a_quotient_of_16_bit_codes_is_within_a_step(scale, zero_point):
    rng = np.random.default_rng(0)
    sides = rng.integers(-32768, 32768, (2, 4000)) >> rng.integers(0, 16, (2, 4000))
    sides[:, :4] = [[32767, -32768] * 2, [-32768, -32768, -32767, 32767]]
    a, b = ((side, 0.01, i16(zero_point)) for side in sides)
    layer = Layer("Div", a, b, y=(scale, i16(0)), fed=(0, 1))
    graph = quantir.lower(layer.model)
    assert not graph.floats
    assert layer.steps(layer.run(graph)) <= 1


@pytest.mark.parametrize("options", [{}, {"activations": "int16"}])
def test_a_masked_mean_holds_for_sequences_shorter_than_those_of_calibration(options):
    net = Net()
    net("Unsqueeze", "kept", net("Cast", "flags", "mask", to=1), [2])
    net("Mul", "terms", net("MatMul", "tokens", "x", net.random(8, 8)), "kept")
    net("ReduceSum", "count", "kept", [1])
    net("Div", "y", net("ReduceSum", "sum", "terms", [1]), net("Clip", "safe", "count", 1e-9))

    def batch(length):
        x = net.random(1, 1, 8) + net.random(1, 200, 8) / 4
        return {"x": np.float32(x), "mask": np.int64([np.arange(200) < length])}

    original = make_model(net.nodes, batch(1), ["y"], net.stored, opset=17)
    batches = [batch(200) for _ in range(32)]
    model, decibels = arrives(original, batches, inputs=batch(1), **options)
    assert decibels > 30
    for each in (model, quantir.lower(model)):
        assert not quantir.load(each).run(batch(0))["y"].any()


def test_a_sigmoid_that_is_spelled_as_a_division_stays_precise():
    net = Net(8)
    net("Exp", "power", net("MatMul", "gate", "x", net.random(8, 8)))
    net("Div", "y", net("MatMul", "a", "x", net.random(8, 8)), net("Add", "more", "power", 1.0))
    assert arrives(net.model(), net.batches())[1] > 30


def peaks():
    net = Net(2, 6, 6)
    net("Sigmoid", "heat", net.conv("a", "x", 2, 2))
    net("MaxPool", "around", "heat", kernel_shape=[3, 3], pads=[1] * 4)
    net("Mul", "y", "heat", net("Cast", "kept", net("Equal", "peak", "around", "heat"), to=1))
    return net


def best_of_a_row():
    net = Net(8)
    net("ReduceMax", "best", net("MatMul", "a", "x", net.random(8, 8)), axes=[1])
    net("Where", "y", net("GreaterOrEqual", "wins", "a", "best"), "a", 0.0)
    return net


@pytest.mark.parametrize("make", [peaks, best_of_a_row])
@pytest.mark.parametrize("options", [{"align": "none"}, {"activations": "int16"}])
def test_two_activations_are_compared(make, options):
    net = make()
    batches = net.batches()
    model, _ = arrives(net.model(), batches, **options)
    ours, exact = (quantir.load(x).run(batches[0])["y"] for x in (model, net.model()))
    assert np.mean((ours != 0) == (exact != 0)) > 0.98  # near ties may round to equal codes


@pytest.mark.parametrize("operator", ["Equal", "Less", "GreaterOrEqual"])
@pytest.mark.parametrize("ratio", [1, 4, 0.5, 1.1])
def test_codes_are_compared_exactly_or_not_at_all(operator, ratio):
    a, b = np.meshgrid(EVERY_CODE, EVERY_CODE)
    layer = Layer(operator, (a, 0.03, 5), (b, 0.03 * ratio, -9), y=(1, 0), fed=(0, 1))
    graph = quantir.lower(model := unquantized(layer, np.dtype(bool)))
    assert ["scales differ" in text for text in graph.floats.values()] == [True] * (ratio == 1.1)
    np.testing.assert_array_equal(layer.run(graph), layer.run(model))


@pytest.mark.parametrize("operator", ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
@pytest.mark.parametrize("zero_point", [5, i16(0)])
def test_codes_are_compared_with_an_array_exactly(operator, zero_point):
    bounds = np.float32([-np.inf, -1e6, -3, 0, 0.1, 0.25, 30.5, np.inf])
    layer = Layer(operator, (EVERY_CODE[:, None], 0.25, zero_point), bounds, y=(1, 0))
    graph = quantir.lower(model := unquantized(layer, np.dtype(bool)))
    assert not graph.floats
    np.testing.assert_array_equal(layer.run(graph), layer.run(model))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.int64])
@pytest.mark.parametrize(("scale", "zero_point"), [(0.49, -128), (0.0019, i16(-32768))])
def test_codes_are_cast_to_integers_exactly(dtype, scale, zero_point):
    every = np.arange(int(zero_point), -int(zero_point))
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    layer = Layer("Cast", (every, scale, zero_point), y=(1, 0), to=to)
    graph = quantir.lower(model := unquantized(layer, np.dtype(dtype)))
    assert not graph.floats
    np.testing.assert_array_equal(layer.run(graph), layer.run(model), strict=True)


@pytest.mark.parametrize("activations", ["uint8", "int16"])
def test_pixels_that_are_rounded_and_cast_have_no_bias(activations):
    net = Net(3, 8, 8)
    net("Round", "whole", net("Add", "grey", net.conv("a", "x", 3, 3, gain=12), 100.0))
    net("Cast", "y", net("Clip", "held", "whole", 0.0, 255.0), to=2)
    batches = net.batches(2, 1)
    model, _ = arrives(net.model(), batches, activations=activations)
    ours, exact = (quantir.load(x).run(batches[0])["y"] for x in (model, net.model()))
    assert abs(np.mean(ours.astype(int) - exact)) < 0.1


def test_a_refusal_is_in_plain_words_and_what_is_excluded_is_listed():
    net = Net(8)
    net("Less", "low", net("MatMul", "a", "x", net.random(8, 8)), np.float32([0, np.nan] * 4))
    net("Where", "y", "low", "a", 0.0)
    with pytest.raises(UnsupportedError, match=r"'low'.*only computed in floats"):
        quantir.quantize(net.model(), net.batches(), integer_only=True)
    model, summary = summarized(net.model(), net.batches(), integer_only=True, exclude="low")
    assert [x.name for x in summary.floats] == [x.name for x in quantir.lower(model).floats]
    assert summary.floats


@pytest.mark.parametrize("filled", [False, True])
def test_a_masked_mean_has_the_range_of_its_terms(filled):
    net = Net()
    net("Cast", "kept", "mask", to=1)
    net("MatMul", "tokens", "x", net.random(8, 8))
    net(
        *(
            ("Where", "terms", "mask", "tokens", 0.0)
            if filled
            else ("Mul", "terms", "tokens", "kept")
        )
    )
    net("Div", "y", net("ReduceSum", "sum", "terms", [1]), net("ReduceSum", "count", "kept", [1]))
    batches = [
        {"x": np.float32(net.random(1, 32, 8)), "mask": (np.arange(32) < length).reshape(1, -1, 1)}
        for length in [1, *[32] * 8]
    ]
    original = make_model(net.nodes, batches[0], ["y"], net.stored, opset=17)
    assert arrives(original, batches[1:], inputs=batches[0])[1] > 30


def divided_sum(net):
    net("Mul", "terms", "tokens", "kept")
    net("Div", "mean", net("ReduceSum", "sum", "terms", [1]), net("ReduceSum", "n", "kept", [1]))


def weighted_sum(net):
    net("Div", "shares", "kept", net("ReduceSum", "n", "kept", [1]))
    net("ReduceSum", "mean", net("Mul", "terms", "tokens", "shares"), [1])


def mean_as_a_product(net):
    net("MatMul", "sum", net("Transpose", "row", "kept", perm=[0, 2, 1]), "tokens")
    net("Div", "mean", "sum", net("ReduceSum", "n", "kept", [1]))


def divided_by_the_length(net):
    net("ReduceSum", "sum", net("Mul", "terms", "tokens", "kept"), [1])
    net("Div", "mean", "sum", net("Cast", "n", "mask", to=1))


PLACES = np.arange(64).reshape(1, -1, 1)
MASKS = {
    "flags": (lambda n: np.int64(n > PLACES), ("Identity", "on", "mask")),
    "flags on the right": (lambda n: np.int64(n > PLACES[:, ::-1]), ("Identity", "on", "mask")),
    "padding": (lambda n: n <= PLACES, ("Not", "on", "mask")),
    "ids": (lambda n: (n > PLACES) * (PLACES + 5), ("Greater", "on", "mask", 0)),
    "length": (lambda n: np.int64([n]), ("Less", "on", PLACES, "mask")),
}


@pytest.mark.parametrize(
    ("pool", "mask"),
    [
        *((divided_sum, mask) for mask in MASKS),
        *((weighted_sum, "flags"), (mean_as_a_product, "flags"), (divided_by_the_length, "length")),
    ],
)
def test_a_head_after_a_masked_mean_holds_for_short_sequences(pool, mask):
    net, (make, node) = Net(), MASKS[mask]
    net("Cast", "kept", net(*node), to=1)
    net("MatMul", "tokens", "x", net.random(8, 8))
    pool(net)
    net("Relu", "hidden", net("MatMul", "sums", "mean", net.random(8, 16)))
    net("MatMul", "y", "hidden", net.random(16, 8))
    lengths = [2] * 16 + [60, 64] * 16
    batches = [{"x": np.float32(net.random(1, 64, 8)), "mask": make(n)} for n in lengths]
    original = make_model(net.nodes, batches[0], ["y"], net.stored, opset=17)
    models = map(quantir.load, (quantir.lower(arrives(original, batches[16:])[0]), original))
    ours, exact = (np.array([model.run(x)["y"] for x in batches[:16]]) for model in models)
    assert relative_error(ours, exact) < 0.05


def test_a_sum_that_the_mask_does_not_act_on_is_not_shortened():
    net = Net()
    net("ReduceSum", "sum", net("MatMul", "tokens", "x", net.random(8, 8)), [1])
    net("Div", "mean", "sum", net("ReduceSum", "n", "kept", [1]))
    net("MatMul", "y", "mean", net.random(8, 8))
    kept = np.float32(PLACES < 60)
    batches = [{"x": np.float32(net.random(1, 64, 8)) * kept, "kept": kept} for _ in range(8)]
    assert arrives(make_model(net.nodes, batches[0], ["y"], net.stored, opset=17), batches)[1] > 28


def test_the_variance_of_one_element_widens_no_range():
    net = Net()
    net("MatMul", "tokens", "x", net.random(8, 8))
    divided_sum(net)
    net("Mul", "inside", net("Sub", "centred", "tokens", "mean"), "kept")
    net("ReduceSum", "squares", net("Mul", "square", "inside", "inside"), [1])
    net("Sqrt", "deviation", net("Add", "safe", net("Div", "variance", "squares", "n"), 1e-6))
    net("Div", "y", "centred", "deviation")
    kept = np.float32(PLACES < 60)
    batches = [{"x": np.float32(net.random(1, 64, 8)), "kept": kept} for _ in range(8)]
    assert arrives(make_model(net.nodes, batches[0], ["y"], net.stored, opset=17), batches)[1] > 25
