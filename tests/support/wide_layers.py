"""Layers of 16-bit codes, and of both widths, at the ends of what their integer forms must take."""

from functools import partial

import numpy as np

from tests.support.layers import Layer, codes

f32, ZERO = np.float32, np.int16(0)
EVERY_CODE = np.arange(-(2**15), 2**15)


def wide(*shape):
    return np.random.default_rng(shape).integers(-(2**15), 2**15, shape)


def ends(*shape):
    return np.random.default_rng(0).choice([-(2**15), 2**15 - 1], shape)


def full_sums():
    """Far beyond 32 bits, as is the bias."""
    x = np.stack([np.full(2000, 32767), np.full(2000, -32768), wide(2000)])
    w = np.stack([np.full(2000, 127), codes(2000).clip(-127)], 1)
    return Layer("Gemm", (x, 1e-4, ZERO), (w, 1e-2, 0), f32([-5e3, 7e3]), y=(0.4, ZERO))


def dead_channel():
    """Its factor would count as 0, and its bias would be lost."""
    x, w = (wide(3, 40), 1e-4, ZERO), (codes(40, 2).clip(-127), [1e-2, 1e-12], [0, 0])
    return Layer("Gemm", x, w, f32([1, 9]), y=(1e-3, ZERO))


def convolution(kernel, group, x_zero=ZERO, y=(1e-3, ZERO)):
    x = (wide(1, 4, 5, 6) % 2**16 if x_zero.dtype == np.uint16 else wide(1, 4, 5, 6)), 1e-4, x_zero
    w = codes(4, 4 // group, kernel, kernel), [5e-3, 1e-3, 2e-3, 4e-3], [0] * 4
    return Layer("Conv", x, w, f32([1, -2, 3, 0]), y=y, group=group, pads=[kernel // 2] * 4)


def attention():
    x, w = (ends(2, 3, 64), 1e-4, ZERO), (ends(2, 64, 5), 1e-4, ZERO)
    return Layer("MatMul", x, w, y=(0.01, ZERO), fed=(0, 1))


def pair(operator, y, second=None):
    second = second or (wide(40, 1), 3e-4, ZERO)
    return Layer(operator, (np.append(wide(30), ends(6)), 1e-4, ZERO), second, y=y, fed=(0, 1))


def function(operator, x_scale, y, low=-(2**15)):
    return Layer(operator, (EVERY_CODE.clip(low), x_scale, ZERO), y=y)


def rows_of_every_loudness(length):
    """Full, quiet, quiet but far from 0, flat, and with one code that stands out."""
    rng = np.random.default_rng(length)
    loudness = np.array([9000, 900, 90, 9, 0.6, 0])[:, None]
    rows = np.rint(rng.normal(size=(6, length)) * loudness)
    spikes = np.outer([1, -3, 500, 16385, -32768], np.arange(length) == 1)
    return np.vstack(
        [rows, rows[:3] + 150, spikes, spikes - spikes[:, ::-1], ends(2, length)]
    ).clip(-32768, 32767)


def layer_norm(length, epsilon=1e-5, y=(3e-4, ZERO), narrow=False):
    gain, bias = np.random.default_rng(0).normal(size=(2, length)).astype(f32)
    rows = rows_of_every_loudness(length)
    x = (np.trunc(rows / 257), 0.25, 7) if narrow else (rows, 2.0**-10, ZERO)
    return Layer("LayerNormalization", x, gain, bias, y=y, epsilon=epsilon)


def softmax(length, y, operator="Softmax", scale=1e-3):
    return Layer(operator, (rows_of_every_loudness(length), scale, ZERO), y=y)


def resize(sizes, y=(1e-4, ZERO)):
    return Layer("Resize", (ends(1, 2, 5, 7), 1e-4, ZERO), None, None, sizes, y=y, mode="linear")


def pool(**window):
    return Layer("AveragePool", (wide(1, 2, 8, 8), 1e-4, ZERO), y=(7e-5, ZERO), **window)


WIDE_LAYERS = {
    "full sums": full_sums,
    "dead channel": dead_channel,
    "convolution": partial(convolution, 3, 1),
    "depthwise": partial(convolution, 3, 4),
    "one tap": partial(convolution, 1, 4),
    "groups": partial(convolution, 1, 2),
    "unsigned": partial(convolution, 3, 1, np.uint16(32768), (1e-3, np.uint16(32768))),
    "16 to 8": partial(convolution, 3, 1, y=(0.2, -9)),
    "8 to 16": lambda: Layer(
        "MatMul", (codes(3, 9), 0.1, 5), (codes(9, 4), 0.01, 0), y=(2e-3, ZERO)
    ),
    "attention": attention,
    "product of both widths": lambda: Layer(
        "MatMul",
        (codes(2, 1, 4, 8), 0.1, 3),
        (wide(3, 8, 4), 1e-4, ZERO),
        y=(0.01, ZERO),
        fed=(0, 1),
    ),
    "strided groups": lambda: Layer(
        "Conv",
        (wide(1, 4, 6, 6), 1e-4, ZERO),
        (codes(4, 2, 3, 3), 2e-3, 0),
        y=(1e-3, ZERO),
        group=2,
        strides=[2, 2],
    ),
    "add": partial(pair, "Add", (2e-4, ZERO)),
    "cancelling": partial(pair, "Sub", (4e-6, ZERO)),
    "add of both widths": partial(pair, "Add", (0.05, 3), (codes(40, 1), 0.02, -100)),
    "mul": partial(pair, "Mul", (5e-4, ZERO)),
    "mul of both widths": partial(pair, "Mul", (3e-4, ZERO), (codes(40, 1), 0.02, -100)),
    "stored zero point": lambda: Layer(
        "Mul", (wide(9, 4), 1e-4, ZERO), (wide(4), 1e-5, np.int16(-32768)), y=(7e-5, ZERO)
    ),
    "mean from 8": lambda: Layer("ReduceMean", (codes(3, 5, 7), 0.1, 9), [1, 2], y=(2e-4, ZERO)),
    "max": lambda: Layer("ReduceMax", (wide(3, 5, 7), 1e-3, ZERO), [1], y=(1e-3, ZERO)),
    "mean": lambda: Layer("ReduceMean", (wide(3, 5000), 1e-3, ZERO), [1], y=(2e-5, ZERO)),
    "fine sum": lambda: Layer("ReduceSum", (wide(9, 3) // 9, 1e-3, ZERO), [1], y=(2e-4, ZERO)),
    "pool": partial(pool, kernel_shape=[2, 2]),
    "padded pool": partial(pool, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "resize": partial(resize, [1, 2, 13, 17]),
    "resize to 8": partial(resize, [1, 2, 10, 7], (0.02, 1)),
    "tanh": partial(function, "Tanh", 1e-4, (2**-15, ZERO)),
    "steep sigmoid": partial(function, "Sigmoid", 3e-3, (2**-15, ZERO)),
    "corners": partial(function, "HardSwish", 2.3e-4, (2e-4, ZERO)),
    "pole": partial(function, "Reciprocal", 1e-3, (1e-2, ZERO)),
    "gelu to 8": partial(function, "Gelu", 2e-4, (0.02, -120)),
    "exp from 8": lambda: Layer("Exp", (codes(300), 0.03, 9), y=(1e-3, ZERO)),
    "layer norm": partial(layer_norm, 768),
    "short norm": partial(layer_norm, 2),
    "norm without epsilon": partial(layer_norm, 50, 1e-12),
    "norm of mostly epsilon": partial(layer_norm, 50, 30.0),
    "norm of 8": partial(layer_norm, 96, narrow=True),
    "norm from 8 to 8": partial(layer_norm, 96, y=(0.05, -3), narrow=True),
    "softmax": partial(softmax, 197, (2**-15, ZERO)),
    "fine softmax": partial(softmax, 1000, (3e-7, ZERO), scale=1e-4),
    "long softmax": partial(softmax, 8000, (2**-15, ZERO)),
    "softmax to 8": partial(softmax, 30, (2**-8, -128)),
    "softmax from 8": lambda: Layer("Softmax", (codes(5, 33), 0.05, 3), y=(2**-15, ZERO)),
    "log softmax": partial(softmax, 1000, (4e-4, ZERO), "LogSoftmax"),
    "log softmax of 8": lambda: Layer("LogSoftmax", (codes(5, 10), 0.05, 3), y=(0.06, 127)),
}
