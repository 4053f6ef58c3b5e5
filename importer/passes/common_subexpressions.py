"""Computes once what the graph computes several times. No result changes.

Exporters repeat the same shape arithmetic and the same masks in every layer.
"""

from collections.abc import Hashable

from quantir.importer.passes.rewriting import Rewrite, Rewriter, rewrite
from quantir.importer.passes.sizes import NamedSizes
from quantir.runtime import primitives as p
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.primitives.shaping import as_shape

_COMPARED_BYTES = 256  # larger constants count as equal only if they are the same value


def share_common_subexpressions(graph: Graph) -> Graph:
    return rewrite(graph, _new_rule)


def _new_rule() -> Rewrite:
    seen: dict[Hashable, tuple[Value, ...]] = {}
    sizes = NamedSizes()

    def share(b: Rewriter, op: Op) -> tuple[Value, ...] | None:
        if not op.primitive.deterministic:
            return None
        call = op.primitive, tuple(map(_identity, op.inputs)), tuple(op.attributes.items())
        if call not in seen:
            sizes.visit(op)
            seen[call] = first_with_meaning(b, op)
        return None if seen[call] is op.outputs else seen[call]

    def first_with_meaning(b: Rewriter, op: Op) -> tuple[Value, ...]:
        if op.primitive is p.RESHAPE and (softmax := _unflattened_softmax(b, op, sizes)):
            return (softmax,)
        contents = sizes[op.output].contents if op.primitive.track else None
        if contents is None or None in (dims := tuple(contents.flat)):
            return op.outputs
        # The same sizes, from whichever tensor they were read.
        return seen.setdefault((op.output.type, dims), op.outputs)

    return share


def _unflattened_softmax(b: Rewriter, op: Op, sizes: NamedSizes) -> Value | None:
    """ONNX's version converter wraps each Softmax in two reshapes, even one along the last axis."""
    softmax = b.made_by(op.inputs[0], p.SOFTMAX)
    flatten = softmax and b.made_by(softmax.inputs[0], p.RESHAPE)
    if softmax is None or flatten is None:
        return None
    x, rows = sizes[flatten.inputs[0]], sizes[flatten.output]
    if not (x.shape and rows.shape and softmax.attributes["axis"] in (-1, rows.rank - 1)):
        return None
    target, result_shape = as_shape(sizes[op.inputs[1]]), sizes[op.output].shape
    if x.shape[-1] != rows.shape[-1] or target is None or result_shape is None:
        return None
    # A first size of 0 would copy the number of rows, which is then 0 too.
    if x.shape not in (result_shape, (*target[:1], *result_shape[1:])):
        return None
    b.origin = softmax.origin
    result = b.emit(p.SOFTMAX, flatten.inputs[0], axis=-1, log=softmax.attributes["log"])
    if producer := b.producer(result):
        sizes.visit(producer)
    return result


def _identity(value: Value) -> Hashable:
    if value.constant is not None and value.constant.nbytes <= _COMPARED_BYTES:
        return value.constant.dtype, value.constant.shape, value.constant.tobytes()
    return value
