"""One operator between DequantizeLinear and QuantizeLinear, with the scales that a test chooses."""

import numpy as np
from onnx import helper

import quantir
from tests.support.models import make_model

EVERY_CODE = np.arange(-128, 128, dtype=np.int8)


def _typed(zero_point):
    is_wide = getattr(zero_point, "dtype", None) in (np.int16, np.uint16)
    return zero_point if is_wide else np.int8(zero_point)


class Layer:
    """An operand is (codes, scale, zero point), or else a stored array. `y` is the last two.

    Codes have the type of their zero point, which is int8 for a plain number.
    """

    def __init__(self, operator, *operands, y, fed=(0,), **attributes):
        self.inputs, nodes, names = {}, [], []
        stored = {"sy": np.float32(y[0]), "zy": _typed(y[1])}
        for n, operand in enumerate(operands):
            names.append("" if operand is None else f"real{n}")
            if isinstance(operand, tuple):
                codes, scale, zero_point = operand
                dtype = _typed(zero_point).dtype
                (self.inputs if n in fed else stored)[f"x{n}"] = np.asarray(codes, dtype)
                stored |= {f"s{n}": np.float32(scale), f"z{n}": _typed(zero_point)}
                inputs = [f"x{n}", f"s{n}", f"z{n}"]
                axis = 0 if operator == "Conv" else 1
                nodes.append(helper.make_node("DequantizeLinear", inputs, names[-1:], axis=axis))
            elif operand is not None:
                stored[names[-1]] = np.asarray(operand)
        nodes.append(helper.make_node(operator, names, ["real"], "node", **attributes))
        nodes.append(helper.make_node("QuantizeLinear", ["real", "sy", "zy"], ["y"]))
        self.model = make_model(nodes, self.inputs, ["y"], stored, opset=21)

    def run(self, graph):
        return quantir.load(graph).run(self.inputs)["y"]

    def steps(self, codes):
        """How far they are from the model's."""
        return np.abs(codes.astype(int) - self.run(self.model)).max()


def noise(*shape):
    """The lowest and highest codes only, on which interpolation errs most."""
    return np.random.default_rng(0).choice(np.int8([-128, 127]), shape)


def codes(*shape):
    return np.random.default_rng(shape).integers(-128, 128, shape, np.int8)


def resize(old, new, coordinates="half_pixel", finer=1, mode="linear", **attributes):
    return Layer(
        "Resize", (noise(1, 2, *old), 0.03, 5), None, None, [1, 2, *new], y=(0.03 / finer, 5),
        mode=mode, coordinate_transformation_mode=coordinates, **attributes,
    )  # fmt: skip


def volume(group, **window):
    weights = codes(4, 4 // group, 3, 2, 2).clip(-127), 0.01, 0
    return Layer(
        "Conv", (codes(2, 4, 7, 4, 5), 0.03, 9), weights, y=(0.2, -3), group=group, **window
    )


def pool(kernel, finer):
    window = {"kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4}
    return Layer("AveragePool", (codes(1, 2, 24, 24), 0.03, 1), y=(0.03 / finer, -3), **window)


def pair(operator, finer):
    """Every two codes, without broadcasting, which LiteRT has other kernels for."""
    a, b = np.meshgrid(EVERY_CODE, EVERY_CODE)
    unit = 0.02 * (0.013 if operator == "Mul" else 1)
    return Layer(operator, (a, 0.02, -128), (b, 0.013, 9), y=(unit / finer, 3), fed=(0, 1))


def dense(finer, depth=256):
    x = np.concatenate([codes(8, depth), np.eye(4, depth), np.full((1, depth), 127)])
    return Layer("MatMul", (x, 0.03, 0), (codes(depth, 4), 0.2, 0), y=(0.006 / finer, -9))


def softmax(length, x_scale=0.05, y_scale=1 / 256):
    """Rows with ever more equal codes at the top, up to all, and random ones."""
    tops = np.array([1, 2, 509, 510, 511, 512, 513, length])[:, None]
    rows = [np.where(np.arange(length) < tops, 127, -128), codes(8, length), codes(8, length) // 8]
    return Layer("Softmax", (np.concatenate(rows), x_scale, 0), y=(y_scale, -128))


# Each is in integers when lowered. Many were once far from the model, or stopped a runtime.
HARD_LAYERS = {
    "resize by three": lambda: resize((360, 2), (1080, 2), "half_pixel"),
    "resize with corners": lambda: resize((128, 16), (512, 64), "align_corners"),
    "resize that looks asymmetric": lambda: resize((513, 2), (1025, 2), "align_corners"),
    "resize to a finer scale": lambda: resize((8, 8), (16, 16), "half_pixel", 9),
    "cubic resize": lambda: resize((7, 5), (16, 11), mode="cubic", finer=0.7),
    "cubic resize, inside": lambda: resize(
        (5, 5), (9, 9), finer=40, mode="cubic", exclude_outside=1
    ),
    "resize with antialiasing": lambda: resize((23, 16), (5, 6), antialias=1),
    "resize along three axes": lambda: resize((3, 4, 5), (7, 8, 3), "align_corners"),
    "cubic resize of 16 bits": lambda: Layer(
        "Resize", (noise(1, 2, 6, 5).astype(int) * 256, 0.01, np.int16(0)), None, None,
        [1, 2, 13, 9], y=(0.015, np.int16(0)), mode="cubic",
    ),
    "running sum": lambda: Layer("CumSum", (codes(3, 50), 0.03, 5), np.int64(1), y=(0.2, 0)),
    "running sum of 16 bits, backwards": lambda: Layer(
        "CumSum", (codes(9, 4).astype(int) * 250, 0.01, np.int16(0)), np.int64(0),
        y=(0.02, np.int16(0)), reverse=1, exclusive=1,
    ),
    "volume": lambda: volume(1, pads=[1, 0, 1, 2, 1, 0], strides=[2, 1, 2]),
    "volume in groups": lambda: volume(2, auto_pad="SAME_LOWER"),
    "volume, depthwise": lambda: volume(4, dilations=[2, 1, 2]),
    "pool that is far larger than its image": lambda: Layer(
        "AveragePool", (codes(1, 64, 7, 5), 0.03, 1), y=(0.03, 1), kernel_shape=[4000] * 2,
        strides=[4000] * 2, ceil_mode=1, count_include_pad=1,
    ),
    "padded pool of 16 bits on a small image": lambda: Layer(
        "AveragePool", (codes(1, 2, 2).astype(int) * 99, 0.03, np.int16(0)), y=(0.03, np.int16(0)),
        kernel_shape=[6], pads=[3, 2], strides=[2], ceil_mode=1, count_include_pad=1,
    ),
    "padded pool": lambda: pool(15, 12),
    "padded pool, far finer": lambda: pool(3, 400),
    **{f"add, {n} times finer": lambda n=n: pair("Add", n) for n in (60, 124, 300, 1e4)},
    **{f"mul, {n} times finer": lambda n=n: pair("Mul", n) for n in (0.4, 1, 5, 1e6)},
    **{f"div, {n} times finer": lambda n=n: pair("Div", n) for n in (1e-3, 1, 1e6)},
    **{f"dense, {n} times finer": lambda n=n: dense(n) for n in (3, 300, 5e4)},
    "mean, far finer": lambda: Layer("ReduceMean", (codes(9, 5), 1, 3), [1], y=(3e-8, 0)),
    "far finer scale": lambda: Layer("Identity", (EVERY_CODE, 1, 3), y=(1e-8, 0)),
    **{f"softmax of {n}": lambda n=n: softmax(n, 0.1) for n in (511, 512, 1000, 4095, 4500)},
    "softmax that is always flat": lambda: softmax(1000, 0.001),
    "softmax to a fine scale": lambda: softmax(1000, y_scale=1e-4),
}  # fmt: skip
