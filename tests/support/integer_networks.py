"""Seeded QDQ networks of every kind of layer that `lower` has an integer form for."""

import numpy as np
from onnx import helper

import quantir
from tests.support.models import make_model

f32 = np.float32
KINDS = (
    "conv", "conv", "transposed", "normalized", "add", "add", "mul", "mean", "average_pool",
    "max_pool", "concat", "pad", "resize", "clamp", "function", "softmax", "dense", "attend",
    "move", "requantize",
)  # fmt: skip
MORE_KINDS = ("layer_norm", "instance_norm", "log_softmax", "affine", "masked")


class IntegerNetwork:
    """Random layers on a small image, each of whose results is an output.

    It is built twice from one seed: in floats to find the ranges, and then with those. Binary
    scales put many values on ties. Extreme ones are far from the ranges, in either direction.
    Each layer's codes have one of the `bits`, and those of 16 are symmetric.
    """

    def __init__(self, seed, kinds=None, scales=None, spatial=None, bits=(8,)):
        self.seed, self.kinds, self.bits = seed, kinds, bits
        self.scales = scales or ("random", "binary", "extreme")[seed % 3]
        self.spatial = spatial or (1 if seed % 7 == 6 else 2)
        self.values = None
        self.values = quantir.load(self.build()).run(self.inputs)
        self.model = self.build()

    def build(self):
        self.rng, self.nodes, self.stored = np.random.default_rng(self.seed), [], {}
        self.codes, self.scale, self.shape, self.outputs = {}, {}, {}, []
        self.dtype = self.choose(np.int8, np.uint8)
        self.widths = np.random.default_rng([self.seed, 16])
        shape = self.choose(1, 1, 2), *self.integers(1, 9, 1), *self.integers(3, 10, self.spatial)
        self.inputs = {"x": self.rng.normal(size=shape).astype(f32)}
        x = self.layer("x")
        for kind in self.kinds or self.rng.choice(KINDS, 5):
            x = getattr(self, kind)(x, self.shape[x])
        return self.so_far(self.outputs)

    def so_far(self, outputs):
        return make_model(self.nodes, self.inputs, outputs, self.stored, opset=21)

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def integers(self, low, high, count):
        return self.rng.integers(low, high, count).tolist()

    def node(self, op_type, *inputs, name=None, **attributes):
        name = name or f"{op_type}{sum(not n.name.endswith(('_q', '_dq')) for n in self.nodes)}"
        names = [x if isinstance(x, str) else self.store(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def store(self, array):
        self.stored[name := f"k{len(self.stored)}"] = np.asarray(array)
        return name

    def rounded(self, scale):
        return f32(2 ** np.round(np.log2(scale)) if self.scales == "binary" else scale)

    def layer(self, real, like=None):
        """Quantizes and dequantizes, with the parameters of the layer `like` if that is given."""
        name, extreme = f"{real}_dq", 2.0 ** self.rng.integers(-6, 7)
        symmetric = self.rng.random() < 0.2
        if self.values is None:
            self.node("Identity", real, name=name)
            self.scale[name] = f32(1)
        else:
            low, high = min(self.values[name].min(), 0), max(self.values[name].max(), 1e-3)
            scale = self.rounded((high - low) / 255 * (extreme if self.scales == "extreme" else 1))
            zero = 128 if symmetric else np.clip(np.round(-low / (high - low) * 255), 0, 255)
            zero_point = self.dtype(zero + np.iinfo(self.dtype).min)
            if self.widths.choice(self.bits) == 16:
                scale = self.rounded(scale * max(-low, high) / (high - low) / 128.5)
                zero_point = np.int16(0) if self.dtype == np.int8 else np.uint16(32768)
            self.codes[name] = self.codes[like] if like else (scale, zero_point)
            self.scale[name] = self.codes[name][0]
            codes = self.node("QuantizeLinear", real, *self.codes[name], name=f"{real}_q")
            self.node("DequantizeLinear", codes, *self.codes[name], name=name)
        self.outputs.append(name)
        known = self.values and self.values[name]
        graph = None if self.values else quantir.from_onnx(self.so_far([name]))
        self.shape[name] = known.shape if self.values else graph.outputs[0].shape
        return name

    def weights(self, shape, axis, terms):
        """Their name and scales, which are by channel or not."""
        codes = self.rng.integers(-127, 128, shape, np.int8)
        count = self.choose((), shape[axis])
        scale = self.rounded(self.rng.uniform(0.5, 2, count) / 70 / terms**0.5)
        zero_point = np.zeros(count, np.int8)
        if self.rng.random() < 0.2:
            codes, zero_point = (x.view(np.uint8) ^ 128 for x in (codes, zero_point))
        name = f"w{len(self.outputs)}_dq"
        return self.node("DequantizeLinear", codes, scale, zero_point, name=name, axis=axis), scale

    def bias(self, x, scale, filters):
        real = self.rng.normal(size=filters).astype(f32) / 4
        if self.choose(False, True) or self.values is None:
            return real
        unit = np.broadcast_to(self.scale[x] * scale, filters)
        codes = np.clip(np.round(real / unit), -(2**20), 2**20).astype(np.int32)
        name = f"b{len(self.outputs)}_dq"
        return self.node("DequantizeLinear", codes, unit, name=name, axis=0)

    def window(self, sizes, dilate=False):
        kernel = [min(k, n) for k, n in zip(self.integers(1, 4, len(sizes)), sizes, strict=True)]
        window = {"kernel_shape": kernel, "strides": self.integers(1, 3, len(sizes))}
        if dilate and min(sizes) > 4 and self.choose(False, True):
            window["dilations"] = self.integers(1, 3, len(sizes))
        if "dilations" not in window and self.rng.random() < 0.3:
            pairs = zip(window["strides"], kernel, strict=True)
            return window | {"auto_pad": "SAME_UPPER", "strides": [min(each) for each in pairs]}
        return window | {"pads": [int(self.rng.integers(k)) for k in kernel * 2]}

    def convolved(self, x, shape):
        group = self.choose(1, 1, shape[1], 2 if shape[1] % 2 == 0 else 1)
        filters, window = group * self.choose(1, 1, 2, 3), self.window(shape[2:], dilate=True)
        sizes = filters, shape[1] // group, *window["kernel_shape"]
        w, scale = self.weights(sizes, 0, np.prod(sizes[1:]))
        bias = self.bias(x, scale, filters)
        return self.node("Conv", x, w, *[bias] * self.choose(0, 1), group=group, **window), filters

    def conv(self, x, shape):
        y, _ = self.convolved(x, shape)
        return self.layer(self.node("Relu", y) if self.choose(False, True) else y)

    def normalized(self, x, shape):
        y, filters = self.convolved(x, shape)
        gain, offset, mean, variance = self.rng.uniform(0.3, 1.5, (4, filters)).astype(f32)
        gain[0] *= -1
        return self.layer(self.node("BatchNormalization", y, gain, offset, mean, variance))

    def transposed(self, x, shape):
        kernel, strides = (self.integers(1, n, self.spatial) for n in (4, 3))
        filters = self.choose(1, 3)
        w, scale = self.weights((shape[1], filters, *kernel), 1, shape[1] * np.prod(kernel))
        pads = [int(self.rng.integers((k + 1) // 2)) for k in kernel * 2]
        bias = self.bias(x, scale, filters)
        return self.layer(self.node("ConvTranspose", x, w, bias, strides=strides, pads=pads))

    def other(self, x, shape):
        """An operand that broadcasts: an earlier layer, the mean, or a stored one."""
        way = self.choose("earlier", "mean", "stored")
        if way == "earlier":
            return self.choose(*(name for name in self.outputs if self.shape[name] == shape))
        if way == "mean":
            return self.layer(self.node("GlobalAveragePool", x))
        sizes = self.choose((), shape[-1:], (shape[1], *[1] * self.spatial))
        codes, name = (
            self.rng.integers(0, 127, sizes).astype(self.dtype),
            f"c{len(self.outputs)}_dq",
        )
        return self.node("DequantizeLinear", codes, self.rounded(0.02), self.dtype(50), name=name)

    def add(self, x, shape):
        operands = [x, self.other(x, shape)][:: self.choose(1, -1)]
        return self.layer(self.node(self.choose("Add", "Add", "Sub"), *operands))

    def mul(self, x, shape):
        return self.layer(self.node("Mul", x, self.other(x, shape)))

    def mean(self, x, shape):
        axes = self.choose([1], [-1], list(range(2, len(shape))))
        return self.layer(self.node(self.choose("ReduceMean", "ReduceSum"), x, np.array(axes)))

    def average_pool(self, x, shape):
        window = self.window(shape[2:])
        window |= {"ceil_mode": self.choose(0, 0, 1)} if "pads" in window else {}
        y = self.node("AveragePool", x, count_include_pad=self.choose(0, 1), **window)
        return self.layer(y, self.choose(x, None))

    def max_pool(self, x, shape):
        window = self.window(shape[2:])
        window |= {"ceil_mode": self.choose(0, 1)} if "pads" in window else {}
        return self.layer(self.node("MaxPool", x, **window), self.choose(x, None))

    def concat(self, x, shape):
        other = self.layer(self.node("Tanh", x))
        parts = [x, other, x][: self.choose(2, 3)]
        return self.layer(
            self.node("Concat", *parts, axis=self.choose(1, -1)), self.choose(x, None)
        )

    def pad(self, x, shape):
        mode = self.choose("constant", "constant", "reflect", "edge")
        ends = [[0, 0, *(min(self.choose(0, 1, 2), n - 1) for n in shape[2:])] for _ in "ab"]
        fill = [f32(0.4)] * (self.choose(0, 1) and mode == "constant")
        return self.layer(
            self.node("Pad", x, np.ravel(ends), *fill, mode=mode), self.choose(x, None)
        )

    def resize(self, x, shape):
        sizes = [*shape[:2], *(self.choose(2 * n, n + 3, max(n - 1, 2)) for n in shape[2:])]
        y = self.node(
            "Resize", x, "", "", np.array(sizes), mode=self.choose("nearest", "linear"),
            nearest_mode=self.choose("floor", "round_prefer_floor"),
            coordinate_transformation_mode=self.choose("half_pixel", "asymmetric", "align_corners"),
        )  # fmt: skip
        return self.layer(y, self.choose(x, None))

    def clamp(self, x, shape):
        return self.layer(self.node("Clip", x, f32(-0.3), f32(0.9)), self.choose(x, None))

    def function(self, x, shape):
        y = self.node(self.choose("Sigmoid", "HardSwish", "LeakyRelu", "Gelu", "Softplus"), x)
        return self.layer(self.node("Mul", x, y) if self.choose(False, True) else y)

    def softmax(self, x, shape):
        y = self.node("Softmax", x, axis=self.choose(1, -1))
        self.codes["shares"] = f32(1 / 256), self.dtype(np.iinfo(self.dtype).min)
        return self.layer(y, self.choose("shares", None))

    def dense(self, x, shape):
        flat, filters = self.choose(False, True), self.choose(1, 4, 7)
        depth = int(np.prod(shape[1:])) if flat else shape[-1]
        w, scale = self.weights((depth, filters), 1, depth)
        bias = self.bias(x, scale, filters)
        if not flat:
            return self.layer(self.node("Add", self.node("MatMul", x, w), bias))
        y = self.layer(self.node("Gemm", self.node("Flatten", x), w, bias))
        return self.layer(self.node("Reshape", y, np.array([0, -1, *[1] * self.spatial])), y)

    def attend(self, x, shape):
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        keys = self.layer(self.node("Transpose", self.function(x, shape), perm=order))
        return self.layer(self.node("MatMul", x, keys))

    def move(self, x, shape):
        if self.choose(False, True):
            y = self.node("Transpose", x, perm=[0, *(1 + self.rng.permutation(len(shape) - 1))])
        else:
            start, end, step = self.choose((0, 99, 2), (-1, -99, -1), (-2, 99, 1))
            y = self.node(
                "Slice", x, *(np.array([n]) for n in (start, end, self.choose(1, -1), step))
            )
        return self.layer(y, self.choose(x, None))

    def requantize(self, x, shape):
        return self.layer(self.node("Identity", x))

    def layer_norm(self, x, shape):
        gain, bias = self.rng.normal(size=(2, shape[-1])).astype(f32)
        return self.layer(self.node("LayerNormalization", x, gain, bias))

    def instance_norm(self, x, shape):
        gain, bias = self.rng.normal(size=(2, shape[1])).astype(f32)
        y = self.node("InstanceNormalization", x, gain, bias)
        return self.layer(self.node("Relu", y) if self.choose(False, True) else y)

    def log_softmax(self, x, shape):
        return self.layer(self.node("LogSoftmax", x, axis=self.choose(1, -1)))

    def affine(self, x, shape):
        gain, offset, mean, variance = self.rng.uniform(0.3, 1.5, (4, shape[1])).astype(f32)
        return self.layer(self.node("BatchNormalization", x, -gain, offset, mean, variance))

    def masked(self, x, shape):
        other = self.other(x, shape)
        if self.choose(False, True):
            return self.layer(self.node(self.choose("Min", "Max"), x, other))
        return self.layer(self.node("Where", self.rng.random(shape[-1]) < 0.5, x, other))
