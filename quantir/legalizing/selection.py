"""The loop that drives a writer: spell what it has, legalize or decompose the rest, or refuse."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from quantir import InputError, UnsupportedError, ir
from quantir.ir import primitives as p
from quantir.legalizing import loops
from quantir.legalizing.floats import INTEGER_PRODUCTS, InFloats
from quantir.legalizing.narrowing import NARROWED, WIDENED, int32_edges, narrow
from quantir.runtime.ir.dtypes import Array, DType
from quantir.runtime.ir.types import static_shape
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying, run_passes, until_stable

_LISTED = 5


@dataclass(frozen=True, eq=False)
class Instruction:
    """One of a back end's own operators."""

    operator: str
    result: ir.TensorType
    options: Mapping[str, Any] = field(default_factory=dict)


def _result(*operands: ir.Value, instruction: Instruction) -> ir.TensorType:
    return instruction.result


def _not_run(*arrays: Array, instruction: Instruction) -> NoReturn:
    raise UnsupportedError(f"{instruction.operator} runs only in its back end")


INSTRUCTION = ir.Primitive("instruction", _result, _not_run, foldable=False)
"""All of them are this one primitive, so that choosing them is a rewrite."""


@dataclass(frozen=True)
class Backend:
    name: str
    dtypes: Collection[DType]
    """What its tensors can hold. int64 is narrowed."""
    rules: Sequence[ir.Rule[Any]]
    """Those that emit instructions, and then those that legalize. They are applied in rounds."""
    stages: Sequence[Sequence[ir.Rule[Any]]] = ()
    """Rules for whole layers. Each stage is applied once, before the rounds take those apart."""


@dataclass
class Selection:
    """`graph` holds only what the back end takes, unless something is `refused`."""

    name: str
    """Of the back end."""
    graph: ir.Graph
    refused: dict[ir.Origin, str] = field(default_factory=dict)
    in_floats: dict[ir.Origin, str] = field(default_factory=dict)
    """The nodes that quantir computes in integers and the back end in floats."""
    unchecked: dict[ir.Origin, str] = field(default_factory=dict)
    """The faults in an input that quantir reports and the back end does not."""

    def check(self) -> None:
        if self.refused:
            heading = f"the model cannot be written as {self.name}:"
            raise UnsupportedError(heading, *self._listed(self.refused))

    def warn(self) -> None:
        if self.in_floats:
            lines = ["in the file these compute in floats:", *self._listed(self.in_floats)]
            warnings.warn("\n  ".join(lines), RuntimeWarning, stacklevel=3)

    def _listed(self, reasons: Mapping[ir.Origin, str]) -> list[str]:
        lines = [f"{origin}: {reason}" for origin, reason in reasons.items()]
        command = f"quantir coverage --target {self.name.lower()}"
        more = f"and {len(lines) - _LISTED} more, which '{command}' lists"
        return lines[:_LISTED] + [more] * (len(lines) > _LISTED)


def node_of(op: ir.Op) -> ir.Origin:
    return op.origin or ir.Origin("graph")


def legalize(graph: ir.Graph, *rules: ir.Rule[Any]) -> ir.Graph:
    """As `ir.rewrite`, but again and again until no rule applies."""
    return until_stable(applying(*rules), remove_dead_code)(graph)


def select(graph: ir.Graph, backend: Backend) -> Selection:
    """Says a graph of fixed sizes in the back end's instructions, as far as its rules can."""
    _check_edges(graph, backend)
    found = Selection(backend.name, loops.unroll_loops(graph))
    found.refused = _unfit(found.graph, backend)
    if found.refused:
        return found
    declined: dict[ir.Origin | None, str] = {}  # by the stages
    refusals: dict[ir.Origin | None, str] = {}  # by the last round

    @ir.rule(p.CHECK("x"))
    def drop_check(b: ir.Builder, match: ir.Match) -> ir.Value:
        found.unchecked[node_of(match.root)] = match.root.attributes["message"]
        return match["x"]

    def listed(rules: Sequence[ir.Rule[Any]]) -> list[ir.Rule[Any]]:
        return [_listing(x, found, declined) if isinstance(x, InFloats) else x for x in rules]

    def one_round(graph: ir.Graph) -> ir.Graph:
        refusals.clear()
        rules = _fold, _leave_open_sizes, narrow, *listed(backend.rules), drop_check, _decompose
        return applying(*rules, missed=refusals.setdefault)(graph)

    passes = [int32_edges, applying(drop_check), remove_dead_code]
    for stage in backend.stages:
        passes += [applying(*listed(stage), missed=declined.__setitem__), remove_dead_code]
    found.graph = run_passes(found.graph, [*passes, until_stable(one_round, remove_dead_code)])
    found.refused = _unfit(found.graph, backend)
    for op in found.graph.ops:
        if op.primitive not in (INSTRUCTION, WIDENED):  # whose reader is at fault
            lacking = f"no {backend.name} operator is written for this {op.primitive}"
            found.refused.setdefault(node_of(op), refusals.get(op.origin, lacking))
    return found


def _check_edges(graph: ir.Graph, backend: Backend) -> None:
    for value in graph.inputs:
        if static_shape(value.shape) is None:
            raise InputError(
                f"{backend.name} needs fixed sizes, and input '{value.name}' is {value.type}:"
                " give shapes= or --dim NAME=N"
            )
    names = (*(value.name for value in graph.inputs), *graph.output_names)
    for name, value in zip(names, (*graph.inputs, *graph.outputs), strict=True):
        if value.dtype not in (*backend.dtypes, np.int64):
            raise UnsupportedError(
                f"'{name}' is {value.type}, in which {backend.name} does not compute"
            )
        stored = value.constant if value.dtype == np.int64 else None
        if stored is not None and (stored != stored.astype(np.int32)).any():
            raise UnsupportedError(f"'{name}' holds numbers that do not fit int32")
        if 0 in (value.shape or ()):
            raise UnsupportedError(f"'{name}' is empty, which no tensor in {backend.name} can be")


def _unfit(graph: ir.Graph, backend: Backend) -> dict[ir.Origin, str]:
    """The nodes that no rule can help. Past a branch or a loop the sizes are open, too."""
    reasons: dict[ir.Origin | None, str] = {}
    if nesting := [op for op in graph.ops if op.subgraphs()]:
        applying(*loops.RULES, missed=reasons.__setitem__)(graph)
        default = "branches are not written: shapes= or --dim may decide them at import"
        return {node_of(op): reasons.get(op.origin, default) for op in nesting}

    def reason(value: ir.Value) -> str | None:
        if (shape := static_shape(value.shape)) is None:
            return "its sizes are known only at run time"
        if 0 in shape:
            return f"{backend.name} computes no empty tensors"
        if value.dtype.kind == "f" and value.dtype not in backend.dtypes:
            return f"{backend.name} does not compute in {value.dtype}"
        return None

    computed = (
        (op, v) for op in graph.ops for v in (*op.inputs, *op.outputs) if v.constant is None
    )
    return {node_of(op): found for op, value in computed if (found := reason(value))}


def _listing(
    rule: InFloats, found: Selection, declined: Mapping[ir.Origin | None, str]
) -> ir.Rule[ir.Value]:
    def action(b: ir.Builder, match: ir.Match) -> ir.Value | None:
        layer = next((op for op in match.ops if op.primitive in INTEGER_PRODUCTS), match.root)
        b.origin = node_of(layer)
        if result := rule.action(b, match):
            default = declined.get(layer.origin, f"{found.name} has no integer form of it")
            found.in_floats.setdefault(b.origin, declined.get(match.root.origin, default))
        return result

    return ir.Rule(rule.pattern, action)


@ir.rule(ir.operation())
def _fold(b: ir.Builder, match: ir.Match) -> list[ir.Value] | None:
    """The weights of float operators are stored as floats."""
    op = match.root
    if (shape := static_shape(op.output.shape)) and 0 in shape and len(op.outputs) == 1:
        return [b.constant(np.empty(shape, op.output.dtype))]
    arrays = [value.constant for value in op.inputs if value.constant is not None]
    kept = INSTRUCTION, WIDENED, NARROWED, p.BROADCAST, p.RANDOM
    if len(arrays) < len(op.inputs) or op.primitive in kept:
        return None
    with np.errstate(all="ignore"):
        results = op.primitive.compute(*arrays, **op.attributes)
    return [b.constant(x) for x in (results if isinstance(results, tuple) else [results])]


@ir.rule(ir.operation())
def _leave_open_sizes(b: ir.Builder, match: ir.Match) -> tuple[ir.Value, ...] | None:
    """A decomposition may have some inside. No later rule sees those."""
    op = match.root
    is_open = any(static_shape(value.shape) is None for value in (*op.inputs, *op.outputs))
    return op.outputs if is_open else None


@ir.rule(ir.operation())
def _decompose(b: ir.Builder, match: ir.Match) -> tuple[ir.Value, ...] | None:
    """Images keep their channels last, and no loop may come back."""
    op, first = match.root, len(b.ops)
    results = None if op.attribute("channels_last") else b.decompose(op, exact=False)
    return None if any(each.subgraphs() for each in b.ops[first:]) else results
