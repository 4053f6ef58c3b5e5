"""Computes once what the graph computes several times. No result changes.

Exporters repeat the same shape arithmetic and the same masks in every layer.
"""

from collections.abc import Hashable

from quantir.importer.passes.rewriting import Rewrite, Rewriter, rewrite
from quantir.runtime.ir.graph import Graph, Op, Value

_COMPARED_BYTES = 256  # larger constants count as equal only if they are the same value


def share_common_subexpressions(graph: Graph) -> Graph:
    return rewrite(graph, _new_rule)


def _new_rule() -> Rewrite:
    seen: dict[Hashable, tuple[Value, ...]] = {}

    def share(b: Rewriter, op: Op) -> tuple[Value, ...] | None:
        if not op.primitive.deterministic:
            return None
        earlier = seen.setdefault(_meaning(op), op.outputs)
        return None if earlier is op.outputs else earlier

    return share


def _meaning(op: Op) -> Hashable:
    contents = op.output.contents if len(op.outputs) == 1 else None
    if contents is not None and None not in (dims := tuple(contents.flat)):
        return op.output.type, dims  # the same sizes, from whichever tensor they were read
    return op.primitive, tuple(map(_identity, op.inputs)), tuple(op.attributes.items())


def _identity(value: Value) -> Hashable:
    if value.constant is not None and value.constant.nbytes <= _COMPARED_BYTES:
        return value.type, value.constant.tobytes()
    return value
