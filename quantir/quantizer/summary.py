"""What quantizing did to a model: its size, what stayed in floats, and its error."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from quantir.array_files import flattened
from quantir.model import Model
from quantir.quantizer.data import Batch
from quantir.quantizer.network import Network, graphs_within, key, operator
from quantir.quantizer.plan import Plan
from quantir.quantizer.ranges import Ranges
from quantir.runtime.ir.dtypes import FLOAT64, is_float


@dataclass(frozen=True)
class FloatNode:
    name: str
    operator: str
    reason: str


@dataclass(frozen=True)
class Summary:
    float_bytes: int
    quantized_bytes: int
    quantized: Mapping[str, int]
    """How many nodes of each operator were quantized."""
    floats: Sequence[FloatNode]
    decibels: Mapping[str, float]
    """Each float output's signal-to-noise ratio. NaN if its shape changed or it is not finite."""
    batches: int
    """How many batches that was measured on."""
    ranges: Ranges

    def __str__(self) -> str:
        sizes = f"{_size(self.float_bytes)} -> {_size(self.quantized_bytes)}"
        lines = [f"Size: {sizes} ({self.quantized_bytes / self.float_bytes:.0%})"]
        lines.append(f"Quantized: {_counted(self.quantized)}")
        lines.append("Stayed in float:" if self.floats else "Stayed in float: nothing")
        by_reason: dict[str, Counter[str]] = defaultdict(Counter)
        for node in self.floats:
            by_reason[node.reason][node.operator] += 1
        lines += [f"  {_counted(counts)}: {reason}" for reason, counts in by_reason.items()]
        if self.decibels:
            batches = "1 batch" if self.batches == 1 else f"{self.batches} batches"
            lines.append(f"Signal-to-noise ratio on {batches} of the calibration data:")
        for name, ratio in self.decibels.items():
            text = "unknown" if math.isnan(ratio) else f"{ratio:.1f} dB"
            lines.append(f"  {name}: {text}")
        return "\n".join(lines)


def summarize(
    plan: Plan, result: onnx.ModelProto, ranges: Ranges, decibels: dict[str, float], batches: int
) -> Summary:
    nodes = plan.network.nodes
    quantized = Counter(operator(n) for n in nodes if key(n) in plan.steps or key(n) in plan.tables)
    floats = [
        FloatNode(node.name or key(node), operator(node), plan.floats[key(node)])
        for node in nodes
        if key(node) in plan.floats
    ]
    sizes = _bytes_with_external_data(plan.network), result.ByteSize()
    return Summary(*sizes, dict(quantized), floats, decibels, batches, ranges)


@np.errstate(all="ignore")
def signal_to_noise(original: Model, changed: Model, batches: Iterable[Batch]) -> dict[str, float]:
    signal: dict[str, float] = defaultdict(float)
    noise: dict[str, float] = defaultdict(float)
    for batch in batches:
        actual = flattened(changed.run(batch.inputs))
        for name, expected in flattened(original.run(batch.inputs)).items():
            if is_float(expected.dtype):
                wide = expected.astype(FLOAT64)
                comparable = name in actual and actual[name].shape == wide.shape
                signal[name] += np.square(wide).sum()
                noise[name] += np.square(actual[name] - wide).sum() if comparable else math.nan
    return {
        name: float(10 * np.log10(signal[name] / noise[name])) if noise[name] else math.inf
        for name in signal
    }


def _bytes_with_external_data(network: Network) -> int:
    proto = network.file.proto
    outside = sum(
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        for graph in graphs_within(proto.graph)
        for tensor in graph.initializer
        if tensor.data_location == onnx.TensorProto.EXTERNAL
    )
    return proto.ByteSize() + outside


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common())
