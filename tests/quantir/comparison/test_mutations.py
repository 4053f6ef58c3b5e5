"""Faults in random layers of random networks are caught where they are, and right dumps pass."""

import numpy as np
import pytest

import quantir
from tests.support.chips import chip_dump, only_codes, onnxruntime_dump, quantir_dump
from tests.support.networks import Network, mismatches

f32 = np.float32
SEEDS = range(6)


def one_element(change):
    def spoil(x):
        x.flat[x.size // 3] = change(x.flat[x.size // 3])
        return x

    return spoil


def one_channel(x):
    x[:, 3] += np.ones((), x.dtype)
    return x


CODE_FAULTS = {
    "truncates": {"rounding": np.floor},
    "rounds towards zero": {"rounding": np.trunc},
    "rounds with a bias": {"rounding": lambda x: np.floor(x + 0.6)},
    "is offset": {"change": lambda x: x + (x < 255)},
    "has a channel offset": {"change": one_channel},
    "flips a bit": {"change": one_element(lambda code: code ^ 2)},
}
FLOAT_FAULTS = {
    "is scaled": {"change": lambda x: x * f32(1.002)},
    "is offset": {"change": lambda x: x + f32(2e-3)},
    "rounds to float16": {"change": lambda x: x.astype(np.float16).astype(f32)},
    "has one wrong element": {"change": one_element(lambda x: x + 0.005)},
    "has a NaN": {"change": one_element(lambda x: np.nan)},
    "has an infinity": {"change": one_element(lambda x: np.inf)},
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", ["qoperator", "qdq", "float"])
def test_a_fault_is_caught_at_its_layer_and_nowhere_else(form, seed):
    network = Network(form, seed)
    for fault, how in (FLOAT_FAULTS if form == "float" else CODE_FAULTS).items():
        layer, fused = network.rng.choice(network.layers), network.rng.random() < 0.5
        dump = chip_dump(network.model, network.inputs, [layer], fuse_qdq=fused, **how)
        for part in [dump] if form == "float" else [dump, only_codes(dump)]:
            assert mismatches(network.compare(part)) == [layer], fault


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", ["qoperator", "qdq", "float"])
def test_a_wrong_shape_or_type_is_caught_at_its_layer(form, seed):
    network = Network(form, seed)
    dump, layer = quantir_dump(network.model, network.inputs), network.rng.choice(network.layers)
    other_type = dump[layer] > 0 if form == "float" else dump[layer] + 0.5
    for wrong in (dump[layer][..., 1:], dump[layer].transpose(0, 2, 3, 1), other_type):
        assert mismatches(network.compare({**dump, layer: wrong})) == [layer]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", ["qoperator", "qdq", "float"])
def test_no_right_dump_is_refused(form, seed):
    network = Network(form, seed)
    source = network.model, network.inputs
    assert quantir.compare(*source).counts["unchecked"] == 0
    assert quantir.compare(*source).ok
    dumps = [onnxruntime_dump(*source)]
    for kernels in ("auto", "numpy"):
        dumps += [quantir_dump(*source, kernels=kernels, fuse_qdq=fuse) for fuse in (True, False)]
    for dump in dumps:
        full = network.compare(dump, fuse_qdq=seed % 2 == 0)
        assert (mismatches(full), full.counts["unchecked"]) == ([], 0)
        layers = network.compare({name: dump[name] for name in network.layers})
        assert {n.status for n in layers.nodes if n.name in network.layers} <= {
            "identical",
            "close",
        }
        for names in (network.layers[::2], network.layers[::-3], [network.nodes[-1].name]):
            assert not mismatches(network.compare({name: dump[name] for name in names}))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", ["qoperator", "qdq", "float"])
def test_a_gross_fault_is_caught_from_the_output_alone(form, seed):
    network = Network(form, seed)
    fault = {"change": lambda x: np.roll(x, 1, 1)}
    dump = chip_dump(network.model, network.inputs, [network.rng.choice(network.layers)], **fault)
    output = network.nodes[-1].name
    assert mismatches(network.compare({output: dump[output]})) == [output]


@pytest.mark.parametrize(
    "rounding",
    [
        lambda x: np.floor(x + 0.5),
        lambda x: np.ceil(x - 0.5),
        lambda x: np.trunc(x + np.sign(x) / 2),
    ],
    ids=["up", "down", "away from zero"],
)
@pytest.mark.parametrize("form", ["qoperator", "qdq"])
def test_another_rule_for_ties_is_caught_where_they_are_common(form, rounding):
    network = Network(form, 0, "binary")
    (add,) = (i for i, node in enumerate(network.nodes) if node.op_type.endswith("Add"))
    layer = network.nodes[add + (form == "qdq")].name
    dump = chip_dump(network.model, network.inputs, [layer], rounding=rounding, fuse_qdq=False)
    result = network.compare(only_codes(dump))
    assert mismatches(result) == [layer]
    assert result.first_mismatch.difference.steps == 1
