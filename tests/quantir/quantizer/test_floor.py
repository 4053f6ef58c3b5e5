"""No ruined model is handed over, and no sound one is taken for ruined."""

import re

import numpy as np
import pytest
from onnx import helper

import quantir
from quantir import InputError
from tests.support.float_networks import PLAIN, Net, decibels, in_onnxruntime, joined, summarized
from tests.support.microcontroller import lite_runner, run_micro
from tests.support.models import make_model, relative_error


def loud_net(weight=0.0):
    """One input feature is so loud that every other gets the code of zero."""
    net = Net(64)
    matrix = net.random(64, 10) / 8
    matrix[0] = weight
    net("MatMul", "a", "x", matrix)
    batches = net.batches(6, 32)
    for batch in batches:
        batch["x"][:, 0] = 1e12  # too much for 16 bits, and for a scale of its own
    return net, batches


def after(op_type, *operands, **attributes):
    return lambda net: [net(op_type, "y", "a", *operands, **attributes)]


def top_k(net):
    net("TopK", "values", "a", [3])
    net.nodes[-1].output.append("y")
    return ["y"]


ENDINGS = {
    "only": lambda net: ["a"],
    "second": lambda net: [net("Neg", "first", "x"), "a"],
    "offset": after("Sub", 100.0),
    "probability": lambda net: [net("Sigmoid", "y", net("Div", "small", "a", 4.0))],
    "label": after("ArgMax", axis=1),
    "mask": after("Greater", 1.5),
    "pixels": lambda net: [net("Cast", "y", net("Abs", "b", net("Mul", "c", "a", 40.0)), to=2)],
    "top": top_k,
    "found": lambda net: [net("NonZero", "y", net("Greater", "mask", "a", 1.0))],
    "masked": after("Min", [-np.inf, *[np.inf] * 9]),
    "sequence": after("SplitToSequence", [5, 5], axis=1),
    "noisy": lambda net: [net("Add", "y", "a", net("RandomNormalLike", "noise", "a"))],
    "drawn": after("Multinomial"),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("scheme", ["static", "dynamic"])
def test_every_kind_of_output_is_judged(ending, scheme):
    net, loud = loud_net()
    model = net.model(*ENDINGS[ending](net))
    with pytest.raises(InputError, match="would be ruined"):
        quantir.quantize(model, loud, scheme=scheme)
    summary = summarized(model, net.batches(6, 32), scheme=scheme)[1]
    assert min(summary.decibels.values()) > 30
    assert len(summary.decibels) >= len(model.graph.output)


@pytest.mark.parametrize("ending", ["label", "top"])
def test_labels_count_even_if_their_scores_look_precise(ending):
    net, batches = loud_net(weight=1)
    for batch in batches:  # all scores of a row move together, and 8 bits hold that well
        batch["x"][:, 0] = net.rng.uniform(0, 5000, 32)
    options = {"scheme": "dynamic", "evaluation": batches}
    assert summarized(net.model(), **options)[1].decibels["a"] > 30
    with pytest.raises(InputError, match="would be ruined"):
        quantir.quantize(net.model(*ENDINGS[ending](net)), **options)


@pytest.mark.parametrize(("count", "size"), [(1, 32), (8, 1)])
def test_one_loud_sample_does_not_hide_the_others(count, size):
    net = Net(64)
    net("MatMul", "y", "x", net.random(64, 10))
    batches = net.batches(count, size)
    batches[0]["x"][0] *= 2000
    with pytest.raises(InputError, match="would be ruined"):
        quantir.quantize(net.model(), batches)


@pytest.mark.parametrize(
    ("offsets", "count", "size"), [([300, 20], 4, 16), ([100], 12, 1), (range(0, 4000, 100), 12, 1)]
)
def test_offsets_do_not_hide_that_an_output_is_constant(offsets, count, size):
    net = Net(8)
    first = net.random(8, 16)
    first[0] = 0
    net("Relu", "hidden", net("MatMul", "bad", "x", first))
    net("Gemm", "y", "hidden", net.random(16, len(offsets)) / 2, np.array(offsets, float))
    batches = net.batches(count, size)
    for batch in batches:
        batch["x"][:, 0] = 3000
    model, inputs = quantir.quantize(net.model(), batches), joined(batches)
    ours, exact = (quantir.load(each).run(inputs)["y"] for each in (model, net.model()))
    assert np.all((ours - exact).std(0) < 0.1 * exact.std(0))


def detector(kind):
    """Four channels of boxes in pixels, and then scores."""
    net = Net(8, 8, 8)
    net("Relu", "features", net.conv("stem", "x", 8, 8))
    if kind == "one layer":
        net.conv("joined", "features", 8, 6, gain=[300] * 4 + [0.3] * 2)
    elif kind == "added":
        net.conv("raw", "features", 8, 6)
        net("Mul", "joined", "raw", np.reshape([300] * 4 + [0.3] * 2, (6, 1, 1)))
        net("Add", "sum", "joined", "joined")
    else:
        net.conv("boxes", "features", 8, 4, gain=300)
        net.conv("scores", "features", 8, 2, gain=0.3)
        scores = net("Sigmoid", "shares", "scores") if kind == "probabilities" else "scores"
        net("Concat", "joined", "boxes", scores, axis=1)
    net("Reshape", "flat", net.nodes[-1].output[0], [-1, 6, 64])
    net("Transpose", "y", "flat", perm=[0, 2, 1])
    return net


@pytest.mark.parametrize("integer_only", [False, True])
@pytest.mark.parametrize("kind", ["one layer", "logits", "probabilities"])
def test_scores_beside_boxes_keep_their_own_scale(kind, integer_only):
    net = detector(kind)
    batches = net.batches()
    model, summary = summarized(net.model(), batches, integer_only=integer_only)
    assert not any("floor" in node.reason for node in summary.floats)
    inputs = joined(batches)
    exact = quantir.load(net.model()).run(inputs)["y"]
    for ours in (quantir.load(quantir.lower(model)).run(inputs), in_onnxruntime(model, inputs)):
        for part in (slice(4), slice(4, 6)):  # a few roundings of 1% to 2% each
            assert relative_error(ours["y"][..., part], exact[..., part]) < 0.05


@pytest.mark.parametrize("options", [{}, {"sixteen_bit": "Conv"}])
@pytest.mark.parametrize("kind", ["one layer", "probabilities"])
@pytest.mark.parametrize("output", ["joined", "y"])
def test_the_codes_of_boxes_and_scores_leave_together(kind, output, options):
    net = detector(kind)
    net.nodes = net.nodes if output == "y" else net.nodes[:-2]
    (inputs,) = net.batches(1, 2)
    options = {**PLAIN, **options, "integer_only": True}
    model = quantir.quantize(net.model(output), [inputs], **options)
    settings = {"io": "int8", "shapes": {"batch": 2}}
    graph = quantir.lower(model, layout="nhwc", **settings)
    entry, edge, chip = graph.edges["x"], graph.edges[output], quantir.load(graph)
    codes = np.rint(np.moveaxis(inputs["x"], 1, -1) / entry.scale) + entry.zero_point
    fed = {"x": codes.astype(chip.inputs[0].dtype)}
    real = (chip.run(fed)[output] - edge.zero_point) * edge.scale
    whole = quantir.load(quantir.lower(model)).run(inputs)[output]
    np.testing.assert_allclose(
        np.moveaxis(real, -1, 1) if edge.channels_last else real, whole, 1e-6
    )
    file = quantir.export_tflite(model, **settings)
    np.testing.assert_array_equal(run_micro(file, fed)[0], chip.run(fed)[output])
    stated = lite_runner(file).get_output_details()[output]["quantization_parameters"]
    assert stated["quantized_dimension"] == real.ndim - 1
    assert stated["scales"].tolist() == edge.scale.ravel().tolist()
    assert stated["zero_points"].tolist() == edge.zero_point.ravel().tolist()


MOVES = {
    "gather": lambda net: net("Gather", "end", "joined", [5, 0, 4, 1], axis=1),
    "slice": lambda net: net("Slice", "end", "joined", [5], [0], [1], [-2]),
    "pad": lambda net: net("Pad", "end", "joined", [0, 0, 1, 1] * 2),
    "spread": lambda net: net("Reshape", "end", "joined", [0, 2, 3, 64]),
}


@pytest.mark.parametrize("move", MOVES)
def test_the_edge_states_the_scales_of_parts_that_were_moved(move):
    net = detector("probabilities")
    net.nodes = net.nodes[:-2]
    MOVES[move](net)
    (inputs,) = net.batches(1, 2)
    model = quantir.quantize(net.model("end"), [inputs], integer_only=True, **PLAIN)
    graph = quantir.lower(model, io="int8", shapes={"batch": 2})
    entry, edge, chip = graph.edges["x"], graph.edges["end"], quantir.load(graph)
    codes = np.int8(np.rint(inputs["x"] / entry.scale) + entry.zero_point)
    real = (chip.run({"x": codes})["end"] - edge.zero_point) * edge.scale
    np.testing.assert_allclose(real, quantir.load(quantir.lower(model)).run(inputs)["end"], 1e-6)
    assert edge.scale.max() > 16 * edge.scale.min()
    if move in ("pad", "spread"):
        with pytest.raises(quantir.UnsupportedError, match="along several axes"):
            quantir.export_tflite(model, io="int8", shapes={"batch": 2})
        assert quantir.export_tflite(model, shapes={"batch": 2})


@pytest.mark.parametrize("sparse", [False, True])
def test_the_figure_is_that_of_a_quiet_part(sparse):
    net = Net(4, 8, 8)
    net("Sigmoid", "heat", net.conv("a", "x", 4, 3))
    net("MaxPool", "around", "heat", kernel_shape=[3, 3], pads=[1] * 4)
    net("Mul", "peaks", "heat", net("Cast", "kept", net("Equal", "peak", "around", "heat"), to=1))
    net("Add", "boxes", net.conv("b", "x", 4, 2, gain=20), 300.0)
    net("Concat", "y", "peaks" if sparse else "heat", "boxes", axis=1)
    data = net.batches(1)
    options = {"integer_only": True, "target_db": 0, "evaluation": data}
    model, summary = summarized(net.model(), net.batches(), **options)
    ours, exact = (
        quantir.load(x).run(data[0])["y"][:, :3] for x in (quantir.lower(model), net.model())
    )
    assert summary.decibels["y"] == pytest.approx(-20 * np.log10(relative_error(ours, exact)))


def test_quiet_channels_that_share_a_scale_get_16_bits():
    net = detector("added")
    assert summarized(net.model(), net.batches(), integer_only=True)[1].widened


@pytest.mark.parametrize("ending", ["Relu", "HardSwish", "Softmax"])
def test_channels_may_rightly_carry_little(ending):
    net = Net(8, 4, 4)
    bias = np.where(np.arange(32) < 6, -4.5, 0)
    net("Conv", "a", "x", net.random(32, 8, 1, 1) / 2, bias)
    net(ending, "y", "a", **{"axis": 1} if ending == "Softmax" else {})
    assert summarized(net.model(), net.batches(), integer_only=True)[1].decibels["y"] > 25


def test_only_a_model_that_reads_tokens_has_the_low_floor():
    net, gain = Net(64), np.where(np.arange(64) % 32, 1, 0.01)
    weight = net.random(64, 64) * np.where(gain < 1, 25, 1)[:, None]  # one large row in each block
    net("MatMul", "y", net("MatMul", "bad", net("Mul", "a", "x", gain), weight), net.random(64, 64))
    options = {"scheme": "weights", "weight_bits": 4}
    assert summarized(net.model(), **options)[1].widened == ["bad"]
    net.nodes.insert(0, helper.make_node("Gather", [net.store(net.random(50, 64)), "ids"], ["x"]))
    reader = make_model(net.nodes, {"ids": np.zeros(16, np.int64)}, ["y"], net.stored)
    assert not summarized(reader, **options)[1].widened


def test_ranges_serve_a_model_with_a_scalar_input():
    net = Net()
    net("MatMul", "y", net("Mul", "a", "x", "gain"), net.random(16, 16))
    batches = [{"x": np.float32(net.random(4, 16)), "gain": np.array(g, "f")} for g in (1, 2)]
    original = make_model(net.nodes, batches[0], ["y"], net.stored)
    model = quantir.quantize(original, ranges=quantir.calibrate(original, batches))
    assert decibels(model, original, batches[0]) > 30


def test_a_range_of_sizes_does_not_loosen_the_comparison():
    net = Net(16)
    count = net("Gather", "rows", net("Shape", "shape", net("MatMul", "a", "x", np.eye(16))), 0)
    net("MatMul", "y", net("Gather", "b", "a", net("Range", "all", 0, count, 1)), net.random(16, 8))
    batches = net.batches(1)
    model, summary = summarized(net.model(), batches)
    assert summary.decibels["y"] == pytest.approx(decibels(model, net.model(), batches[0]), 1e-4)


def test_rare_events_may_round_to_zero():
    net = Net(16)
    net("Sigmoid", "y", net("Gemm", "a", "x", net.random(16, 1), [-9.0]))
    assert summarized(net.model(), net.batches(1, 512), integer_only=True)[1].decibels["y"] > 20


def deep_net(loudness=5000):
    """The second of three layers gets a loud feature, whatever the input is."""
    net, shift, weight = Net(32), np.zeros(32), np.eye(32)
    shift[0], weight[0] = loudness, 0
    net("Add", "loud", net("Sin", "b", net("MatMul", "first", "x", net.random(32, 32) / 6)), shift)
    net("MatMul", "y", net("MatMul", "bad", "loud", weight), net.random(32, 8))
    return net


@pytest.mark.parametrize(
    ("given", "loudness"),
    [("batches", 500), ("ranges", 500), ("batches", 1e8), ("ranges", 1e8), ("nothing", 500)],
)
def test_the_worst_layer_gets_16_bits_or_else_floats(given, loudness):
    net = deep_net(loudness)
    original, batches = net.model(), net.batches()
    options = {
        "batches": {"batches": batches, **PLAIN},
        "ranges": {"ranges": quantir.calibrate(original, batches)},
        "nothing": {"scheme": "dynamic"},
    }[given]
    model, summary = summarized(original, **options)
    assert model == quantir.quantize(original, **options)
    floats = [node.name for node in summary.floats if "floor" in node.reason]
    enough = loudness == 500 and given != "nothing"
    assert (summary.widened, floats) == ((["bad"], []) if enough else ([], ["bad"]))
    assert model.opset_import[0].version == (21 if enough else 17)
    assert (summary.scored_on == "made up") == (given != "batches")
    inputs = joined(batches)
    assert decibels(model, original, inputs) > 25
    exact = quantir.load(original).run(inputs)["y"]
    assert relative_error(in_onnxruntime(model, inputs)["y"], exact) < 0.056  # 25 dB
    assert summarized(original, target_db=-10, **options)[1].quantized["MatMul"] == 3


@pytest.mark.parametrize("data", [False, True])
def test_4_bits_become_8_where_they_ruin_the_model(data):
    net, shift = Net(32), np.zeros(32)
    weight = net.random(32, 32)
    shift[:2], weight[1] = (15, 150), -weight[0] / 10  # two large terms that cancel
    net(
        "MatMul",
        "y",
        net("MatMul", "bad", net("Add", "loud", "x", shift), weight),
        net.random(32, 8),
    )
    options = {"scheme": "weights", "weight_bits": 4, "evaluation": net.batches() if data else None}
    model, summary = summarized(net.model(), **options)
    assert summary.widened == ["bad"]
    assert decibels(model, net.model(), net.batches()[0]) > 10


def test_integer_only_is_not_left_poor_unless_a_target_accepts_that():
    net = deep_net(160)
    batches = net.batches(8)
    assert summarized(net.model(), batches, integer_only=True)[1].decibels["y"] >= 17
    assert not summarized(net.model(), batches, integer_only=True, target_db=10)[1].widened


def test_integer_only_widens_to_16_bits_and_never_to_floats():
    net = deep_net(500)
    model, summary = summarized(net.model(), net.batches(), integer_only=True)
    assert "bad" in summary.widened
    assert not quantir.lower(model).floats
    net = deep_net(1e8)
    batches = net.batches()
    with pytest.raises(InputError, match="out of reach even with 16 bits") as refusal:
        quantir.quantize(net.model(), batches, integer_only=True)
    advised = int(re.search(r"target_db of (\S+) accepts", str(refusal.value))[1])
    summary = summarized(net.model(), batches, integer_only=True, target_db=advised)[1]
    assert summary.warnings[-1] == "the error is large"  # and nothing would help


@pytest.mark.parametrize("options", [PLAIN, {"scheme": "dynamic"}, {"integer_only": True}])
def test_the_target_that_a_warning_names_is_met(options):
    net = deep_net(160)
    batches = net.batches(8)
    first = summarized(net.model(), batches, target_db=10, **options)[1]
    advised = int(re.search(r"--target-db (\d+)", str(first))[1])
    second = summarized(net.model(), batches, target_db=advised, **options)[1]
    assert second.decibels["y"] >= advised > first.decibels["y"] + 2


def test_made_up_inputs_that_leave_the_ranges_are_no_reason_to_widen():
    net = Net(16)  # the data's features cancel, and those of made-up inputs do not
    net("MatMul", "y", net("MatMul", "a", "x", np.eye(16) - 1 / 16), net.random(16, 8))
    batches = [{"x": np.float32(net.random(64, 1) + net.random(64, 16) / 3)}]
    model = quantir.quantize(net.model(), ranges=quantir.calibrate(net.model(), batches))
    assert model == quantir.quantize(net.model(), batches, **PLAIN)


def test_a_model_that_takes_no_made_up_inputs_needs_data_or_no_floor():
    net = Net(16)
    net("MatMul", "y", net("Log", "a", "x"), net.random(16, 8))
    with pytest.raises(quantir.InputError, match=r"cannot be scored.*--target-db 0.*NaN"):
        quantir.quantize(net.model(), scheme="weights")
    assert not summarized(net.model(), scheme="weights", target_db=0)[1].decibels


def test_a_name_cannot_start_a_line_of_the_summary():
    net = Net(4)
    net("MatMul", "y\nWarning: forged", "x", net.random(4, 4))
    assert "\nWarning: forged" not in str(summarized(net.model(), net.batches())[1])


@pytest.mark.parametrize("lowest", [0, -1e4])
def test_labels_in_integers_are_judged_by_their_scores(lowest):
    net = Net(8)
    bias = net.random(16) + lowest * (np.arange(16) < 2)
    net("ArgMax", "y", net("Add", "b", net("MatMul", "a", "x", net.random(8, 16)), bias), axis=1)
    summary = summarized(net.model(), net.batches(4, 2), integer_only=True)[1]
    assert 20 < summary.decibels["y"] < 50
