"""Recurrent layers in integers, and states that are fed back."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import quantir
from quantir import InputError, UnsupportedError
from tests.support.float_networks import PLAIN, Net, scale_of, summarized
from tests.support.integer_road import arrives
from tests.support.models import make_model, relative_error

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(kind, steps=3, lengths=(), **attributes):
    net, ways = Net(), 1 + (attributes.get("direction") == "bidirectional")
    rows = 8 * GATES[kind]
    weights = (
        net.random(ways, rows, 6) / 3,
        net.random(ways, rows, 8) / 3,
        net.random(ways, 2 * rows) / 4,
    )
    net(kind, "all", "x", *weights, *lengths, hidden_size=8, **attributes)
    net.nodes[-1].output.append("last")
    batches = [
        {"x": np.float32(net.random(steps, 4, 6)), **dict.fromkeys(lengths, np.int32([steps] * 4))}
        for _ in range(4)
    ]
    shapes = {"x": ["time", "batch", 6]}
    return make_model(
        net.nodes, batches[0], ["all", "last"], net.stored, opset=17, shapes=shapes
    ), batches


@pytest.mark.parametrize(
    ("kind", "attributes", "options"),
    [
        ("RNN", {"activations": ["Relu"]}, {}),
        ("GRU", {"direction": "reverse"}, {}),
        ("GRU", {"linear_before_reset": 1, "steps": 1}, {"activations": "int16"}),
        ("LSTM", {"direction": "bidirectional", "clip": 3.0, "steps": 2}, {}),
        ("LSTM", {"steps": 2}, {"activations": "int16"}),
    ],
)
def test_a_recurrent_layer_is_unrolled(kind, attributes, options):
    original, batches = recurrent(kind, **attributes)
    model, decibels = arrives(original, batches, **PLAIN, **options)
    assert decibels > (40 if options else 28)
    time, batch, _ = quantir.load(model).inputs[0].shape
    assert (time, str(batch)) == (len(batches[0]["x"]), "batch")


@pytest.mark.parametrize("gain", [0.1, 1e-3])
def test_a_quiet_lstm_starts_from_zeros_in_16_bits(gain):
    net = Net()
    net("LSTM", "y", "x", net.random(1, 32, 6) / 4, net.random(1, 32, 8) / 4, hidden_size=8)
    batches = [{"x": np.float32(net.random(2, 4, 6) * gain)} for _ in range(4)]
    original = make_model(net.nodes, batches[0], ["y"], net.stored, opset=17)
    assert arrives(original, batches, activations="int16")[1] > 40


def test_its_parts_are_ranked_and_saved_under_its_name():
    original, batches = recurrent("GRU", 2)
    model, summary = summarized(original, iter(batches), integer_only=True)
    assert [(layer.name, layer.operator) for layer in summary.layers] == [("all", "GRU")]
    assert summarized(original, batches, integer_only=True, target_db=42)[1].widened == ["all"]
    assert quantir.quantize(original, batches, ranges=summary.ranges, integer_only=True) == model
    with pytest.raises(
        InputError, match=r"inside node 'all' \(GRU-14\), so use ranges that quantize"
    ):
        quantir.quantize(
            original, batches, ranges=quantir.calibrate(original, batches), integer_only=True
        )


@pytest.mark.parametrize(("kind", "direction"), [("LSTM", "forward"), ("GRU", "bidirectional")])
def test_lengths_may_be_fed(kind, direction):
    original, batches = recurrent(kind, lengths=["lengths"], direction=direction)
    short = batches[0] | {"lengths": np.int32([1, 0, 3, 2])}
    assert arrives(original, batches, inputs=short, **PLAIN)[1] > 28


def test_a_loop_that_the_data_end_is_refused():
    net = Net(4)
    types = {"go": TensorProto.BOOL, "v": TensorProto.FLOAT, "i": TensorProto.INT64}
    body = helper.make_graph(
        [helper.make_node("Tanh", ["v"], ["w"])], "body",
        [helper.make_tensor_value_info(name, types[name], None) for name in ("i", "go", "v")],
        [helper.make_tensor_value_info(name, types.get(name, 1), None) for name in ("go", "w")],
    )  # fmt: skip
    net("Loop", "y", "trips", "", net("MatMul", "a", "x", net.random(4, 4)), body=body)
    batch = net.batches(1)[0] | {"trips": np.array(2)}
    with pytest.raises(UnsupportedError, match=r"'y' \(Loop\).*depends on"):
        quantir.quantize(
            make_model(net.nodes, batch, ["y"], net.stored), [batch], integer_only=True
        )


def leaky_sum():
    """Its state grows to ten times what one step adds."""
    net, x = Net(), np.zeros((1, 4), np.float32)
    net("Add", "next", net("Mul", "kept", "state", 0.9), net("MatMul", "a", "x", np.eye(4)))
    net("MatMul", "y", "next", net.random(4, 4))
    model = make_model(net.nodes, {"x": x, "state": x}, ["y", "next"], net.stored)
    return model, [{"x": np.float32(net.rng.uniform(0.5, 1.5, x.shape))} for _ in range(30)]


@pytest.mark.parametrize("given", [{}, {"state": np.zeros((1, 4), np.float32)}])
@pytest.mark.parametrize("options", [{}, {"sixteen_bit": "y"}])
def test_a_state_is_fed_back_as_codes(given, options):
    original, steps = leaky_sum()
    batches = (step | given for step in steps)
    model = quantir.quantize(
        original, batches, integer_only=True, states={"next": "state"}, **options
    )
    graph = quantir.lower(model, io="int8")
    edges, chip, exact = graph.edges, quantir.load(graph), quantir.load(original)
    assert edges["next"] == edges["state"]
    state = np.zeros((1, 4), np.float32)
    codes = np.full(state.shape, edges["state"].zero_point, chip.inputs[1].dtype)
    for step in steps:
        x = np.rint(step["x"] / edges["x"].scale + edges["x"].zero_point).clip(-128, 127)
        codes = chip.run({"x": x.astype(np.int8), "state": codes})["next"]
        state = exact.run(step | {"state": state})["next"]
    assert state.min() > 8
    real = (codes.astype(int) - edges["next"].zero_point) * edges["next"].scale
    assert relative_error(real, state) < 0.03  # a step of 0.4%, which lasts ten steps


def test_a_stream_is_scored_as_the_chip_runs_it():
    original, steps = leaky_sum()
    model, summary = summarized(original, steps, integer_only=True, states={"next": "state"})
    streams = []
    for each in map(quantir.load, (quantir.lower(model), original)):
        streams.append([np.zeros((1, 4), np.float32)])
        for step in steps:
            streams[-1].append(each.run(step | {"state": streams[-1][-1]})["next"])
    error = relative_error(*map(np.array, streams))
    assert summary.decibels["next"] == pytest.approx(-20 * np.log10(error))


@pytest.mark.parametrize("level", [0, -4])
def test_silence_at_the_start_of_a_stream_is_not_what_is_scored(level):
    original, steps = leaky_sum()
    steps = [{"x": steps[0]["x"] * 0 + level}] * 150 + steps
    summary = summarized(original, steps, states={"next": "state"})[1]
    assert 25 < summary.decibels["y"] < 60


def test_a_state_that_is_given_anew_starts_a_stream():
    original, steps = leaky_sum()
    for step in steps[::2]:
        step["state"] = np.zeros((1, 4), np.float32)
    ranges = summarized(original, steps, states={"next": "state"}, method="minmax")[1].ranges
    assert 2 < ranges["next"].high.max() < 3


@pytest.mark.parametrize("states", [{"state": "next"}, {"y": "state", "next": "state"}, ["next"]])
def test_states_must_map_outputs_to_inputs(states):
    with pytest.raises(InputError, match="states"):
        quantir.quantize(*leaky_sum(), states=states)


def test_a_state_takes_its_open_sizes_from_the_other_inputs():
    original, steps = leaky_sum()
    options = {"integer_only": True, "states": {"next": "state"}}
    fixed = quantir.quantize(original, steps[:4], **options)
    x, state = (each.type.tensor_type.shape.dim[0] for each in original.graph.input)
    x.dim_param = state.dim_param = "batch"
    assert scale_of(quantir.quantize(original, steps[:4], **options), "y") == scale_of(fixed, "y")
    state.dim_param = "other"
    with pytest.raises(quantir.InputError, match="batch 0 must give the state 'state'"):
        quantir.quantize(original, steps, **options)
    with pytest.raises(quantir.InputError, match="batch 0: input 'state' is no array"):
        quantir.quantize(original, [steps[0] | {"state": [[1], [1, 2]]}], **options)
