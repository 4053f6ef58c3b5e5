"""Random mixtures of operators and options, since runtimes fuse whatever happens to be adjacent."""

import numpy as np
import onnxruntime
import pytest

import quantir
from tests.support.float_networks import Net, check_standard, decibels, joined
from tests.support.models import relative_error


def random_net(seed):
    """Every tensor is [batch, 4, 4, 4], so that any operator can read any of them."""
    net = Net(4, 4, 4, seed=seed)
    rng, window = net.rng, {"kernel_shape": [3, 3], "pads": [1] * 4}

    def conv(y, a, b):
        return net.conv(y, a, 4, 4, rng.uniform(0.5, 2, 4), group=int(rng.choice([1, 2, 4])))

    def concat(y, a, b):
        return net.conv(y, net("Concat", f"{y}_wide", a, b, axis=1), 8, 4, size=1)

    makers = [
        *[conv] * 4,
        concat,
        lambda y, a, b: net("MatMul", y, a, net.random(4, 4) / 2),
        lambda y, a, b: net("Add", y, a, b),
        lambda y, a, b: net("Add", y, a, net.random(4)),
        lambda y, a, b: net("Add", y, net("GlobalAveragePool", f"{y}_mean", a), b),
        lambda y, a, b: net("Mul", y, a, net("Sigmoid", f"{y}_gate", b)),
        lambda y, a, b: net("Clip", y, a, -1.0, 3.0),
        lambda y, a, b: net(rng.choice(["Relu", "LeakyRelu", "Sigmoid", "Identity"]), y, a),
        lambda y, a, b: net(rng.choice(["MaxPool", "AveragePool"]), y, a, **window),
        lambda y, a, b: net("Transpose", y, a, perm=[0, *rng.permutation([1, 2, 3]).tolist()]),
        lambda y, a, b: net("Reshape", y, net("Flatten", f"{y}_flat", a), [-1, 4, 4, 4]),
    ]
    names = ["x", conv("first", "x", None)]
    for index in range(8):
        names.append(rng.choice(makers)(f"t{index}", names[-1], str(rng.choice(names))))
    conv("y", names[-1], None)
    return net


@pytest.mark.parametrize("seed", range(60))
def test_a_random_network_stays_standard_and_accurate(seed):
    net = random_net(seed)
    choices = {
        "format": ["qdq", "qoperator"],
        "per_channel_activations": [False, True, True],
        "activations": ["uint8", "int8"],
        "symmetric": [False, False, True],
        "align": [None, "none", "largest_input"],
        "equalize": [False, True],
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
