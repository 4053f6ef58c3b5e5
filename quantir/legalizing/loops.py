"""Writes out every iteration of a loop whose number of trips is fixed. No result changes."""

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing.operands import require, stored
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying, until_stable
from quantir.runtime.passes.subexpressions import share_common_subexpressions

_MOST_OPERATIONS = 100_000


@ir.rule(p.LOOP())
def _unroll(b: ir.Builder, match: ir.Match) -> list[ir.Value]:
    trips, going, *operands = match.root.inputs
    body, carried = match.root.attributes["body"], match.root.attributes["carried"]
    states, captured = operands[:carried], operands[carried:]
    length = 1 + len(list(body.walk()))
    rows: list[list[ir.Value]] = []
    while len(rows) < stored(trips, "its trip count") and stored(going, "its condition"):
        certain = int(stored(trips)) - len(rows) if body.outputs[0].scalar() else 1
        room = _MOST_OPERATIONS - max(len(b.ops), len(rows))
        require(certain * length < room, f"unrolling it takes over {_MOST_OPERATIONS:,} operations")
        going, *results = b.inline(body, [b.like(len(rows), trips), *states, *captured])
        states = results[:carried]
        rows.append([b.unsqueeze(row, [0]) for row in results[carried:]])
    require(rows or len(match.root.outputs) == carried, "it has no iteration to stack")
    return [*states, *(b.concat(stack, 0) for stack in zip(*rows, strict=True))]


@ir.rule(p.IF(ir.constant()))
def _take_branch(b: ir.Builder, match: ir.Match) -> tuple[ir.Value, ...]:
    """The number of an iteration may have decided it."""
    condition, *captured = match.root.inputs
    first, second = (match.root.attributes[name] for name in ("then_branch", "else_branch"))
    split = len(first.inputs)
    if stored(condition):
        return b.inline(first, captured[:split])
    return b.inline(second, captured[split:])


@ir.rule(p.ENOUGH("needed", ir.constant("most")))
def all_steps(b: ir.Builder, match: ir.Match) -> ir.Value:
    return match["most"]


RULES = all_steps, _unroll, _take_branch


def unroll_loops(graph: ir.Graph) -> ir.Graph:
    """A loop stays if the data decide when it ends. What each iteration repeats is done once."""
    unrolled = until_stable(applying(*RULES), remove_dead_code)(graph)
    return unrolled if unrolled is graph else share_common_subexpressions(unrolled)
