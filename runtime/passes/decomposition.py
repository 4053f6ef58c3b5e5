"""Says composite primitives in core ones."""

from collections.abc import Container

from quantir.runtime import primitives as p
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.patterns import Match, operation, rule
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying, run_passes, until_stable
from quantir.runtime.passes.padding import resolve_auto_pad


def decompose(graph: Graph, keep: Container[Primitive] = (), *, exact: bool = True) -> Graph:
    """Say each composite primitive in core ones, unless it is among those to `keep`.

    Without `exact`, approximations serve too. Nothing but the core, the host's sequences and
    optionals and what you `keep` is then left, or else the node is named in an error.
    """

    @rule(operation())
    def simpler(b: Builder, match: Match) -> tuple[Value, ...] | None:
        op = match.root
        return (
            None if op.primitive in keep else b.decompose(op, exact=exact or op.primitive in p.CORE)
        )

    graph = run_passes(graph, [resolve_auto_pad, until_stable(applying(simpler), remove_dead_code)])
    for op in () if exact else graph.walk():
        if not any(op.primitive in each for each in (p.CORE, p.HOST, keep)):
            reason = (
                "needs a rank or a size that is not known: give shapes="
                if op.primitive.decompose or op.primitive.approximate
                else "does not exist"
            )
            raise UnsupportedError(f"{op.where}: a decomposition of {op.primitive} {reason}")
    return graph


@rule(operation([p.INTEGER_NORMALIZE, p.WIDE_SOFTMAX]))
def _in_int32(b: Builder, match: Match) -> tuple[Value, ...] | None:
    return b.decompose(match.root)


spell_out_rows = applying(_in_int32)
"""These two are nothing but int32 arithmetic, for which there are kernels."""
