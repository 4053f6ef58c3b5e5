"""Seeded networks of a few layers, in which a simulated chip can have a fault."""

import numpy as np
from onnx import helper

import quantir
from tests.support.models import MICROSOFT, make_model

f32, u8 = np.float32, np.uint8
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


def mismatches(result):
    return [node.name for node in result.nodes if node.status == "mismatch"]
