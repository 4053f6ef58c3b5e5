"""With `integer_only`: masks, normalizations, embeddings and softmaxes."""

import re
from dataclasses import replace

import numpy as np
import pytest

import quantir
from tests.support.float_networks import Net, in_onnxruntime, scale_of, summarized
from tests.support.integer_road import arrives
from tests.support.models import make_model, relative_error

LOWEST, LENGTH = float(np.finfo(np.float32).min), 8
FUTURE = np.triu(np.ones((LENGTH, LENGTH), bool), 1)
WIDTHS = pytest.mark.parametrize(("activations", "least"), [("uint8", 26), ("int16", 36)])


def stored(value):
    return lambda net: net("Add", "masked", "scores", np.where(FUTURE, value, 0.0))


def as_in_bert(net):
    net("Mul", "mask", net("Sub", "inverted", 1.0, net("Cast", "real", "kept", to=1)), LOWEST)
    return net("Add", "masked", "scores", "mask")


def filled_from_floats(net):
    net("Sub", "inverted", 1.0, net("Expand", "wide", "kept", [1, LENGTH, LENGTH]))
    net("Where", "mask", net("Cast", "hidden", "inverted", to=9), LOWEST, "inverted")
    return net("Max", "masked", net("Add", "sum", "scores", "mask"), LOWEST)


def filled_and_scaled(net):
    net("Where", "filled", net("Equal", "hidden", "kept", 0.0), -1e20, "scores")
    return net("Div", "masked", "filled", 2.0)


def chosen(net):
    return net("Add", "masked", net("Where", "mask", "kept", 0.0, -np.inf), "scores")


def with_a_bias(net):
    net("Add", "both", net("Where", "mask", "kept", 0.0, LOWEST), net.random(LENGTH, LENGTH))
    return net("Add", "masked", "scores", "both")


def twice(net):
    net("Where", "causal", FUTURE, LOWEST, "scores")
    net("Add", "sum", net("Reshape", "heads", "causal", [1, 1, LENGTH, LENGTH]), "kept")
    return net("Reshape", "masked", "sum", [1, LENGTH, LENGTH])


def subtracted(net):
    return net("Sub", "masked", "scores", net("Mul", "mask", net("Sub", "not", 1.0, "kept"), 1e9))


def less_the_greatest(net):
    net("ReduceMax", "greatest", net("Add", "sum", "scores", "kept"), axes=[-1])
    return net("Sub", "masked", "sum", "greatest")


def with_temperatures(net):
    temperatures = np.linspace(0.7, 1.4, LENGTH)[:, None]
    return net("Div", "masked", net("Add", "sum", "scores", "kept"), temperatures)


def from_a_product(net):
    net("MatMul", "pairs", net("Slice", "first", "kept", [0], [1], [2]), "kept")
    net("Mul", "mask", net("Sub", "inverted", 1.0, "pairs"), -1e4)
    return net("Add", "masked", "scores", "mask")


def additive(kept):
    return np.float32(np.where(kept, 0, -1e4))


MASKS = {
    "fed, and subtracted": (subtracted, np.float32),
    "less the greatest": (less_the_greatest, additive),
    "with temperatures": (with_temperatures, additive),
    "from a product": (from_a_product, np.float32),
    "stored -100": (stored(-100), None),
    "stored infinity": (stored(-np.inf), None),
    "subtracted": (lambda net: net("Sub", "masked", "scores", FUTURE * 1e4), None),
    "from integers": (as_in_bert, np.int64),
    "from floats": (as_in_bert, np.float32),
    "filled from floats": (filled_from_floats, np.float32),
    "filled and scaled": (filled_and_scaled, np.float32),
    "chosen": (chosen, np.asarray),
    "with a bias": (with_a_bias, np.asarray),
    "fed, and causal": (twice, lambda kept: np.float32(np.where(kept, 0, -np.inf))),
}


def attention(kind, count=4):
    """The model, batches without any padding, and then one with some."""
    net, (mask, feed) = Net(), MASKS[kind]
    q, k = (net("MatMul", name, "x", net.random(16, 16) / 4) for name in "qk")
    net("Transpose", "keys", k, perm=[0, 2, 1])
    net("MatMul", "scores", net("Mul", "a", q, 0.5), net("Mul", "b", "keys", 0.5))
    net("Softmax", "shares", mask(net))
    net("Where", "y", net("IsNaN", "nan", "shares"), 0.0, "shares")
    batches = [{"x": np.float32(net.random(1, LENGTH, 16))} for _ in range(count)]
    padded = dict(batches[0])
    for batch, length in (
        [*zip(batches, [LENGTH] * count, strict=True), (padded, 3)] if feed else ()
    ):
        batch["kept"] = feed(np.arange(LENGTH).reshape(1, 1, -1) < length)
    return make_model(net.nodes, padded, ["y"], net.stored, opset=17), batches, padded


@WIDTHS
@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_stays_out_of_the_range_of_the_scores(kind, activations, least):
    original, batches, padded = attention(kind)
    model, decibels = arrives(original, batches, inputs=padded, activations=activations)
    assert decibels > least
    exact = quantir.load(original).run(padded)["y"]
    assert relative_error(in_onnxruntime(model, padded)["y"], exact) < 10 ** (-least / 20)


@pytest.mark.parametrize(
    "options",
    [
        {"symmetric": True, "activations": "int8"},
        {"format": "qoperator", "method": "percentile"},
        {"align": "largest_input", "error_compensation": True},
        {"sixteen_bit": "masked", "per_channel_activations": True},
        {"target_db": 36},
    ],
)
def test_masks_go_with_other_options(options):
    original, batches, padded = attention("from integers")
    assert arrives(original, [padded, *batches], in_micro=False, **options)[1] > 22


def test_saved_ranges_give_the_same_model():
    original, batches, padded = attention("from integers")
    model, summary = summarized(original, [padded, *batches], integer_only=True)
    again = quantir.quantize(original, ranges=summary.ranges, integer_only=True)
    assert again.graph == model.graph
    ranges = quantir.calibrate(original, [padded, *batches])  # which have the mask in them
    assert arrives(original, [padded], ranges=ranges)[1] > 26


def error_of(model, original, inputs):
    ours, exact = (quantir.load(x).run(inputs)["y"] for x in (quantir.lower(model), original))
    return relative_error(ours, exact)


@pytest.mark.parametrize("exclude", ["shares", "masked", ["masked", "shares"], "mask"])
@pytest.mark.parametrize("seen", [False, True])
def test_a_mask_holds_beside_nodes_in_floats(exclude, seen):
    original, batches, padded = attention("from floats")
    batches += [padded] * seen
    model = quantir.quantize(original, batches, integer_only=True, exclude=exclude)
    assert error_of(model, original, padded) < 0.05


def with_an_addend(addend, factor=1.0):
    net = Net()
    net("Add", "sum", net("MatMul", "scores", "x", net.random(8, 8) / 3 / factor), "addend")
    net("Softmax", "y", net("Mul", "scaled", "sum", factor))
    draws = np.float32(net.random(4, 2, LENGTH, 8))
    batches = [{"x": x, "addend": np.float32((noise + addend) / factor)} for x, noise in draws]
    return make_model(net.nodes, batches[0], ["y"], net.stored, opset=17), batches


@pytest.mark.parametrize("factor", [1.0, 20.0])
@pytest.mark.parametrize("addend", [-60, np.where(np.arange(LENGTH)[:, None] == 3, -80, 0)])
def test_low_scores_are_not_taken_for_masked(addend, factor):
    assert arrives(*with_an_addend(addend, factor), activations="int16")[1] > 36


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_ranges_of_calibrate_keep_the_bias_of_a_mask(symmetric, tmp_path):
    original, batches = with_an_addend(np.where(FUTURE, -1e4, -20))
    ranges = quantir.calibrate(original, batches, symmetric=symmetric)
    ranges.save(tmp_path / "ranges.json")
    options = {"integer_only": True, "activations": "int16"}
    model = quantir.quantize(original, ranges=tmp_path / "ranges.json", **options)
    assert error_of(model, original, batches[0]) < 0.02
    bare = {name: replace(entry, unmasked=None) for name, entry in ranges.items()}
    with pytest.raises(quantir.InputError, match="has a mask in it: give batches"):
        quantir.quantize(original, ranges=bare, **options)


@pytest.mark.parametrize("reader", ["LogSoftmax", "ArgMin", "Identity"])
@pytest.mark.parametrize("filled", [False, True])
def test_an_unseen_mask_that_more_than_a_softmax_reads_is_refused(reader, filled):
    net = Net()
    net("MatMul", "scores", "x", net.random(8, 8) / 3)
    if filled:
        net("Where", "masked", net("Equal", "hidden", "kept", 0.0), -1e4, "scores")
    else:
        as_in_bert(net)
    net("Softmax", "y", "masked")
    net(reader, "other", "masked")
    batch = {"x": np.float32(net.random(8, 8)), "kept": np.ones(8, np.float32)}
    original = make_model(net.nodes, batch, ["y", "other"], net.stored, opset=17)
    with pytest.raises(quantir.UnsupportedError, match="makes a mask") as refusal:
        quantir.quantize(original, [batch], integer_only=True)
    names = re.findall("'(.+?)'", str(refusal.value))
    model = quantir.quantize(original, [batch], integer_only=True, exclude=names)
    assert error_of(model, original, batch | {"kept": np.float32(np.arange(8) < 3)}) < 0.05


TOPS = {
    "ReduceMax": {"axes": [2]},
    "GlobalMaxPool": {},
    "MaxPool": {"kernel_shape": [8]},
    "ArgMax": {"axis": -1},
}


@pytest.mark.parametrize("top", TOPS)
@pytest.mark.parametrize("mask", [as_in_bert, filled_and_scaled, chosen])
@pytest.mark.parametrize("seen", [False, True])
def test_a_mask_before_a_maximum_stays_out_of_the_range(top, mask, seen):
    net = Net()
    net("MatMul", "scores", "x", net.random(8, 8) / 100)
    net(top, "y", mask(net), **TOPS[top])
    x, dtype = np.float32(net.random(1, 64, 8)), bool if mask is chosen else np.float32
    whole, short = ({"x": x, "kept": (np.arange(8) < n).astype(dtype)} for n in (8, 3))
    original = make_model(net.nodes, whole, ["y"], net.stored, opset=17)
    model, summary = summarized(original, [short if seen else whole], integer_only=True)
    assert not summary.widened
    ours, exact = (quantir.load(x).run(short)["y"] for x in (quantir.lower(model), original))
    assert np.mean(ours != exact) < 0.04 if top == "ArgMax" else relative_error(ours, exact) < 0.03


@pytest.mark.parametrize("activations", ["uint8", "int16"])
def test_a_mask_in_an_output_does_not_hide_the_ruin_of_the_rest(activations):
    net = Net()
    net("MatMul", "scores", "x", net.random(8, 8) / 30)
    net("Where", "y", "kept", "scores", -1e4)
    batch = {"x": np.float32(net.random(2, 8)), "kept": np.arange(8) < 6}
    original = make_model(net.nodes, batch, ["y"], net.stored, opset=17)
    with pytest.raises(quantir.InputError, match=r"ruined.*makes a mask, exclude 'y'"):
        quantir.quantize(original, [batch], integer_only=True, activations=activations)


@pytest.mark.parametrize("stored_first", [False, True])
def test_weights_have_no_zero_point_beside_an_infinite_bias_or_on_the_left(stored_first):
    net = Net(8, 8)
    net("MatMul", "a", "x", net.random(8, 8) / 3)
    net("MatMul", "b", *("a", net.random(8, 8) / 3 + 0.2)[:: -1 if stored_first else 1])
    net("Softmax", "y", net("Add", "masked", "b", np.where(np.arange(8) < 2, -np.inf, 0)))
    assert arrives(net.model(), net.batches())[1] > 20  # which fails on a warning about floats


MILD_MASKS = {
    "fed": lambda net: net("Add", "masked", "scores", "off"),
    "scaled": lambda net: net("Add", "masked", "scores", net("Mul", "mask", "off", -30.0)),
    "filled": lambda net: net("Where", "masked", net("Equal", "on", "off", 0.0), "scores", -30.0),
    "a gate": lambda net: net("Add", "masked", net("Mul", "more", "scores", "off"), "scores"),
    "a state": lambda net: net("Add", "masked", net("MatMul", "b", "off", np.eye(8)), "scores"),
}


@pytest.mark.parametrize("name", MILD_MASKS)
def test_what_calibration_never_saw_at_work_is_refused(name):
    net = Net()
    net("MatMul", "scores", "x", net.random(8, 8) / 3)
    net("Softmax", "y", MILD_MASKS[name](net))
    idle = {"x": np.float32(net.random(8, 8)), "off": np.zeros(8, np.float32)}
    busy = idle | {"off": np.float32(np.arange(8) < 3) * (-30 if name == "fed" else 1)}
    original = make_model(net.nodes, idle, ["y", "masked"], net.stored, opset=17)
    with pytest.raises(quantir.UnsupportedError, match="Give data"):
        quantir.quantize(original, [idle], integer_only=True)
    model = quantir.quantize(original, [idle, busy], integer_only=True)
    assert error_of(model, original, busy) < 0.06


def test_zeros_and_limits_that_follow_from_varying_data_are_no_masks():
    net = Net(8)
    net("Add", "b", net("MatMul", "a", "x", net.random(8, 8) / 3), net("Sub", "zeros", "x", "x"))
    net("Where", "y", net("Greater", "far", "b", 9.0), 81.0, net("Mul", "square", "b", "b"))
    assert arrives(net.model(), net.batches())[1] > 25


@pytest.mark.parametrize("size", [1e-2, 1e-4])
def test_a_normalization_of_what_is_far_below_its_epsilon(size):
    net = Net(8, 32)
    net("MatMul", "a", "x", np.eye(32) * size)
    net("LayerNormalization", "y", "a", np.ones(32), epsilon=1e-3)
    assert arrives(net.model(opset=23), net.batches(2, 2), activations="int16")[1] > 40


def test_an_addend_that_a_layer_reads_too_is_no_mask():
    net = Net(8)
    net("Softmax", "shares", net("Add", "sum", net("MatMul", "a", "x", net.random(8, 8)), "x"))
    net("MatMul", "y", "x", net.random(8, 8))
    batches = [{"x": batch["x"] * 100} for batch in net.batches()]
    assert arrives(net.model("y", "shares"), batches)[1] > 30


def test_the_attention_operator():
    net = Net(2, LENGTH, 8)
    net(
        "Attention", "y", *(net("MatMul", x, "x", net.random(8, 8) / 3) for x in "qkv"), is_causal=1
    )
    assert arrives(net.model(opset=23), net.batches(4, 2))[1] > 26


def spelled_out(net, center=True, inverse=False):
    def centered(name):
        return net("Sub", name, "a", "mean") if center else "a"

    net("ReduceMean", "mean", "a", [-1]) if center else None
    net("ReduceMean", "variance", net("Pow", "square", centered("first"), 2.0), [-1])
    net("Sqrt", "root", net("Add", "safe", "variance", 1e-5))
    if inverse:
        net("Mul", "normal", centered("second"), net("Reciprocal", "inverse", "root"))
    else:
        net("Div", "normal", centered("second"), "root")
    net("Mul", "y", net.rng.uniform(0.5, 1, 32), net("Cast", "same", "normal", to=1))


def in_groups(net):
    net("Reshape", "groups", "a", [0, 8, -1])
    net("InstanceNormalization", "normal", "groups", np.ones(8), np.zeros(8))
    net("Mul", "scaled", net("Reshape", "back", "normal", [-1, 8, 32]), net.random(8, 1))
    net("Add", "y", "scaled", net.random(8, 1))


NORMALIZATIONS = {
    "layer": lambda net: net("LayerNormalization", "y", "a", np.ones(32), net.random(32) / 4),
    "rms": lambda net: net("RMSNormalization", "y", "a", np.ones(32)),
    "spelled out": spelled_out,
    "rms spelled out": lambda net: spelled_out(net, center=False, inverse=True),
    "in groups": in_groups,
    "with a sum": lambda net: net(
        "SkipLayerNormalization", "y", "a", "a", np.ones(32), domain="com.microsoft"
    ),
}


@pytest.mark.parametrize("kind", NORMALIZATIONS)
def test_a_normalization_keeps_its_quiet_rows(kind):
    net = Net(8, 32)
    net("MatMul", "a", "x", np.eye(32))
    NORMALIZATIONS[kind](net)
    loudness = np.float32([6] + [1] * 7)[:, None]
    batches = [{"x": batch["x"] * loudness} for batch in net.batches(4, 2)]
    model, decibels = arrives(net.model(opset=23), batches)
    assert decibels > 24  # the codes of a quiet row have 28
    assert sum(op.primitive.name == "integer_normalize" for op in quantir.lower(model).ops) == 1


def test_a_group_may_be_longer_than_an_axis_of_sums():
    net = Net(2, 200, 200)
    net("Reshape", "groups", net.conv("a", "x", 2, 2, size=1), [0, 1, -1])
    net("InstanceNormalization", "y", "groups", np.ones(1), np.zeros(1))
    assert arrives(net.model(), net.batches(1, 1), in_micro=False)[1] > 30


def test_every_node_that_computes_is_ranked():
    net = Net(32)
    net("MatMul", "y", net("LayerNormalization", "normal", "x", np.ones(32)), net.random(32, 8))
    (batch,) = net.batches(1, 32)
    batch["x"][0, 0] = 100
    summary = summarized(net.model(), [batch], integer_only=True)[1]
    assert [layer.name for layer in summary.layers] == ["normal", "y"]
    assert summary.widened == ["normal"]


@WIDTHS
def test_an_embedding_keeps_the_rows_that_calibration_did_not_see(activations, least):
    net = Net()
    table = net.random(20, 8) * np.repeat([1, 3], 10)[:, None]
    net("MatMul", "other", net("Gather", "y", table, "ids"), net.random(8, 8))
    seen, unseen = ({"ids": np.arange(10) + start} for start in (0, 10))
    original = make_model(net.nodes, seen, ["y", "other"], net.stored)
    assert arrives(original, [seen], inputs=unseen, activations=activations)[1] > least + 10


@pytest.mark.parametrize(("length", "is_standard"), [(10, True), (5000, False)])
def test_only_a_long_flat_softmax_has_a_scale_of_its_own(length, is_standard):
    net = Net(4)
    net("Softmax", "y", net("MatMul", "a", "x", net.random(4, length) / 8))
    model, decibels = arrives(net.model(), net.batches(2, 2), in_micro=is_standard)
    assert (scale_of(model, "y") == 1 / 256) == is_standard
    assert decibels > 30


def test_what_follows_from_sizes_is_computed_in_floats_and_then_folded():
    net = Net("length", 8)
    net("Cast", "count", net("Gather", "length", net("Shape", "shape", "x"), 1), to=1)
    net("Unsqueeze", "places", net("Range", "range", 0.0, "count", 1.0), [1])
    net("Sin", "waves", net("Mul", "angles", "places", np.geomspace(3, 0.01, 8)))
    net("MatMul", "y", net("Add", "placed", "x", "waves"), net.random(8, 8))
    batches = [{"x": np.float32(net.random(1, 400, 8))}]
    assert arrives(net.model(), batches)[1] > 30


@WIDTHS
@pytest.mark.parametrize("seen", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_a_row_that_is_all_masked_is_as_pytorch_has_it(fill, seen, activations, least):
    net = Net()
    net("MatMul", "scores", "x", net.random(8, 8) / 3)
    net(
        "Softmax", "shares", net("Add", "masked", "scores", net("Where", "mask", "kept", 0.0, fill))
    )
    net("Where", "y", net("IsNaN", "void", "shares"), 0.0, "shares")
    whole = {"x": np.float32(net.random(8, 8)), "kept": ~FUTURE}
    padded = whole | {"kept": ~FUTURE & (np.arange(8) > 2)}
    original = make_model(net.nodes, whole, ["y"], net.stored, opset=17)
    batches = [whole, padded, whole, padded] if seen else [whole]
    assert arrives(original, batches, inputs=padded, activations=activations)[1] > least


def test_a_row_with_a_finite_mask_in_it_is_not_empty():
    net = Net()
    net(
        "Add", "causal", net("MatMul", "a", "x", net.random(8, 8) / 3), np.where(FUTURE, -np.inf, 0)
    )
    net("Softmax", "shares", net("Add", "b", "causal", net("Where", "mask", "kept", 0.0, -1e4)))
    net("Where", "y", net("IsNaN", "void", "shares"), 0.0, "shares")
    batch = {"x": np.float32(net.random(8, 8)), "kept": np.arange(8) > 2}
    model, _ = arrives(make_model(net.nodes, batch, ["y"], net.stored, opset=17), [batch])
    assert quantir.load(model).run(batch)["y"].sum(1).min() > 0.9


def test_a_state_that_is_part_of_a_varying_input_must_vary_too():
    net = Net(16)
    net("MatMul", "a", net("Slice", "data", "x", [0], [8], [1]), net.random(8, 8))
    net("Add", "y", "a", net("Slice", "state", "x", [8], [16], [1]))
    batches = [{"x": each["x"] * (np.arange(16) < 8)} for each in net.batches()]
    with pytest.raises(quantir.UnsupportedError, match="'state', which was only ever 0"):
        quantir.quantize(net.model(), batches, integer_only=True)


@pytest.mark.parametrize("count", [1, 3])
def test_a_mask_may_have_its_sequence_first(count):
    net = Net()
    net("MatMul", "scores", "x", net.random(8, 8) / 3)
    net("MatMul", "y", net("ReduceMax", "top", as_in_bert(net), axes=[0]), net.random(8, 8))
    kept = np.float32(np.arange(8) < 6)[:, None, None].repeat(count, 1)
    batches = [{"x": np.float32(net.random(8, count, 8)), "kept": kept} for _ in range(8)]
    assert arrives(make_model(net.nodes, batches[0], ["y"], net.stored, opset=17), batches)[1] > 25
