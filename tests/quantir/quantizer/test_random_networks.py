"""Random mixtures of operators and options, since runtimes fuse whatever happens to be adjacent."""

import numpy as np
import onnxruntime
import pytest

import quantir
from tests.support.float_networks import check_standard, decibels, joined, random_net
from tests.support.models import relative_error


@pytest.mark.parametrize("seed", range(60))
def test_a_random_network_stays_standard_and_accurate(seed):
    net = random_net(seed)
    choices = {
        "format": ["qdq", "qoperator"],
        "per_channel_activations": [False, None, None, True],
        "activations": ["uint8", "int8"],
        "symmetric": [False, False, True],
        "align": [None, "none", "largest_input"],
        "equalize": [False, True],
        "method": [None, None, "mse"],
        "exclude": [(), (), ("t3",)],
    }
    options = {name: among[net.rng.integers(len(among))] for name, among in choices.items()}
    original, batches = net.model(), net.batches(2)
    inputs = joined(batches)
    model = quantir.quantize(original, batches, **options)
    check_standard(model)
    assert decibels(model, original, inputs) > 20  # a wrong scale or axis gives under 15
    (theirs,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    # Codes may differ by a step, and a step is up to 4% of a typical value.
    assert relative_error(quantir.load(model).run(inputs)["y"], theirs) < 0.04
    assert np.ptp(theirs) > 0
