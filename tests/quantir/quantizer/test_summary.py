import numpy as np
import pytest

import quantir
from quantir import InputError
from tests.support.float_networks import (
    PLAIN,
    Net,
    branching_net,
    decibels,
    joined,
    stored_arrays,
    summarized,
)


def test_evaluation_data_is_what_is_scored():
    net = branching_net()
    batches, new = net.batches(), [{"x": 1.5 * batch["x"]} for batch in net.batches(2)]
    model, summary = summarized(net.model(), batches, exclude=["side"], evaluation=iter(new))
    assert summary.decibels["y"] == pytest.approx(decibels(model, net.model(), joined(new)), 1e-4)
    assert (summary.scored_on, summary.batches) == ("evaluation", 2)
    assert "1 Conv: it is excluded" in str(summary)


def test_a_share_is_held_back_and_then_used_after_all():
    net = branching_net()
    batches = net.batches(7)
    batches[6]["x"] *= 1.2  # which a model clips unless it has seen it
    assert summarized(net.model(), iter(batches))[0] == quantir.quantize(net.model(), batches)
    model, summary = summarized(net.model(), iter(batches), **PLAIN)
    assert model == quantir.quantize(net.model(), ranges=quantir.calibrate(net.model(), batches))
    held, rest = ([batches[n] for n in places] for places in ((1, 3, 6), (0, 2, 4, 5)))
    without = quantir.quantize(net.model(), rest, **PLAIN)
    expected = decibels(without, net.model(), joined(held))
    assert summary.decibels["y"] == pytest.approx(expected, 1e-4)
    assert "3 batches held back from calibration" in str(summary)


def test_one_batch_is_scored_with_a_warning():
    net = branching_net()
    summary = summarized(net.model(), net.batches(1))[1]
    assert summary.scored_on == "calibration"
    assert "new data may score lower" in str(summary)


def net_with_a_bad_layer():
    """One channel into `bad` is huge and ignored, which spoils scales of any kind."""
    net, gain = Net(32), np.ones(32)
    gain[0] = 100
    name = "x"
    for layer in ("first", "second", "bad", "last"):
        weight = net.random(32, 32) / 8
        if layer == "bad":
            name, weight = net("Mul", "spiked", name, gain), weight / gain[:, None]
        name = net("Sin", f"{layer}_out", net("MatMul", layer, name, weight))
    net("Neg", "y", name)
    return net


@pytest.mark.parametrize(
    "options",
    [
        PLAIN,
        {"scheme": "dynamic"},
        {"scheme": "weights", "error_compensation": False},
    ],
)
def test_each_layer_s_figure_is_that_of_a_model_with_only_it_quantized(options):
    net = net_with_a_bad_layer()
    batches, new = net.batches(4, 64), net.batches(1, 128)
    batches = None if "scheme" in options else batches
    options = {"evaluation": new, "target_db": 0, **options}
    summary = summarized(net.model(), batches, **options)[1]
    names = {layer.name for layer in summary.layers}
    assert summary.layers[0].name == "bad"
    assert len(names) == 4
    for layer in summary.layers:
        alone = quantir.quantize(net.model(), batches, exclude=names - {layer.name}, **options)
        assert layer.decibels == pytest.approx(decibels(alone, net.model(), joined(new)), abs=0.1)
    assert not summarized(net.model(), batches, rank=False, **options)[1].layers


def test_layers_are_ranked_in_their_channels_own_scales():
    net = Net(4, 6, 6)
    net.conv("y", net("Relu", "b", net.conv("a", "x", 4, 8, np.geomspace(1, 40, 8))), 8, 4)
    batches = net.batches()
    summary = summarized(net.model(), batches, evaluation=batches, equalize=True)[1]
    assert all(layer.decibels > summary.decibels["y"] for layer in summary.layers)


@pytest.mark.parametrize("options", [PLAIN, {"scheme": "dynamic"}])
def test_a_target_leaves_just_the_worst_layers_in_floats(options):
    net = net_with_a_bad_layer()
    batches, new = net.batches(4, 64), net.batches(2, 64)
    batches = None if "scheme" in options else batches
    model, summary = summarized(net.model(), batches, evaluation=new, target_db=28, **options)
    assert decibels(model, net.model(), joined(new)) >= 28
    floats = [node.name for node in summary.floats if "target" in node.reason]
    assert (floats, summary.widened) == (["bad"], [])  # 16 bits do not help its tiny weights
    easy = summarized(net.model(), batches, evaluation=new, target_db=0, **options)[1]
    assert easy.quantized == {"MatMul": 4}
    with pytest.raises(InputError, match="90 dB is out of reach"):
        quantir.quantize(net.model(), batches, evaluation=new, target_db=90, **options)


def test_a_target_gives_4_bit_layers_8_bits_first():
    net = net_with_a_bad_layer()
    new = net.batches(2, 64)
    model, summary = summarized(
        net.model(), evaluation=new, scheme="weights", weight_bits=4, target_db=20
    )
    assert decibels(model, net.model(), joined(new)) >= 20
    assert summary.quantized == {"MatMul": 4}
    assert stored_arrays(model)["bad_weight"].dtype == np.uint8
    assert "With more bits: " in str(summary)


@pytest.mark.parametrize("align", [None, "output"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_target_can_break_up_groups(align, per_channel):
    net = branching_net()
    batches, options = net.batches(), {"align": align, "per_channel_activations": per_channel}
    model = quantir.quantize(net.model(), batches, evaluation=batches, target_db=42, **options)
    assert decibels(model, net.model(), joined(batches)) >= 42


@pytest.mark.parametrize(
    ("trained_on", "low", "high", "warns"),
    [
        (0, 0, 1, True),
        (0, 0, 255, True),
        (0.5, 0, 255, True),
        (0, -2, 2, False),
        (0.5, 0, 1, False),
    ],
)
def test_images_that_look_unnormalized(trained_on, low, high, warns):
    net = Net(3, 8, 8)
    weight = net.random(32, 3, 3, 3)
    statistics = np.ones(32), net.random(32) / 4, weight.sum((1, 2, 3)) * trained_on, np.ones(32)
    net("BatchNormalization", "y", net("Conv", "sums", "x", weight), *statistics)
    batches = [{"x": net.rng.uniform(low, high, (2, 3, 8, 8)).astype("f4")} for _ in range(2)]
    assert ("look unnormalized" in str(summarized(net.model(), batches)[1])) == warns
