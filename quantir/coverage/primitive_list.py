"""Judges a graph by a list of primitives, each with the constraints under which it is taken."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantir.coverage.constraints import Constraint
from quantir.coverage.open_kernels import open_convolutions
from quantir.coverage.placement import Verdict, float_work
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.patterns import Match, operation, rule
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.ir.uses import Uses, needed_ops
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying, until_stable

LAYOUT = "channels_last"


@dataclass(frozen=True)
class PrimitiveList:
    alternatives: Mapping[Primitive, Sequence[Sequence[Constraint]]]
    """An operation must meet all the constraints of one of them."""
    open_kernels: Mapping[Primitive, Sequence[Constraint]]
    """Those of `conv_any_kernel` and `conv_integer_any_kernel`."""
    has_floats: bool = True
    """If not, only an alternative that names a float type takes float arithmetic."""

    def judge(self, graph: Graph) -> Verdict:
        verdict = Verdict({})
        self._judge(graph, Uses(graph), verdict)
        return verdict

    def _judge(self, graph: Graph, uses: Uses, verdict: Verdict) -> None:
        for op in graph.ops:
            for nested in op.subgraphs().values():
                self._judge(nested, Uses(nested), verdict)
            faults, name = self._faults(op, uses), op.primitive.name
            if faults == {}:
                if reason := float_work(op):
                    verdict.in_floats[op] = reason
            elif (failures := self._try_in_parts(op, uses, verdict)) is not None:
                why = f"{name}: {'; '.join(faults.values())}" if faults else ""
                verdict.refused[op] = (why or f"the target has no {name}") + failures
                verdict.lacks[op] = name, *(faults or ())
        for whole, ops in open_convolutions(graph, uses) if self.open_kernels else ():
            if (option := self.open_kernels.get(whole.primitive)) is None:
                continue
            faults, name = _broken(option, whole, uses), f"{whole.primitive.name}_any_kernel"
            for op in ops:
                if verdict.refused.pop(op, None) and faults:
                    verdict.refused[op] = f"{name}: {'; '.join(faults.values())}"
                    verdict.lacks[op] = name, *faults

    def _try_in_parts(self, op: Op, uses: Uses, verdict: Verdict) -> str | None:
        """None if all are taken. Otherwise what is worth adding to the reason."""
        # One step at a time, since the target may take a part that is itself composite.
        if (results := (b := Builder(op.origin)).decompose(op)) is None:
            return ""
        parts = Graph(op.inputs, needed_ops(b.ops, results), results)
        self._judge(parts, _InPlaceOf(op, parts, uses), inner := Verdict({}))
        if lacking := dict.fromkeys(x.primitive.name for x in parts.walk() if x in inner.refused):
            only_turns = op.attribute(LAYOUT)
            return "" if only_turns else f" (decomposed, it fails at {', '.join(lacking)})"
        verdict.parts.update({op.output: parts, **inner.parts})
        if inner.in_floats:
            verdict.in_floats[op] = f"{op.primitive.name} is decomposed into float arithmetic"
        return None

    def _faults(self, op: Op, uses: Uses) -> dict[str, str] | None:
        """Those of the nearest alternative, by their subject. None if there is no alternative."""
        tried = []
        for option in self.alternatives.get(op.primitive, ()):
            tried.append(faults := _broken(option, op, uses))
            if self.has_floats or any(each.names_a_float for each in option):
                continue
            if float_work(op) and not any(key.startswith("types") for key in faults):
                faults["types"] = "it computes in floats, and the entry names no float type"
        return min(tried, key=_distance, default=None)


def _broken(option: Sequence[Constraint], op: Op, uses: Uses) -> dict[str, str]:
    return {each.subject: text for each in option if (text := "; ".join(each.faults(op, uses)))}


def _distance(faults: Mapping[str, str]) -> tuple[bool, bool, int, list[tuple[str, str]]]:
    """Another layout or grouping is another kind of layer. The file's order decides nothing."""
    return LAYOUT in faults, "group" in faults, len(faults), sorted(faults.items())


class _InPlaceOf(Uses):
    """Of an operation's parts, which see what makes its operands and what reads its results."""

    def __init__(self, op: Op, parts: Graph, around: Uses) -> None:
        super().__init__(parts)
        self.producers |= around.producers
        self._around = around
        for new, old in zip(parts.outputs, op.outputs, strict=True):
            self.add(Op(p.CAST, (new,), {"dtype": old.dtype}, (old,)))

    def readers(self, value: Value) -> list[Op]:
        return super().readers(value) or self._around.readers(value)


def spell(verdict: Verdict, region: Graph) -> Graph:
    """With each operation that is taken only in its parts replaced by those that were judged."""

    @rule(operation())
    def in_parts(b: Rewriter, match: Match) -> list[Value] | None:
        op = match.root
        retyped = (old for old, new in b.replaced.items() if new is op.output)
        if (parts := verdict.parts.get(next(retyped, op.output))) is None:
            return None
        given = dict(zip(parts.inputs, op.inputs, strict=True))
        for part in parts.ops:
            b.record(replace(part, inputs=tuple(given.get(x, x) for x in part.inputs)))
        return [given.get(x, x) for x in parts.outputs]

    return until_stable(applying(in_parts), remove_dead_code)(region)
