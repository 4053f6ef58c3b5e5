"""What is no classifier's layer, between codes of either width: masks, tables and odd shapes."""

import numpy as np
from onnx import helper

from tests.support.models import make_model

f32 = np.float32


class Between:
    """The nodes read x, which is the input q dequantized. Their result r is quantized again.

    A node is (operator, inputs, output) and perhaps its attributes. Each name is one letter. The
    operator "QDQ" quantizes and dequantizes.
    """

    def __init__(self, dtype, shape, *nodes, inputs=None, quantize=True, **stored):
        ends = np.iinfo(dtype)
        codes = np.random.default_rng(0).integers(ends.min, ends.max + 1, shape, dtype)
        self.inputs = {"q": codes, **(inputs or {})}
        stored = {k: np.asarray(x) for k, x in stored.items()}
        stored |= {"S": f32(4 / ends.max), "Z": dtype(3 * (ends.bits == 8))}
        listed = [("DequantizeLinear", "qSZ", "x")]
        for operator, reads, y, *attributes in nodes:
            pair = (
                ("QuantizeLinear", f"{reads}SZ", y.upper()),
                ("DequantizeLinear", f"{y.upper()}SZ", y),
            )
            listed += pair if operator == "QDQ" else [(operator, reads, y, *attributes)]
        listed += [("QuantizeLinear", "rSZ", "y")] * quantize
        made = [helper.make_node(op, list(xs), [y], **dict(*more)) for op, xs, y, *more in listed]
        self.model = make_model(made, self.inputs, ["y" if quantize else "r"], stored, opset=21)


def odd_layers(dtype):
    rng = np.random.default_rng(1)
    mask, ids = rng.integers(0, 2, (2, 1, 6)), rng.integers(-9, 9, (2, 3))
    table = rng.integers(-127, 128, (9, 4), np.int8)
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    across = {"kernel_shape": [3, 1, 1], "pads": [1, 0, 0] * 2, "count_include_pad": 1}
    return {
        "argmax": Between(dtype, (4, 50), ("ArgMax", "x", "r", {"axis": 1}), quantize=False),
        "where": Between(
            dtype, (2, 5, 6), ("Equal", "mo", "c"), ("Where", "cfx", "r"),
            inputs={"m": mask}, o=0, f=f32(-np.inf),
        ),
        "min": Between(
            dtype, (2, 5, 6), ("Cast", "m", "c", {"to": 1}), ("Sub", "ch", "d"), ("Mul", "dk", "e"),
            ("Min", "xe", "r"), inputs={"m": mask}, h=f32(0.5), k=f32(2e4),
        ),
        "embedding": Between(
            dtype, (2, 3, 4), ("DequantizeLinear", "ts", "w"), ("Gather", "wi", "g"),
            ("QDQ", "g", "e"), ("Add", "xe", "r"), inputs={"i": ids}, t=table, s=f32(0.02),
        ),
        "scaled rows": Between(
            dtype, (2, 3, 4), ("DequantizeLinear", "ts", "w", {"axis": 0}), ("Gather", "wi", "g"),
            ("QDQ", "g", "e"), ("Max", "xe", "r"), inputs={"i": ids}, t=table,
            s=f32(rng.uniform(0.01, 0.03, 9)),
        ),
        "assignment": Between(
            dtype, (1, 6, 8), ("Gather", "xj", "g", {"axis": 1}), ("Neg", "g", "t"),
            ("ScatterND", "xit", "r"), j=[0, 1], i=[[[0, 4], [0, -1]]],
        ),
        "einsum": Between(dtype, (2, 6, 2), ("Einsum", "xx", "r", {"equation": "bic,bjc->bij"})),
        "pixel shuffle": Between(dtype, (1, 8, 3, 2), ("DepthToSpace", "x", "r", {"blocksize": 2})),
        "padded pool": Between(dtype, (1, 2, 8, 8), ("AveragePool", "x", "r", window)),
        "across channels": Between(dtype, (1, 1, 6, 3, 4), ("AveragePool", "x", "r", across)),
        "five axes": Between(
            dtype, (2, 3, 2, 4, 4), ("Softmax", "x", "p"), ("QDQ", "p", "a"), ("MatMul", "ax", "m"),
            ("QDQ", "m", "b"), ("Transpose", "b", "t", {"perm": [1, 0, 2, 4, 3]}),
            ("LayerNormalization", "tg", "r"), g=f32([1, -1, 0.5, 2]),
        ),
    }  # fmt: skip
