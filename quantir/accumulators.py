"""Names the int32 sums of integer products, which have no name in ONNX."""

from collections import Counter

from quantir.runtime import primitives as p
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.uses import needed_ops


def accumulators(graph: Graph) -> dict[str, dict[str, Value]]:
    """By each node's first output: its sums, as OUTPUT:accumulator, OUTPUT:accumulator2, ..."""
    found: dict[str, dict[str, Value]] = {}
    counts: Counter[str] = Counter()
    for op in needed_ops(graph.ops, graph.tensors.values()):
        if op.primitive in (p.MATMUL_INTEGER, p.CONV_INTEGER) and op.origin is not None:
            node, name = op.origin.output, None
            while name is None or name in graph.tensors:
                counts[node] += 1
                name = f"{node}:accumulator{counts[node] if counts[node] > 1 else ''}"
            found.setdefault(node, {})[name] = op.output
    return found


def every_tensor(graph: Graph) -> dict[str, Value]:
    """The ONNX tensors and the accumulators, by name."""
    sums = {name: v for named in accumulators(graph).values() for name, v in named.items()}
    return {**graph.tensors, **sums}
