"""Models and dumps for the tests of the pages."""

import numpy as np
import onnx
from onnx import helper

import quantir
from tests.support.models import make_model

MARKUP = '</script><img src="x">&amp;$title'


def convolutions(channels=144, layers=2):
    """Depthwise layers with a scale for each channel. Gives the model, inputs and scales."""
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.001, 0.002, channels).astype(np.float32)
    stored = {
        "w": rng.integers(-100, 100, (channels, 1, 3, 3), np.int8),
        "w_scale": scales,
        "w_zero": np.int8(0),
        "scale": np.float32(0.02),
        "zero": np.uint8(128),
    }
    nodes = [
        helper.make_node(
            "QLinearConv",
            [f"t{n}", "scale", "zero", "w", "w_scale", "w_zero", "scale", "zero"],
            [f"t{n + 1}"],
            f"/layer.{n}/{'query' if n % 2 == 0 else 'key'}",
            group=channels,
            pads=[1] * 4,
            strides=[2, 2] if n == 0 else [1, 1],
        )
        for n in range(layers)
    ]
    inputs = {"t0": rng.integers(0, 256, (1, channels, 10, 12), np.uint8)}
    return make_model(nodes, inputs, [f"t{layers}"], stored), inputs, scales


def broken_chip(tensor="t1", store=lambda x: x, layers=4):
    """Saves a dump in which channel 3 of a tensor is wrong. Gives it, and the command."""
    model, inputs, _ = convolutions(layers=layers)
    dump = {name: x.copy() for name, x in quantir.load(model).dump(inputs).items()}
    dump[tensor][:, 3] ^= 16
    dump = {name: store(x) for name, x in dump.items() if name[0] == "t" and name != "t0"}
    onnx.save(model, "net.onnx")
    np.savez("inputs.npz", **inputs)
    np.savez("chip.npz", **dump)
    return dump, ["compare", "net.onnx", "inputs.npz", "--against", "chip.npz"]


def channels_last(x):
    return np.moveaxis(x, 1, -1)


def dynamic_product(columns=384):
    """As ONNX Runtime's dynamic quantizer writes it. Gives the model and the weights' scales."""
    scales = np.linspace(0.01, 0.02, columns, dtype=np.float32)
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["codes", "scale", "zero"]),
        helper.make_node("Mul", ["scale", "w_scale"], ["both"], "scales_mul"),
        helper.make_node("MatMulInteger", ["codes", "w", "zero"], ["sums"]),
        helper.make_node("Cast", ["sums"], ["floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", ["floats", "both"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["y"]),
    ]
    stored = {"w": np.ones((4, columns), np.int8), "w_scale": scales, "bias": -scales}
    return make_model(nodes, {"x": np.ones((2, 4), np.float32)}, ["y"], stored), scales
