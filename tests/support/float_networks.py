"""Small float models to quantize, and ways to look at the result."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import quantir
from tests.support.models import make_model, relative_error

PLAIN = {"method": "minmax", "per_channel_activations": False}
"""With these, `quantize` chooses nothing."""


class Net:
    """Builds a model with one input, `x`. Each call adds a node named after its output."""

    def __init__(self, *shape, seed=0):
        self.shape, self.rng = shape, np.random.default_rng(seed)
        self.nodes, self.stored = [], {}

    def __call__(self, op_type, output, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.store(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [output], output, **attributes))
        return output

    def store(self, array):
        array, name = np.asarray(array), f"stored{len(self.stored)}"
        self.stored[name] = array.astype(np.float32) if array.dtype == float else array
        return name

    def random(self, *shape):
        return self.rng.normal(size=shape)

    def conv(self, output, x, inputs, outputs, gain=1.0, size=3, group=1):
        """`gain` scales the result, as a whole or by channel."""
        gain = np.broadcast_to(gain, outputs)
        weight = self.random(outputs, inputs // group, size, size) / size / (inputs / group) ** 0.5
        operands = weight * gain[:, None, None, None], self.random(outputs) * gain / 4
        return self("Conv", output, x, *operands, pads=[size // 2] * 4, group=group)

    def model(self, *outputs, opset=17):
        inputs, shapes = {"x": np.zeros((), np.float32)}, {"x": ["batch", *self.shape]}
        outputs = outputs or self.nodes[-1].output
        return make_model(self.nodes, inputs, outputs, self.stored, opset=opset, shapes=shapes)

    def batches(self, count=4, size=8):
        return [{"x": self.random(size, *self.shape).astype(np.float32)} for _ in range(count)]


def branching_net():
    """Every kind of step: grouped layers, clamps, a residual, a concatenation, pools, a head."""
    net = Net(3, 8, 8)
    net("Relu", "stem", net.conv("stem_sums", "x", 3, 8, gain=np.geomspace(0.2, 2, 8)))
    net("MaxPool", "pooled", "stem", kernel_shape=[2, 2], strides=[2, 2])
    net("Clip", "depthwise", net.conv("depthwise_sums", "pooled", 8, 8, group=8), 0.0, 2.0)
    net("Add", "sum", net.conv("grouped", "depthwise", 8, 8, group=2), "pooled")
    net("Relu", "block", "sum")
    net("AveragePool", "smooth", "block", kernel_shape=[3, 3], pads=[1] * 4)
    net("Concat", "joined", "smooth", net.conv("side", "block", 8, 4, size=1), axis=1)
    net("Mul", "gated", net.conv("gate", "joined", 12, 12, size=1), "joined")
    net("Flatten", "flat", net("GlobalAveragePool", "mean", "gated"))
    net("Gemm", "hidden_sums", "flat", net.random(16, 12), net.random(16), transB=1, alpha=0.5)
    net("MatMul", "middle", net("Relu", "hidden", "hidden_sums"), net.random(16, 16))
    net("Add", "biased", net.random(9), net("MatMul", "product", "middle", net.random(16, 9)))
    net("Gemm", "y", "biased", net.random(9, 5), net.random(1, 5), beta=2.0)
    return net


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


def joined(batches):
    return {"x": np.concatenate([batch["x"] for batch in batches])}


def decibels(quantized, original, inputs, name="y"):
    actual, expected = (quantir.load(model).run(inputs)[name] for model in (quantized, original))
    return -20 * np.log10(relative_error(actual, expected))


def stored_arrays(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def scale_of(model, tensor):
    """The widest scale that the model stores for a tensor."""
    return stored_arrays(model)[f"{tensor}_scale"].max()


def operators(model):
    return [node.op_type for node in model.graph.node]


def primitives(model):
    return [op.primitive.name for op in quantir.from_onnx(model).ops]


def in_onnxruntime(model, inputs):
    """As users run it, with every optimisation."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def summarized(model, batches=None, **options):
    summaries = []
    return quantir.quantize(model, batches, report=summaries.append, **options), summaries[0]


def check_standard(model):
    onnx.checker.check_model(model, full_check=True)
