"""A back end in one page: a numpy "accelerator" takes a quantized network's convolutions, and
quantir runs the rest. Every accumulator and code is then held against the golden vectors.

    python examples/conv_accelerator.py MODEL.onnx [INPUTS.npz]
"""

import sys

import numpy as np

import quantir
from quantir import ir
from quantir.ir import primitives as p

LAYER = p.REQUANTIZE(p.CONV_INTEGER("x", w=ir.constant())).where(
    lambda match: match["x"].rank == 4, "the accelerator convolves only images"
)


def convolve(x, x_zero_point, w, w_zero_point, bias=0, *, window, group):
    """One matrix product for each position of the kernel, summed in 32 bits."""
    rows, columns = window.extents(x.shape[2:])
    margins = [(0, 0), (0, 0), (rows.before, rows.after), (columns.before, columns.after)]
    x = np.pad(x.astype(np.int32) - x_zero_point, margins)
    w = w.astype(np.int32) - w_zero_point.reshape(-1, 1, 1, 1)
    (down, across), sums = window.strides, 0
    for i, j in np.ndindex(window.kernel):
        pixels = x[:, :, i * window.dilations[0] :: down, j * window.dilations[1] :: across]
        pixels = pixels[:, :, : rows.outputs, : columns.outputs]
        filters = w[:, :, i, j].reshape(group, -1, w.shape[1])
        sums += filters @ pixels.reshape(len(x), group, w.shape[1], -1)
    sums = sums.reshape(len(x), len(w), rows.outputs, columns.outputs)
    return sums + np.asarray(bias, np.int32).reshape(-1, 1, 1)


def requantize(sums, x_scale, w_scale, y_scale, y_zero_point):
    codes = np.rint(sums.astype(np.float32) * ((x_scale * w_scale) / y_scale)) + y_zero_point
    limits = np.iinfo(y_zero_point.dtype)
    return np.clip(codes, limits.min, limits.max).astype(y_zero_point.dtype)


class Accelerator:
    """Keeps a trace of what it computes, under the names that the golden vectors use."""

    def __init__(self):
        self.trace = {}

    def compile(self, region):
        def run(*arrays):
            memory = dict(zip(region.inputs, arrays, strict=True))
            for op in region.ops:
                operands = {key: memory.get(v, v.constant) for key, v in op.operands.items()}
                if op.primitive is p.CONV_INTEGER:
                    unit, name = convolve, f"{op.origin.output}:accumulator"
                else:
                    unit, name = requantize, op.output.name
                memory[op.output] = unit(**operands, **op.attributes)
                if name:  # codes that a clamp follows are no tensor of the file's
                    self.trace[name] = memory[op.output]
            return [memory[value] for value in region.outputs]

        return run


def random_inputs(model):
    rng = np.random.default_rng(0)
    for info in model.inputs:
        sizes = [n if isinstance(n, int) else 224 if a else 1 for a, n in enumerate(info.shape)]
        values = rng.normal(size=sizes) if info.dtype.kind == "f" else rng.integers(256, size=sizes)
        yield info.name, values.astype(info.dtype)


def main(path, inputs_path=None):
    model = quantir.load(path)
    inputs = dict(np.load(inputs_path) if inputs_path else random_inputs(model))
    golden = model.dump(inputs)

    chip = Accelerator()
    graph = ir.partition(model.graph, LAYER, chip.compile)
    regions = [op.attributes["body"] for op in graph.walk() if op.primitive is p.REGION]
    if not regions:
        sys.exit("The model has no convolution that the accelerator can take.")
    layers = sum(len(ir.match(region, LAYER)) for region in regions)
    print(f"On the accelerator: {layers} convolutions in {len(regions)} regions.")

    outputs = quantir.load(graph).run(inputs)
    computed = chip.trace | outputs
    for name, array in computed.items():
        if not np.array_equal(array, golden[name]):
            sys.exit(f"'{name}' is the first tensor that differs from its golden vector.")
    print(f"All {len(computed)} tensors match the golden vectors.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
