"""Each kind of fault, in random layers of random networks, is named rightly."""

import json

import numpy as np
import pytest

import quantir
from quantir.comparison.diagnosis.faults import Context, diagnose
from tests.support.chips import chip_dump, only_codes, quantir_dump
from tests.support.networks import Network

u8 = np.uint8
NOISE = np.random.default_rng(0).integers(2, 30, (1, 16, 12, 12))
FRAME = np.pad(np.zeros((10, 10), bool), 1, constant_values=True)
JITTER = (NOISE - 15.5) * 1e-6  # of a step, as from another order of summing
CHANNELS = np.arange(16).reshape(16, 1, 1)


def moved(steps):
    def change(x):
        if x.dtype == u8:
            return (x.astype(int) + steps).clip(0, 255).astype(u8)
        return x + np.float32(steps / 64)

    return {"change": change}


FAULTS = [
    ("offset", "off by +", moved(1)),
    ("offset", "off by -", moved(-7)),
    ("layout", "channels last", {"change": lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape)}),
    ("layout", "[0, 1, 3, 2]", {"change": lambda x: x.swapaxes(2, 3)}),
    ("channel", "channel 3 of 16", moved(CHANNELS == 3)),
    ("channel", "channels 14, 15 of", moved(NOISE * (CHANNELS > 13))),
    ("channel", "another order", {"change": lambda x: x[:, ::-1]}),
    ("channel", "wrong bias", moved(CHANNELS - 20)),
    ("border", "within 1", moved(NOISE * FRAME)),
    ("border", "within 1", moved(np.arange(12) == 11)),
    ("unknown", "no known way", moved(NOISE - 15)),
    ("unknown", "of 2304", moved(NOISE * (NOISE == 9))),
]
CODE_FAULTS = [
    ("rounding", "floor.", {"rounding": np.floor}),
    ("rounding", "ceiling.", {"rounding": np.ceil}),
    ("rounding", "up. No known rounding", moved(NOISE > 20)),
    ("offset", "int8 is read as uint8", {"change": lambda x: x ^ 128}),
]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("form", ["qoperator", "qdq", "float"])
def test_each_fault_is_named(form, seed):
    network = Network(form, seed)
    for kind, words, how in FAULTS + CODE_FAULTS * (form != "float"):
        layer = network.rng.choice(network.layers)
        dump = chip_dump(network.model, network.inputs, [layer], **how)
        first = network.compare(dump if seed % 2 or form == "float" else only_codes(dump))
        first = first.first_mismatch
        assert (first.name, first.diagnosis.kind) == (layer, kind), first.diagnosis.text
        assert words in first.diagnosis.text
        right = quantir_dump(network.model, network.inputs)[layer]
        for example in first.diagnosis.examples:
            assert example.found == dump[layer][example.index]
            assert example.expected == pytest.approx(right[example.index], abs=1e-5)


@pytest.mark.parametrize(("kind", "words", "how"), FAULTS[:10])
def test_ties_that_go_the_other_way_do_not_blur_a_fault(kind, words, how):
    network = Network("qdq", 4, "decimal")
    source, layer = (network.model, network.inputs), "QuantizeLinear18"
    dump = only_codes(chip_dump(*source, [layer], rounding=lambda x: np.round(x + JITTER)))
    assert (dump[layer] != quantir_dump(*source)[layer]).sum() > 20
    assert network.compare(dump).ok
    first = network.compare({**dump, layer: how["change"](dump[layer])}).first_mismatch
    assert (first.name, first.diagnosis.kind) == (layer, kind), first.diagnosis.text
    assert words in first.diagnosis.text


def convolutions(network):
    nodes = network.nodes
    return [
        nodes[i + (network.form == "qdq")].name for i, n in enumerate(nodes) if "Conv" in n.name
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["qoperator", "qdq"])
def test_codes_that_wrap_instead_of_saturating(form, seed):
    network = Network(form, seed)
    network.inputs["x"] *= 3
    layer = convolutions(network)[0]
    right = quantir_dump(network.model, network.inputs)
    sums = next(x for name, x in right.items() if name.endswith(":accumulator"))
    op = next(op for op in quantir.from_onnx(network.model).ops if op.output.name == layer)
    x_scale, w_scale, scale, zero_point = (value.constant for value in op.inputs[1:])
    wrapped = (np.rint(sums * (x_scale * w_scale / scale)) + zero_point).astype(int).astype(u8)
    diagnosis = network.compare({**right, layer: wrapped}).first_mismatch.diagnosis
    assert (diagnosis.kind, diagnosis.accumulator_agrees) == ("wraparound", True)


@pytest.mark.parametrize(
    ("rounding", "words"),
    [
        (np.trunc, "towards the zero point. It would match with truncation."),
        (lambda x: np.trunc(x + np.sign(x) / 2), "would match with ties away from zero"),
    ],
)
def test_other_roundings_are_named(rounding, words):
    network = Network("qoperator", 2, "binary")
    layer = convolutions(network)[0]
    dump = chip_dump(network.model, network.inputs, [layer], rounding=rounding)
    assert words in network.compare(dump).first_mismatch.diagnosis.text


@pytest.mark.parametrize("form", ["qoperator", "qdq"])
def test_the_accumulator_tells_the_sum_from_the_rescaling(form):
    network = Network(form, 0)
    source, layer = (network.model, network.inputs), convolutions(network)[1]
    dump = chip_dump(*source, [layer], **moved(2))
    assert network.compare(dump).first_mismatch.diagnosis.accumulator_agrees is True
    assert network.compare(only_codes(dump)).first_mismatch.diagnosis.accumulator_agrees is None
    sums = next(name for name in dump if name.endswith(":accumulator"))
    dump = chip_dump(*source, [sums], change=lambda x: x.astype(np.int16).astype(np.int32))
    result = network.compare(dump)
    diagnosis = result.first_mismatch.diagnosis
    assert (diagnosis.kind, diagnosis.accumulator_agrees) == ("wraparound", False)
    assert diagnosis.text.endswith("2^16: the sums have wrapped. The accumulator differs.")
    listed = [node["diagnosis"] for node in json.loads(json.dumps(result.to_json()))["nodes"]]
    assert next(filter(None, listed))["kind"] == "wraparound"


@pytest.mark.parametrize(
    ("expected", "found", "kind"),
    [
        (u8(3), u8(9), "offset"),
        (np.float32([1, 2]), np.float32([np.nan, 2]), "unknown"),
        (np.float32([[np.inf, 2]]), np.float32([[1, 2]]), "unknown"),
        (np.array([True, False]), np.array([True, True]), "unknown"),
        (np.int64([2**62, 1, 5]), np.int64([2**62 + 1, 1, 5]), "unknown"),
        (np.zeros((0, 3), u8), np.zeros((3, 0), u8), "unknown"),
        (u8([[1, 2, 3]] * 2), u8([[1, 2, 3]] * 2).T, "layout"),
        (u8([0, 200]), np.int8([-128, 72]), "offset"),
    ],
)
def test_odd_tensors_get_a_diagnosis(expected, found, kind):
    assert diagnose(np.asarray(expected), np.asarray(found), Context()).kind == kind


def test_heatmaps_show_where_the_wrong_elements_lie():
    expected = np.zeros((1, 300, 5, 100), u8)
    found = expected.copy()
    found[0, 299, 1, 99] = 50
    plane, strip = diagnose(expected, found, Context()).heatmaps
    assert (plane.axes, strip.axes) == ((2, 3), (1,))
    assert np.argwhere(plane.shares).tolist() == [[1, 49]]
    assert np.argwhere(strip.shares).tolist() == [[0, 299]]
    assert plane.shares[1][49] == pytest.approx(1 / 300)
