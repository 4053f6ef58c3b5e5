"""Random quantized networks: stages from codes to codes, in QDQ form or as QLinear operators."""

import numpy as np

from tests.support.models import MICROSOFT, make_model
from tests.support.qdq import Sketch
from tests.support.quantized import EIGHT_BIT


class RandomNetwork(Sketch):
    def __init__(self, sampler):
        super().__init__(sampler)
        s = sampler
        self.dtype = s.pick(*EIGHT_BIT)
        self.shape = (s.between(1, 2), s.pick(1, 3, 8, 17, 32), s.between(3, 9), s.between(3, 9))
        first = self.feed(s.codes(self.dtype, self.shape))
        self.tensors = [(first, self.activation(), self.shape)]
        """Each stage's result: its name, its scale and zero point, and its shape."""
        self.stages = []
        kinds = [self.conv, self.conv, self.arithmetic, self.function, self.pool, self.concat]
        for kind in [*(s.pick(*kinds) for _ in range(s.between(2, 7))), self.classifier]:
            start, target = len(self.nodes), self.activation()
            name, shape = kind(s.flip(), target)
            self.tensors.append((name, target, shape))
            self.stages.append(self.nodes[start:])

    def activation(self):
        """The zero point is near the middle, so that few codes saturate."""
        middle = np.iinfo(self.dtype).min + 128 + self.s.between(-40, 40)
        return self.s.scales(), np.asarray(middle, self.dtype)

    def real(self, tensor):
        return self.node("DequantizeLinear", tensor[0], *tensor[1])

    def contrib(self, op_type, *operands, **attributes):
        return self.node(op_type, *operands, domain=MICROSOFT, **attributes)

    def weights(self, shape):
        near = 1 / (80 * np.sqrt(np.prod(shape[1:])))  # keeps the activations' spread
        scale = self.s.scales(self.s.pick((), shape[:1]), near)
        codes = np.clip(self.s.rng.normal(0, self.s.pick(12, 30, 80), shape), -128, 127)
        return codes.astype(np.int8), scale, np.zeros(scale.shape, np.int8)

    def conv(self, qdq, target):
        name, source, (batch, channels, *sizes) = tensor = self.tensors[-1]
        group, kernel, stride = self.s.pick(1, 1, channels), self.s.pick(1, 3), self.s.pick(1, 1, 2)
        filters = channels if group > 1 else self.s.pick(channels, channels, 5, 16)
        w = self.weights((filters, channels // group, kernel, kernel))
        window = {"group": group, "pads": [kernel // 2] * 4, "strides": [stride] * 2}
        shape = (batch, filters, *(-(-size // stride) for size in sizes))
        bias = self.s.codes(np.int8, filters).astype(np.int32) * 20
        if not qdq:
            return self.node("QLinearConv", name, *source, *w, *target, bias, **window), shape
        real_bias = self.node("DequantizeLinear", bias, source[0] * w[1], axis=0)
        y = self.node(
            "Conv",
            self.real(tensor),
            self.node("DequantizeLinear", *w, axis=0),
            real_bias,
            **window,
        )
        return self.quantize(self.node("Relu", y) if self.s.flip() else y, target), shape

    def partner(self):
        """The last result and an earlier one of its shape, in either order."""
        alike = [tensor for tensor in self.tensors if tensor[2] == self.tensors[-1][2]]
        return [self.tensors[-1], self.s.pick(*alike)][:: self.s.pick(1, -1)]

    def arithmetic(self, qdq, target):
        (a, b), op_type = self.partner(), self.s.pick("Add", "Add", "Mul")
        if qdq:
            return self.quantize(self.node(op_type, self.real(a), self.real(b)), target), a[2]
        return self.contrib(f"QLinear{op_type}", a[0], *a[1], b[0], *b[1], *target), a[2]

    def function(self, qdq, target):
        x, op_type = self.tensors[-1], self.s.pick("Sigmoid", "LeakyRelu")
        if qdq:
            return self.quantize(self.node(op_type, self.real(x)), target), x[2]
        return self.contrib(f"QLinear{op_type}", x[0], *x[1], *target), x[2]

    def pool(self, qdq, target):
        x, window = self.tensors[-1], {"kernel_shape": [3, 3], "pads": [1] * 4}
        if qdq:
            pooled = self.node(self.s.pick("MaxPool", "AveragePool"), self.real(x), **window)
            return self.quantize(pooled, target), x[2]
        return self.contrib("QLinearAveragePool", x[0], *x[1], *target, **window), x[2]

    def concat(self, qdq, target):
        a, b = self.partner()
        shape = (a[2][0], 2 * a[2][1], *a[2][2:])
        if qdq:
            return self.quantize(
                self.node("Concat", self.real(a), self.real(b), axis=1), target
            ), shape
        return self.contrib("QLinearConcat", *target, a[0], *a[1], b[0], *b[1], axis=1), shape

    def classifier(self, qdq, target):
        name, source, shape = self.tensors[-1]
        flat, w = self.node("Flatten", name), self.weights((10, int(np.prod(shape[1:]))))
        if not qdq:
            return self.contrib(
                "QGemm", flat, *source, *w, np.zeros(10, np.int32), *target, transB=1
            ), None
        real_weights = self.node("DequantizeLinear", *w, axis=0)
        return self.quantize(
            self.node("Gemm", self.real((flat, source)), real_weights, transB=1), target
        ), None

    def whole(self):
        """The model, with every stage's result as an output and a symbolic batch size."""
        outputs = [name for name, _, _ in self.tensors[1:]]
        shapes = dict.fromkeys(self.inputs, ("batch", *self.shape[1:]))
        return make_model(self.nodes, self.inputs, outputs, self.stored, shapes=shapes)

    def stage(self, index, results):
        """One stage as a model, and its inputs out of the whole network's `results`."""
        nodes = self.stages[index]
        read = {name for node in nodes for name in node.input}
        made = {name for node in nodes for name in node.output}
        inputs = {k: v for k, v in (self.inputs | results).items() if k in read - made}
        stored = {name: array for name, array in self.stored.items() if name in read}
        return make_model(nodes, inputs, nodes[-1].output, stored), inputs
