"""Faults in random layers of random networks are caught where they are, and right dumps pass."""

import numpy as np
import pytest
from onnx import helper

import quantir
from tests.support.chips import chip_dump, only_codes, onnxruntime_dump, quantir_dump
from tests.support.models import MICROSOFT, make_model

f32, u8 = np.float32, np.uint8
SEEDS = range(6)
WIDTH = 16


class Network:
    """Layers on a [1, 16, 12, 12] image, in one of the forms "qoperator", "qdq" and "float"."""

    def __init__(self, form, seed, scales=None):
        self.form, self.rng, self.nodes, self.stored = form, np.random.default_rng(seed), [], {}
        self.scales = scales or ("random", "decimal", "binary")[seed % 3]
        self.inputs = {"x": self.rng.normal(size=(1, WIDTH, 12, 12)).astype(f32)}
        self.layers = []
        x = self.layer("x") if form == "float" else self.quantize("x", self.parameters(0.03))
        for kind in ["conv", *self.rng.permutation(["conv", "matmul", "add", "sigmoid"]), "conv"]:
            x = getattr(self, kind)(x)
        last = x[0] if form == "float" else self.node("DequantizeLinear", *x)
        self.model = make_model(self.nodes, self.inputs, [last], self.stored)

    def store(self, array):
        self.stored[name := f"k{len(self.stored)}"] = array
        return name

    def node(self, op_type, *inputs, domain="", **attributes):
        name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(op_type, inputs, [name], name, None, domain, **attributes)
        )
        return name

    def scale(self, about):
        """Decimal scales put many values near a tie, and binary ones put them right on it."""
        if self.scales == "binary":
            return f32(2 ** np.round(np.log2(about)))
        return f32(f"{about:.0e}" if self.scales == "decimal" else about * self.rng.uniform(1, 1.3))

    def parameters(self, scale):
        return self.store(self.scale(scale)), self.store(u8(self.rng.integers(110, 140)))

    def layer(self, name, *parameters):
        self.layers += [name] * (name != "x")
        return name, *parameters

    def quantize(self, real, parameters):
        return self.layer(self.node("QuantizeLinear", real, *parameters), *parameters)

    def apply(self, op_type, operands, scale, bias=(), domain="", **attributes):
        if self.form == "float":
            return self.layer(self.node(op_type, *(x[0] for x in (*operands, *bias)), **attributes))
        output = self.parameters(scale)
        if self.form == "qdq":
            reals = [self.node("DequantizeLinear", *x) for x in (*operands, *bias)]
            return self.quantize(self.node(op_type, *reals, **attributes), output)
        names = [*(name for x in operands for name in x), *output, *(x[0] for x in bias)]
        return self.layer(
            self.node(f"QLinear{op_type}", *names, domain=domain, **attributes), *output
        )

    def weights(self, shape, terms):
        codes, scale = self.rng.integers(-60, 61, shape, np.int8), self.scale(0.03 / terms**0.5)
        if self.form == "float":
            return (self.store(codes * scale),)
        return self.store(codes), self.store(scale), self.store(np.int8(0))

    def conv(self, x):
        w = self.weights((WIDTH, WIDTH, 3, 3), WIDTH * 9)
        codes = self.rng.integers(-999, 999, WIDTH, np.int32)
        if self.form == "float":
            bias = (self.store(codes.astype(f32) / 10000),)
        else:
            bias = self.store(codes), self.store(self.stored[x[1]] * self.stored[w[1]])
        return self.apply("Conv", [x, w], 0.03, [bias], pads=[1] * 4)

    def matmul(self, x):
        return self.apply("MatMul", [x, self.weights((12, 12), 12)], 0.03)

    def add(self, x):
        return self.apply("Add", [x, self.conv(x)], 0.06, domain=MICROSOFT)

    def sigmoid(self, x):
        return self.apply("Sigmoid", [x], 0.008, domain=MICROSOFT)

    def compare(self, dump, **options):
        return quantir.compare(self.model, self.inputs, against=dump, **options)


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


def mismatches(result):
    return [node.name for node in result.nodes if node.status == "mismatch"]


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
