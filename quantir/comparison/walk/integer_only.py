"""What is particular to comparing with a lowered graph."""

from collections.abc import Iterator

from quantir.comparison.bounds.lineage import Lineage, Trace
from quantir.lowering.lower import LoweredGraph
from quantir.runtime import primitives as p
from quantir.runtime.engine import Engine
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, Array
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.patterns import Match, operation, rule
from quantir.runtime.ir.rewriting import rewrite
from quantir.runtime.passes.qdq.operands import EITHER_WIDTH


def is_lowered(graph: Graph) -> bool:
    return isinstance(graph, LoweredGraph) or any(op.primitive is p.RESCALE for op in graph.walk())


def notes_on(graph: LoweredGraph, rounding: str) -> Iterator[str]:
    yield f"The golden values are those of the model lowered with {rounding} rounding."
    for nodes, what in (
        (graph.floats, "are left in floats, and judged as floats"),
        (graph.overflows, "could overflow 32 bits"),
    ):
        if nodes:
            origin, reason = next(iter(nodes.items()))
            yield f"Nodes that {what}: {len(nodes)}. The first is {origin}: {reason}."


def with_other_ties(trace: Trace, engine: Engine) -> tuple[Array, Trace] | None:
    """The tensor and its history if floats are quantized with the other of the two rules for ties.

    That step is the host's and not the chip's: ONNX rounds ties to even, and TFLite away from zero.
    """
    graph, arrays = trace.graph()
    if (other := rewrite(graph, [_swap_ties])) is graph:
        return None
    lineage = Lineage(dict(zip(other.inputs, arrays, strict=True)))
    lineage.record(other.ops)
    return engine.compile(other)(arrays)[0], lineage[other.outputs[0]]


@rule(operation([p.QUANTIZE, p.QUANTIZE_AWAY]))
def _swap_ties(b: Builder, match: Match) -> Value | None:
    op, blocks = match.root, match.root.attributes["blocks"]
    if op.primitive is p.QUANTIZE_AWAY:
        return b.emit(p.QUANTIZE, *op.inputs, blocks=blocks, saturate=True)
    if op["x"].dtype == FLOAT32 and op.output.dtype in EITHER_WIDTH:
        return b.emit(p.QUANTIZE_AWAY, *op.inputs, blocks=blocks)
    return None
