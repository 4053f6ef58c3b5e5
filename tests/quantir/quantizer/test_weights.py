"""Weights that no runtime saturates on, and rounding that compensates its errors."""

import numpy as np
import pytest

import quantir
from quantir.comparison.diagnosis.saturation import emulator
from quantir.quantizer.rounding import compensation
from tests.support.float_networks import (
    PLAIN,
    Net,
    decibels,
    in_onnxruntime,
    joined,
    stored_arrays,
    summarized,
)
from tests.support.models import relative_error


def heavy_net(channels=3):
    """Weights of one sign and size, on inputs near their maximum: nearly every pair overflows."""
    net = Net(channels, 6, 6)
    net("Conv", "a", "x", net.rng.uniform(0.8, 1, (8, channels, 3, 3)))
    net("Gemm", "y", net("Flatten", "flat", "a"), -net.rng.uniform(0.8, 1, (128, 5)))
    return net, [{"x": net.rng.uniform(0.7, 1, (4, channels, 6, 6)).astype("f4")} for _ in "ab"]


def at_risk(model):
    return emulator(quantir.from_onnx(model))[1]


@pytest.mark.parametrize("compensated", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "qoperator"},
        {"activations": "int8"},
        {"per_channel_activations": True},
        {"scheme": "dynamic"},
    ],
)
def test_no_pair_can_saturate_by_default(options, channels, compensated):
    net, batches = heavy_net(channels)
    model, summary = summarized(net.model(), batches, error_compensation=compensated, **options)
    assert not at_risk(model)
    assert "saturate" not in str(summary)
    exact = quantir.load(net.model()).run(batches[0])["y"]
    assert relative_error(in_onnxruntime(model, batches[0])["y"], exact) < 0.01  # 2.5 steps


def test_full_range_weights_come_with_a_warning():
    net, batches = heavy_net()
    model, summary = summarized(net.model(), batches, full_range=True)
    assert len(at_risk(model)) == 2
    assert "2 of the layers can saturate" in str(summary)


def test_a_large_weight_beside_a_small_one_keeps_all_its_bits():
    net = Net(4)
    net("MatMul", "y", "x", np.transpose([[1, 0, -1, 0.5], [1, 1, 0, 0]]))
    codes = stored_arrays(quantir.quantize(net.model(), net.batches(), **PLAIN))["y_weight"]
    assert codes.T.tolist() == [[127, 0, -127, 64], [64, 64, 0, 0]]
    codes = stored_arrays(quantir.quantize(net.model(), net.batches(), reduce_range=True))
    assert np.abs(codes["y_weight"]).max() == 63
    model = quantir.quantize(net.model(), net.batches(), reduce_range=True, full_range=True)
    assert np.abs(stored_arrays(model)["y_weight"]).max() == 64
    assert not at_risk(model)


def test_pairs_are_safe_where_each_tap_is_padded_too():
    net, weight = Net(3, 4, 4), np.zeros((2, 3, 1, 2))
    weight[:, :2, 0, 1] = 1  # terms 3 and 4, which ONNX Runtime keeps apart
    net("Conv", "y", "x", weight)
    assert (
        stored_arrays(quantir.quantize(net.model(), net.batches(), **PLAIN))["y_weight"].max() == 64
    )


def test_a_kernel_s_rounding_errors_cancel_on_smooth_images():
    net = Net(16, 6, 6)
    weight = net.random(16, 16, 3, 3)
    net("Conv", "y", "x", weight)
    arrays = stored_arrays(quantir.quantize(net.model(), net.batches(), **PLAIN))
    errors = arrays["y_weight"] - weight / arrays["y_weight_scale"][:, None, None, None]
    assert errors.sum((2, 3)).std() < 0.7 * (9 / 12) ** 0.5  # of nine independent roundings


def test_depthwise_weights_keep_their_range():
    net = Net(4, 4, 4)
    net("Conv", "y", "x", np.ones((4, 1, 3, 3)), group=4)
    assert stored_arrays(quantir.quantize(net.model(), net.batches()))["y_weight"].min() == 127


def correlated(net, count, shape):
    """Inputs near a subspace, as a trained network's are. That is what compensation lives on."""
    size = int(np.prod(shape))
    rows = net.random(count, 64, 4) @ net.random(4, size) + net.random(count, 64, size) / 20
    return [{"x": x.reshape(-1, *shape).astype(np.float32)} for x in rows]


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "weights", "weight_bits": 4},
        {"scheme": "weights", "weight_bits": 4, "symmetric": True},
        {"activations": "uint16"},
        {"activations": "uint16", "per_channel_activations": True},
    ],
)
def test_compensation_lowers_the_error_on_new_data(options):
    net = Net(160)  # more than one panel
    net("MatMul", "y", "x", net.random(160, 24))
    *batches, new = correlated(net, 5, [160])
    plain, better = (
        decibels(
            quantir.quantize(net.model(), batches, error_compensation=on, **options),
            net.model(),
            new,
        )
        for on in (False, True)
    )
    assert better > plain + 6


def test_compensation_follows_a_convolution_s_window():
    net = Net(4, 5, 5)
    net("Conv", "y", "x", net.random(8, 4, 3, 2), strides=[2, 2], pads=[0, 1, 0, 0])
    *batches, new = correlated(net, 5, [4, 5, 5])
    plain, better = (
        quantir.quantize(net.model(), batches, activations="int16", error_compensation=on)
        for on in (False, True)
    )
    assert decibels(better, net.model(), new) > decibels(plain, net.model(), new) + 1


def test_moments_that_do_not_fit_at_once_give_the_same_model(monkeypatch):
    net = Net(32)
    net(
        "MatMul",
        "y",
        net("Tanh", "b", net("MatMul", "a", "x", net.random(32, 48))),
        net.random(48, 8),
    )
    batches, options = net.batches(), {"scheme": "weights", "weight_bits": 4}
    whole = quantir.quantize(net.model(), batches, **options)
    monkeypatch.setattr(compensation, "MOMENT_BYTES", 1)
    assert quantir.quantize(net.model(), iter(batches), **options) == whole


def test_inputs_of_zeros_leave_the_nearest_codes():
    net = Net(32)
    net("MatMul", "y", "x", net.random(32, 8))
    zeros = {"x": 0 * joined(net.batches())["x"]}
    model = quantir.quantize(net.model(), [zeros], scheme="weights", weight_bits=4)
    assert model == quantir.quantize(net.model(), scheme="weights", weight_bits=4)
