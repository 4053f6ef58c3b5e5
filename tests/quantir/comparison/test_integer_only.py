"""With a rounding, a dump is held to the very codes of the lowered model."""

import numpy as np
import pytest
from onnx import helper

import quantir
from tests.support import digits
from tests.support.chips import only_codes, quantir_dump
from tests.support.models import make_model
from tests.support.networks import Network, mismatches
from tests.support.qdq import Sketch
from tests.support.quantized import Sampler

f32, u8 = np.float32, np.uint8
FORMS = ["qoperator", "qdq"]
OTHER = {"double": "single", "single": "double"}


def chip(network, rounding, layout="nchw"):
    lowered = quantir.lower(network.model, rounding=rounding, layout=layout)
    return quantir_dump(lowered, network.inputs)


def unsigned(dump):
    return {
        n: (x.astype(int) + 128).astype(u8) if x.dtype == np.int8 else x for n, x in dump.items()
    }


def first_of(dump, kind):
    return next(name for name in dump if name.endswith(f":{kind}"))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("rounding", OTHER)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", FORMS)
def test_a_chip_is_held_to_identical_codes(form, seed, rounding, layout):
    network = Network(form, seed)
    dump = chip(network, rounding, layout)
    integers = {name: x for name, x in dump.items() if x.dtype.kind in "iu"}
    assert {node.status for node in network.compare(dump, rounding=rounding).nodes} == {"identical"}
    layer = network.rng.choice(network.layers[1:])  # the first only quantizes the input
    for part in (integers, unsigned(integers), {layer: dump[layer]}):
        assert network.compare(part, rounding=rounding).ok
        wrong = part[layer].copy()
        wrong.flat[wrong.argmin()] += 1
        result = network.compare({**part, layer: wrong}, rounding=rounding)
        assert result.first_mismatch.name == layer


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("rounding", OTHER)
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("form", FORMS)
def test_the_wrong_rounding_is_told_the_right_one(form, seed, rounding, layout):
    network = Network(form, seed)
    dump = chip(network, rounding, layout)
    for part in (dump, only_codes(dump), {network.nodes[-1].name: dump[network.nodes[-1].name]}):
        result = network.compare(part, rounding=OTHER[rounding])
        assert not result.ok
        for diagnosis in filter(None, (node.diagnosis for node in result.nodes)):
            assert (diagnosis.kind, diagnosis.roundings[0]) == ("rounding", rounding)
            assert f"--rounding {rounding}" in diagnosis.text


def test_the_floats_of_a_qdq_group_are_neither_unchecked_nor_a_gap():
    network = Network("qdq", 0)
    dump, (first, second, *_) = only_codes(chip(network, "double")), network.layers
    result = network.compare(dump, rounding="double")
    assert [n.name for n in result.nodes if n.status != "identical"] == [network.nodes[-1].name]
    dump[second] //= 2
    assert network.compare(dump, rounding="double").first_mismatch.note == ""
    del dump[first]
    assert f"lacks its input '{first}'" in str(network.compare(dump, rounding="double"))


@pytest.mark.parametrize("form", FORMS)
def test_onnxs_rounding_and_a_chips_are_told_apart(form):
    network = Network(form, 0)
    result = network.compare(chip(network, "double"))
    assert result.first_mismatch.diagnosis.roundings == ("double",)
    assert any("may need rounding=" in note for note in result.notes)
    result = network.compare(quantir_dump(network.model, network.inputs), rounding="double")
    assert "float32" in result.first_mismatch.diagnosis.roundings
    result = quantir.compare(quantir.lower(network.model, layout="nhwc"), network.inputs)
    assert result.first_mismatch.diagnosis.roundings == ("double",)


@pytest.mark.parametrize("rounding", OTHER)
@pytest.mark.parametrize("form", FORMS)
def test_the_first_quantize_may_round_its_ties_either_way(form, rounding):
    network = Network(form, 0, "binary")
    first, *_, last = network.layers
    scale = network.stored[network.nodes[0].input[1]]
    steps = np.floor(network.inputs["x"] / scale) + f32(0.5)

    def dump_of(rule):
        network.inputs["x"] = rule(steps) * scale
        dump = chip(network, rounding)
        network.inputs["x"] = steps * scale
        return dump

    statuses = set()
    for rule in (np.rint, lambda x: x + np.sign(x) / 2):
        dump = dump_of(rule)
        result = network.compare(only_codes(dump), rounding=rounding)
        assert {node.status for node in result.nodes[1:]} <= {"identical", "unchecked"}
        statuses.add(result.nodes[0].status)
        for name in (last, network.nodes[-1].name):
            assert network.compare({name: dump[name]}, rounding=rounding).ok
            wrong = dump[name].copy()
            wrong.flat[wrong.argmin()] += 1
            assert mismatches(network.compare({name: wrong}, rounding=rounding)) == [name]
    assert statuses == {"identical", "close"}
    assert mismatches(network.compare(only_codes(dump_of(np.ceil)), rounding=rounding)) == [first]


@pytest.mark.parametrize("rounding", OTHER)
def test_a_stretch_of_floats_is_judged_as_floats(rng, rounding):
    stored = {"s": f32(0.1), "ys": f32(0.2), "w": f32(rng.integers(-3, 4, (32, 32)) / 10)}
    steps = [
        ("DequantizeLinear", ["x", "s"], "real"),
        ("Abs", ["real"], "size"),
        ("MatMul", ["size", "w"], "product"),
        ("Neg", ["product"], "negated"),
        ("QuantizeLinear", ["negated", "ys"], "y"),
    ]
    nodes = [helper.make_node(op_type, inputs, [y]) for op_type, inputs, y in steps]
    inputs = {"x": rng.integers(0, 99, (64, 32), u8)}
    source = make_model(nodes, inputs, ["y"], stored), inputs
    exact = -(inputs["x"] @ np.rint(stored["w"] * 10.0)) / 20
    codes = np.rint(exact + rng.uniform(-1e-9, 1e-9, exact.shape)).clip(0, 255).astype(u8)
    result = quantir.compare(*source, against={"y": codes}, rounding=rounding)
    assert result.nodes[-1].status == "close"
    assert "left in floats" in result.notes[-1]
    codes.flat[np.abs(exact - 7).argmin()] += 1
    assert mismatches(quantir.compare(*source, against={"y": codes}, rounding=rounding)) == ["y"]


@pytest.mark.parametrize("form", FORMS)
def test_a_lowered_graph_takes_a_dump_in_the_models_own_types_and_layout(form):
    network = Network(form, 0)
    dump = unsigned(
        {name: x for name, x in chip(network, "double").items() if name in network.layers}
    )
    graph = quantir.lower(network.model, layout="nhwc")
    result = quantir.compare(graph, network.inputs, against=dump)
    assert result.ok
    assert "channels first" in result.notes[0]
    assert "uint8 codes for int8" in result.notes[1]
    assert quantir.compare(graph, network.inputs, against=dump, rounding="double").ok
    with pytest.raises(quantir.InputError, match="already lowered"):
        quantir.compare(graph, network.inputs, against=dump, rounding="single")
    dump[network.layers[1]][:, 5] //= 2
    diagnosis = quantir.compare(graph, network.inputs, against=dump).first_mismatch.diagnosis
    assert "channel 5 of 16, on axis 1" in diagnosis.text  # the dump's axis, not the graph's


@pytest.mark.parametrize(
    "kind", ["multiplier", "shift", "input_multiplier", "table", "accumulator"]
)
@pytest.mark.parametrize("form", FORMS)
def test_a_wrong_constant_or_sum_is_found(form, kind):
    network = Network(form, 0)
    dump = chip(network, "double")
    wrong = dump[name := first_of(dump, kind)].copy()
    wrong.flat[0] ^= 1
    result = network.compare({**dump, name: wrong}, rounding="double")
    assert result.first_mismatch.difference.tensor == name
    (example,) = result.first_mismatch.diagnosis.examples
    assert example.found == wrong.flat[0]


def test_multipliers_may_have_any_shape_but_are_no_evidence_alone():
    network = Network("qoperator", 0)
    dump = chip(network, "double")
    multiplier, shift = first_of(dump, "multiplier"), first_of(dump, "shift")
    repeated = np.full(16, dump[multiplier])
    assert network.compare({**dump, multiplier: repeated}, rounding="double").ok
    repeated[3] += 1
    assert not network.compare({**dump, multiplier: repeated}, rounding="double").ok
    result = network.compare({**dump, shift: 31 - dump[shift]}, rounding="double")
    assert "as TFLite counts it" in result.first_mismatch.diagnosis.text
    with pytest.raises(quantir.InputError, match="none of the model's tensors"):
        network.compare({multiplier: dump[multiplier]}, rounding="double")
    part = {name: dump[name] for name in (multiplier, network.layers[-1])}
    assert network.compare(part, rounding="double").counts["identical"] == 1


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_trained_model_with_scales_for_each_channel(layout):
    source = digits.MODEL, digits.samples()
    graph = quantir.lower(digits.MODEL, layout=layout)
    dump, floats = quantir_dump(graph, source[1]), {"float_model": digits.FLOAT_MODEL}
    plain = {
        node.name: node.quantization_error for node in quantir.compare(*source, **floats).nodes
    }
    for result in (
        quantir.compare(*source, against=dump, rounding="double", **floats),
        quantir.compare(graph, source[1], against=dump, **floats),
    ):
        assert result.ok
        layers = [node for node in result.nodes if node.operator == "QLinearConv"]
        assert layers
        for node in layers:  # few codes move, so the error against the float model hardly does
            assert node.quantization_error.relative == pytest.approx(plain[node.name].relative, 0.1)


def test_a_model_with_open_sizes_is_held_to_a_chips_fixed_ones(rng):
    sketch, image = Sketch(Sampler(0)), rng.integers(0, 256, (8, 64, 2, 3), u8)
    real = sketch.node("DequantizeLinear", sketch.feed(image), f32(0.1))
    y = sketch.quantize(sketch.node("GlobalAveragePool", real), (f32(0.1), u8(0)))
    source = sketch.model({"input0": (8, 64, "height", "width")}), sketch.inputs
    fixed, unfixed = (
        quantir_dump(quantir.lower(source[0], shapes=shapes), source[1])[y]
        for shapes in ({"input0": image.shape}, None)
    )
    assert not np.array_equal(fixed, unfixed)
    for codes in (fixed, unfixed):
        result = quantir.compare(*source, against={y: codes}, rounding="double")
        assert result.ok
        assert result.nodes[-1].drift.differing == 0
    mixed = np.concatenate([fixed[:4], unfixed[4:]])
    assert not quantir.compare(*source, against={y: mixed}, rounding="double").ok


def test_a_stored_addend_has_the_same_name_in_either_layout(rng):
    sketch = Sketch(Sampler(0))
    stored = sketch.dequantized((4, 1, 1), (f32(0.01), u8(9)), stored=True)
    image = sketch.dequantized((1, 4, 5, 6), codes := (f32(0.07), u8(128)))
    pooled = sketch.quantize(sketch.node("MaxPool", image, kernel_shape=[2, 2]), codes)
    sketch.quantize(sketch.node("Sub", stored, sketch.node("DequantizeLinear", pooled, *codes)))
    dump = quantir_dump(quantir.lower(sketch.model(), layout="nhwc"), sketch.inputs)
    assert dump[first_of(dump, "input_multiplier")] != dump[first_of(dump, "input_multiplier2")]
    assert quantir.compare(sketch.model(), sketch.inputs, against=dump, rounding="double").ok


def test_a_rounding_needs_a_dump_and_a_known_name():
    with pytest.raises(quantir.InputError, match="give one with against="):
        quantir.compare(digits.MODEL, digits.samples(), rounding="double")
    with pytest.raises(quantir.InputError, match="'double' or 'single'"):
        quantir.compare(digits.MODEL, digits.samples(), against={}, rounding="triple")
