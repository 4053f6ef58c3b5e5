"""The defaults choose ranges and ratios by their effect on the outputs."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import pytest

import quantir
from quantir.quantizer import Ranges
from quantir.quantizer.calibration.data import Batch
from quantir.quantizer.calibration.taps import Tapped
from quantir.quantizer.planning.network import Network
from quantir.quantizer.tuning import gradients
from quantir.quantizer.tuning.flat import useful_range
from tests.support.float_networks import (
    PLAIN,
    Net,
    branching_net,
    decibels,
    in_onnxruntime,
    joined,
    operators,
    stored_arrays,
    summarized,
)
from tests.support.models import relative_error

WINDOW = {"kernel_shape": [3, 3], "pads": [1, 0, 0, 1], "strides": [2, 1]}
MIDDLES = {
    "grouped": lambda net: net("Conv", "y", "a", net.random(6, 2, 3, 3), group=2, **WINDOW),
    "depthwise": lambda net: net(
        "Conv", "y", "a", net.random(4, 1, 2, 2), group=4, dilations=[2, 1]
    ),
    "transposed": lambda net: net("ConvTranspose", "y", "a", net.random(4, 3, 3, 3), **WINDOW),
    "max pool": lambda net: net("MaxPool", "y", "a", **WINDOW),
    "average pool": lambda net: net("AveragePool", "y", "a", count_include_pad=1, **WINDOW),
    "square": lambda net: net("MatMul", "y", "a", net("Transpose", "t", "a", perm=[0, 1, 3, 2])),
    "vector": lambda net: net("MatMul", "y", "a", net.random(6)),
    "gate": lambda net: net(
        "Mul", "y", "a", net("Sigmoid", "s", net("ReduceMax", "m", "a", axes=[1]))
    ),
    "normalization": lambda net: net("LayerNormalization", "y", "a", net.random(6)),
    "softmax": lambda net: net("Softmax", "y", "a", axis=1),
    "resize": lambda net: net("Resize", "y", "a", "", [1.0, 1, 2, 1.5], mode="linear"),
    "moves": lambda net: net(
        "Concat",
        "y",
        "a",
        net("Gather", "g", net("Pad", "p", "a", [0, 1, 0, 0] * 2), [3, 3, 0], axis=1),
        axis=1,
    ),
    "quotient": lambda net: net("Div", "y", net("Erf", "e", "a"), net("Cosh", "c", "a")),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_gradient_predicts_what_a_small_change_does(middle):
    net = Net(4, 6, 6)
    net("Neg", "a", "x")
    MIDDLES[middle](net)
    root, batch, found = Network.read(net.model()), Batch("", net.batches(1, 2)[0]), {}
    gradients.Gradients(root, ["a"], ["y"]).run(batch, lambda name, x, g: found.update({name: g}))
    change, model = found["a"] / np.abs(found["a"]).max() / 500, Tapped(root, ["a"], ["y"])
    before, after = (model.run(batch, lambda _, x, by=by: x + by)["y"] for by in (-change, change))
    predicted, actual = 2 * np.sum(found["a"] * change), np.sum(found["y"] * (after - before))
    assert predicted == pytest.approx(actual, 0.03)  # the slopes are difference quotients


def mobile_net():
    """Its channels differ 300-fold around a depthwise layer, and all matter alike."""
    net, gain = Net(8, 8, 8), np.geomspace(1, 300, 16)
    net("Mul", "a", net.conv("wide", "x", 8, 16, gain, size=1), net("Sigmoid", "gate", "wide"))
    net("HardSwish", "b", net.conv("depthwise", "a", 16, 16, 3 / gain, group=16))
    net("Add", "sum", net.conv("narrow", "b", 16, 8, size=1), "x")
    net("MatMul", "y", net("ReduceMean", "mean", "sum", axes=[2, 3], keepdims=0), net.random(8, 10))
    return net


@pytest.mark.parametrize(("count", "size"), [(12, 2), (1, 24)])
def test_channels_get_their_own_scales_where_that_helps(count, size):
    net = mobile_net()
    original, batches, new = net.model(), net.batches(count, size), net.batches(1, 64)[0]
    model, summary = summarized(original, batches)
    plain = quantir.quantize(original, batches, target_db=-10, **PLAIN)
    assert decibels(model, original, new) > max(decibels(plain, original, new) + 10, 25)
    assert not summary.widened
    assert summary.ranges["a"].ratios.min() < 0.02
    assert summary.ranges["x"].ratios is None
    assert "ReduceMean" in summary.quantized
    stored = stored_arrays(model)
    assert all(
        stored[x.input[1]].ndim == 0 for x in model.graph.node if x.op_type == "QuantizeLinear"
    )
    ours = quantir.load(model).run(new)["y"]
    assert relative_error(in_onnxruntime(model, new)["y"], ours) < 0.01


def test_ratios_between_layers_cost_no_node():
    net, gain = Net(4, 6, 6), np.geomspace(1, 100, 8)
    net("Add", "sum", net.conv("a", "x", 4, 8, gain), net.conv("b", "x", 4, 8, gain))
    net("LeakyRelu", "c", net("MaxPool", "pooled", "sum", kernel_shape=[2, 2]))
    net.conv("y", "c", 8, 8, 1 / gain, group=8)
    batches = net.batches(6)
    for options in ({}, {"integer_only": True}, {"integer_only": True, "format": "qoperator"}):
        model = quantir.quantize(net.model(), batches, **options)
        assert "Mul" not in operators(model)
        assert decibels(model, net.model(), net.batches(1)[0]) > 25  # one scale gives under 10


@pytest.mark.parametrize("per_channel", [None, True])
@pytest.mark.parametrize("count", [1, 32])
def test_channels_with_one_value_for_each_sample_do_not_clip_on_new_ones(per_channel, count):
    net = Net(256)
    net("MatMul", "y", net("Relu", "sparse", net("Sub", "low", "x", 1.5)), net.random(256, 32))
    original, batches, new = net.model(), net.batches(count, 1), net.batches(1, 256)[0]
    chosen = quantir.quantize(original, batches, per_channel_activations=per_channel)
    plain = quantir.quantize(original, batches, **PLAIN)
    assert decibels(chosen, original, new) > decibels(plain, original, new) - 3


def test_a_long_tail_is_clipped_but_not_an_output_s():
    net = Net(4, 32, 32)
    net.conv("y", "x", 4, 4)
    batches = [{"x": np.float32(net.rng.standard_t(5, (16, *net.shape)))} for _ in range(6)]
    seen, chosen = (
        quantir.calibrate(net.model(), batches),
        summarized(net.model(), batches, per_channel_activations=False)[1].ranges,
    )
    assert chosen["x"].high - chosen["x"].low < 0.9 * (seen["x"].high - seen["x"].low)
    assert chosen["y"].low <= seen["y"].low < seen["y"].high <= chosen["y"].high


@pytest.mark.parametrize(
    ("readers", "expected"),
    [
        (["HardSwish"], (-3, 50)),
        (["Sigmoid"], (-6.9, 6.9)),
        (["HardSigmoid", "Relu"], (-2.5, 50)),
        (["Sigmoid", "Softmax"], (-50, 50)),
        (["Sqrt"], (-50, 50)),
    ],
)
def test_no_codes_go_where_every_reader_is_flat(readers, expected):
    net = Net(4)
    root = Network.read(net.model(*[net(op_type, op_type, "x") for op_type in readers]))
    assert useful_range(root, "x", -50, 50) == pytest.approx(expected, abs=0.1)


def test_a_tensor_that_gives_most_of_the_noise_gets_16_bits_if_that_is_cheap():
    net = Net(2, 8, 8)
    spiked = net("Mul", "spiked", "x", np.where(np.arange(8) == 0, 36.0, 1))
    net("Slice", "rest", net.conv("a", spiked, 2, 2, size=1), [1], [8], [3])
    net.conv("y", net.conv("b", "rest", 2, 64), 64, 64)
    original, batches = net.model(), net.batches(6)
    model, summary = summarized(original, batches)
    narrow = quantir.quantize(original, batches, target_db=10)
    assert "a" in summary.widened
    assert (
        decibels(model, original, joined(batches))
        > decibels(narrow, original, joined(batches)) + 1.5
    )


def test_a_tape_that_is_full_starts_again(monkeypatch):
    monkeypatch.setattr(gradients, "_TAPE_BYTES", 20_000)
    net = mobile_net()
    model, summary = summarized(net.model(), net.batches(12, 2))
    assert summary.ranges["a"].ratios is not None
    assert decibels(model, net.model(), net.batches(1, 64)[0]) > 25


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ProcessPoolExecutor])
def test_an_executor_also_tunes_and_scores_and_changes_nothing(kind):
    net, tasks = branching_net(), []
    batches, evaluation = net.batches(6), net.batches(20, 1)

    class Counted(kind):
        def submit(self, task):
            tasks.append(task)
            return super().submit(task)

    context = {"mp_context": get_context("spawn")}
    with Counted(1, **context if kind is ProcessPoolExecutor else {}) as executor:
        model, summary = summarized(net.model(), batches, evaluation=evaluation, executor=executor)
        count = len(tasks)
        quantir.quantize(net.model(), scheme="dynamic", evaluation=evaluation, executor=executor)
    assert (count, len(tasks) - count) == (9, 3)  # two calibrate, four tune and three score
    expected, alone = summarized(net.model(), batches, evaluation=evaluation)
    assert (model, summary.decibels) == (expected, alone.decibels)


def test_scores_behind_a_last_sigmoid_keep_their_order():
    net = Net(16, 1, 1)
    net("Flatten", "y", net("Sigmoid", "s", net.conv("last", "x", 16, 30, gain=5, size=1)))
    (fresh,), model = net.batches(1, 500), net.model()
    expected = quantir.load(model).run(fresh)["y"]
    actual = quantir.load(quantir.quantize(model, net.batches(12, 32))).run(fresh)["y"]
    assert np.mean(actual.argmax(1) == expected.argmax(1)) > 0.9


@pytest.mark.parametrize("place", [1, 4, 6])
def test_the_summary_does_not_flatter_a_model_that_saw_an_outlier(place):
    net = Net(8, 16, 16)
    net.conv("y", net("Tanh", "t", net.conv("a", "x", 8, 8, size=1)), 8, 4, size=1)
    batches, model = net.batches(12, 1), net.model()
    batches[place]["x"][0, :, 0, 0] = 300
    quantized, summary = summarized(model, batches)
    assert summary.decibels["y"] < decibels(quantized, model, *net.batches(1)) + 5


def test_a_blank_batch_is_not_measured_on():
    net = branching_net()
    first, second = net.batches(2)
    _, summary = summarized(net.model(), [first, {"x": first["x"][:0]}, second])
    assert np.isfinite(summary.decibels["y"])
    with pytest.raises(quantir.InputError, match="only NaN"):
        quantir.quantize(net.model(), [first], evaluation=[{"x": first["x"] * np.nan}])


def test_compensation_reaches_layers_that_a_trial_has_rounded():
    net = branching_net()
    batches = net.batches(6)
    plain, compensated = (
        stored_arrays(quantir.quantize(net.model(), batches, target_db=11, error_compensation=flag))
        for flag in (False, True)
    )
    assert not np.array_equal(plain["y_weight"], compensated["y_weight"])


@pytest.mark.parametrize("options", [{}, {"per_channel_activations": True}, {"equalize": True}])
def test_saved_ranges_give_the_widened_model_again(options, tmp_path):
    net = branching_net()
    batches = net.batches(8)
    target = summarized(net.model(), batches, **options)[1].decibels["y"] + 4
    quantized, summary = summarized(net.model(), batches, target_db=target, **options)
    assert summary.widened
    summary.ranges.save(tmp_path / "ranges.json")
    again = quantir.quantize(net.model(), ranges=tmp_path / "ranges.json", **options)
    assert again.SerializeToString() == quantized.SerializeToString()


def test_ranges_that_passed_on_data_are_not_judged_on_made_up_inputs():
    net = Net(8)
    net("MatMul", "y", net("MatMul", "a", "x", net.random(8, 8)), net.random(8, 8))
    quantized, summary = summarized(net.model(), net.batches(8))
    coarse = {k: replace(x, low=x.low * 300, high=x.high * 300) for k, x in summary.ranges.items()}
    coarse["x"] = summary.ranges["x"]
    assert quantir.quantize(net.model(), ranges=summary.ranges) == quantized
    assert not summarized(net.model(), ranges=Ranges(coarse, summary.ranges.chosen))[1].widened
    unproven = summarized(net.model(), ranges=coarse)[1]
    assert unproven.widened
    assert "made-up inputs have decided" in str(unproven)
