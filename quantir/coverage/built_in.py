"""The targets "tflite", "tosa" and "relax": their writers' own choices, without the file."""

from collections.abc import Mapping

from quantir.coverage.placement import Compiler, Verdict, float_work
from quantir.importer.pipeline import optimize
from quantir.legalizing.narrowing import NARROWED, WIDENED
from quantir.legalizing.selection import INSTRUCTION, Selection, node_of
from quantir.lowering.lower import lower
from quantir.relax import export as relax
from quantir.runtime.ir.graph import Graph, Origin
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.tflite import selection as tflite
from quantir.tosa import export as tosa


def _verdict(graph: Graph, selection: Selection, not_lowered: Mapping[Origin, str]) -> Verdict:
    floats = {**not_lowered, **selection.in_floats}
    floats = {node: reason for node, reason in floats.items() if node not in selection.refused}
    refused, in_floats = (
        {op: reasons[node_of(op)] for op in graph.walk() if node_of(op) in reasons}
        for reasons in (selection.refused, floats)
    )
    # A writer refuses a node as a whole. At fault is the first work that it has left unwritten.
    written = INSTRUCTION, NARROWED, WIDENED
    left = [op for op in selection.graph.ops if op.primitive not in written]
    at_fault: dict[Origin, str] = {}
    for op in (*sorted(left, key=lambda op: Trait.MOVES in op.primitive.traits), *refused):
        at_fault.setdefault(node_of(op), op.primitive.name)
    return Verdict(refused, in_floats, {op: (at_fault[node_of(op)],) for op in refused})


def _for_tflite(written: Graph, rounding: str | None) -> tuple[Graph, Verdict]:
    graph = lower(written, layout="nhwc")
    return graph, _verdict(graph, tflite.select(graph), graph.floats)


def _for_tosa(written: Graph, rounding: str | None) -> tuple[Graph, Verdict]:
    graph = lower(written, rounding=rounding or "single", layout="nhwc")
    return graph, _verdict(graph, tosa.select(graph), graph.floats)


def _for_relax(written: Graph, rounding: str | None) -> tuple[Graph, Verdict]:
    """Relax takes the model's own arithmetic, so only a rounding asks for `lower`."""
    if rounding:
        lowered = lower(written, rounding=rounding)
        return lowered, _verdict(lowered, relax.select(lowered), lowered.floats)
    graph = remove_dead_code(optimize(written).graph)
    verdict = _verdict(graph, relax.select(graph), {})
    for op in graph.walk():
        if op not in verdict.refused and (reason := float_work(op)):
            verdict.in_floats.setdefault(op, reason)
    return graph, verdict


TFLITE: Compiler = Compiler(_for_tflite, "double")
TOSA: Compiler = Compiler(_for_tosa)
RELAX: Compiler = Compiler(_for_relax)
