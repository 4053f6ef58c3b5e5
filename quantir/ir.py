"""The typed IR, and the tools to write a pass or a back end on it. See docs/writing-a-pass.md."""

from collections.abc import Callable, Iterator

from quantir.runtime import primitives
from quantir.runtime.errors import InputError
from quantir.runtime.ir import rewriting
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import bit_width
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.patterns import (
    Match,
    NoMatchError,
    Pattern,
    Rule,
    constant,
    operation,
    rule,
    scalar,
)
from quantir.runtime.ir.primitive import Accuracy, Primitive, Trait
from quantir.runtime.ir.types import TensorType
from quantir.runtime.ir.uses import Uses
from quantir.runtime.ir.verifier import verify
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.decomposition import decompose
from quantir.runtime.passes.partitioning import partition
from quantir.runtime.passes.qdq.quantized import Quantized, quantized

__all__ = [
    "Accuracy",
    "Builder",
    "Graph",
    "Match",
    "NoMatchError",
    "Op",
    "Origin",
    "Pattern",
    "Primitive",
    "Quantized",
    "Rule",
    "TensorType",
    "Trait",
    "Uses",
    "Value",
    "bit_width",
    "constant",
    "decompose",
    "match",
    "operation",
    "partition",
    "primitives",
    "quantized",
    "rewrite",
    "rule",
    "scalar",
    "verify",
]


def match(graph: Graph, pattern: Pattern) -> list[Match]:
    """Every match, in the order of their last operations, those of nested graphs included."""
    _check(graph, Graph, "a graph from quantir.from_onnx")
    _check(pattern, Pattern, "a pattern, such as primitives.ADD()")
    return list(_matches(graph, pattern))


def _check(given: object, kind: type, expected: str) -> None:
    if not isinstance(given, kind):
        raise InputError(f"expected {expected}, not {type(given).__name__}")


def _matches(graph: Graph, pattern: Pattern) -> Iterator[Match]:
    uses = Uses(graph)
    for op in graph.ops:
        for nested in op.subgraphs().values():
            yield from _matches(nested, pattern)
        if found := pattern.match(op, uses):
            yield found


def rewrite(
    graph: Graph,
    *rules: rewriting.Rewrite,
    missed: Callable[[Origin | None, str], object] | None = None,
) -> Graph:
    """A new, verified graph, in which each operation has met the first rule that accepts it.

    A rule's action takes a `Builder` and the match, and gives what replaces the results of the
    match's last operation. That inherits their tensor names. What is then unused is removed.
    `missed` is told the node and the reason wherever a rule fitted, but declined.
    """
    _check(graph, Graph, "a graph from quantir.from_onnx")
    for each in rules:
        _check(each, Rule, "each rule as an argument of its own, made with @rule(pattern)")
    rewritten = rewriting.rewrite(graph, rules, missed=missed)
    verify(rewritten)
    return remove_dead_code(rewritten)
