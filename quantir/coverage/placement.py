"""Divides a graph between a target and the host."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from quantir.coverage.multiply_adds import Unknown, multiply_adds
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import is_float
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.passes.partitioning import count_regions


@dataclass(frozen=True)
class Verdict:
    """What a target says of a graph's operations, those of nested graphs included."""

    refused: dict[Op, str]
    """Why it does not take an operation. It takes all the others."""
    in_floats: dict[Op, str] = field(default_factory=dict)
    """Why it runs an operation in floats although it takes it."""
    lacks: dict[Op, tuple[str, ...]] = field(default_factory=dict)
    """For a refused operation: the primitive at fault, then the keys of the limits in the way."""
    parts: dict[Value, Graph] = field(default_factory=dict)
    """By its first result, what stands for an operation that is taken only decomposed."""


@dataclass(frozen=True)
class Compiler:
    """A target that starts from the graph as written, and judges its own form of it."""

    compile: Callable[[Graph, str | None], tuple[Graph, Verdict]]
    """It is given the rounding, if one was asked for."""
    rounding: str | None = None
    """Set if it has only one."""


@dataclass(frozen=True)
class PlacedNode:
    """The operations of one node that a verdict names. The node may have others."""

    node: str
    operator: str
    reasons: list[str]
    multiply_adds: int | None
    """None if they are unknown."""


@dataclass(frozen=True)
class Gap:
    """The operations of one model that stay on the host for want of one thing. See `Next`."""

    primitive: str
    lacks: list[str]
    reasons: list[str]
    operations: int
    multiply_adds: int
    uncounted: int
    regions_joined: int


@dataclass(frozen=True)
class Placement:
    host: list[PlacedNode]
    """The nodes that stay on the host, wholly or in part."""
    in_floats: list[PlacedNode]
    """The nodes that the target takes, but says that it runs in floats."""
    regions: int
    """How many regions `partition` cuts for the target."""
    multiply_adds: int | None
    """Of the whole model. None if any are unknown."""
    host_multiply_adds: int | None
    host_share: float | None
    """The host's part of the multiply-adds, from 0 to 1."""
    open_dimensions: list[str]
    """The dimensions that need a size before the multiply-adds can be counted."""
    uncounted: list[str]
    """What else keeps them from being counted."""
    both_branches: bool
    """Whether the counts add up both branches of an If, of which a run takes one."""
    gaps: list[Gap]
    on_target: dict[str, int]
    """By operator, how many nodes the target takes wholly."""


def float_work(op: Op) -> str | None:
    """Says so if it computes in floats. Moving, quantizing and dequantizing them do not count."""
    converts = op.primitive in (p.QUANTIZE, p.QUANTIZE_AWAY, p.DEQUANTIZE)
    if converts or Trait.MOVES in op.primitive.traits:
        return None
    dtype = next((x.dtype for x in (*op.inputs[:1], *op.outputs) if is_float(x.dtype)), None)
    return None if dtype is None else f"{op.primitive.name} computes in {dtype}"


def refusals(graph: Graph, refused: Mapping[Op, str]) -> dict[Op, str]:
    """With the operations around those refused: a region would take its nested graphs along."""
    found = dict(refused)
    for op in graph.walk():
        if any(inner in refused for nested in op.subgraphs().values() for inner in nested.walk()):
            found.setdefault(op, "a part of its body stays on the host")
    return found


def place(graph: Graph, verdict: Verdict) -> Placement:
    """`graph` has no dead code."""
    counts, refused = multiply_adds(graph), refusals(graph, verdict.refused)
    regions = count_regions(graph, lambda op: op not in refused)

    def total(ops: Iterable[Op]) -> int | None:
        parts = [counts.get(op, 0) for op in ops]
        known = [part for part in parts if isinstance(part, int)]
        return sum(known) if known == parts else None

    def by_node(reasons: Mapping[Op, str]) -> list[PlacedNode]:
        nodes: dict[Origin | Op, list[Op]] = {}
        for op in filter(reasons.__contains__, graph.walk()):
            nodes.setdefault(op.origin or op, []).append(op)
        return [
            PlacedNode(*_names(ops[0]), list(dict.fromkeys(reasons[op] for op in ops)), total(ops))
            for ops in nodes.values()
        ]

    whole, on_host = total(counts), total(refused)
    unknowns = [count for count in counts.values() if isinstance(count, Unknown)]
    forks = (op for op in graph.walk() if op.primitive is p.IF and op["condition"].constant is None)
    on_host_too = set(map(_names, refused))
    taken = [node for node in dict.fromkeys(map(_names, graph.walk())) if node not in on_host_too]
    return Placement(
        host=by_node(refused),
        in_floats=by_node(verdict.in_floats),
        regions=regions,
        multiply_adds=whole,
        host_multiply_adds=on_host,
        host_share=None if whole is None or on_host is None else on_host / (whole or 1),
        open_dimensions=sorted({name for each in unknowns for name in each.dimensions}),
        uncounted=list(dict.fromkeys(each.reason for each in unknowns if not each.dimensions)),
        both_branches=any(total(g.walk()) != 0 for op in forks for g in op.subgraphs().values()),
        gaps=list(_gaps(graph, verdict, counts, regions)),
        on_target=dict(Counter(operator for _, operator in taken).most_common()),
    )


def _gaps(
    graph: Graph, verdict: Verdict, counts: Mapping[Op, int | Unknown], regions: int
) -> Iterator[Gap]:
    groups: dict[tuple[str, ...], list[Op]] = {}
    for op in filter(verdict.refused.__contains__, graph.walk()):
        groups.setdefault(verdict.lacks.get(op, (op.primitive.name,)), []).append(op)

    def regions_with(built: set[Op]) -> int:
        rest = refusals(graph, {op: why for op, why in verdict.refused.items() if op not in built})
        return count_regions(graph, lambda op: op not in rest)

    for (primitive, *lacks), ops in groups.items():
        work = [counts.get(op, 0) for op in ops]
        yield Gap(
            primitive,
            lacks,
            reasons=list(dict.fromkeys(verdict.refused[op] for op in ops)),
            operations=len(ops),
            multiply_adds=sum(each for each in work if isinstance(each, int)),
            uncounted=sum(isinstance(each, Unknown) for each in work),
            regions_joined=max(regions - regions_with(set(ops)), 0),
        )


def _names(op: Op) -> tuple[str, str]:
    """Of the node and its operator. A graph that was built by hand has neither."""
    tensor = next((x.name for x in (*op.outputs, *op.inputs) if x.name), "")
    origin = op.origin or Origin(op.primitive.name, output=tensor)
    return origin.name or origin.output, origin.operator


def percentage(share: float | None) -> str:
    """Rounding must not turn some into none, or most into all."""
    if share is None:
        return "unknown"
    text = f"{share:.1%}"
    return {"0.0%": "under 0.1%", "100.0%": "over 99.9%"}.get(text, text) if 0 < share < 1 else text
