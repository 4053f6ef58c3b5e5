"""Leaves quantizing and the layout to the caller, for `io="int8"`."""

from dataclasses import dataclass, replace

import numpy as np

from quantir import UnsupportedError, ir
from quantir.ir import primitives as p
from quantir.tflite.instructions import INT8, UINT8, Ints, Quantization, per_tensor, stored
from quantir.tflite.integer_layers import SIGN_CHANGE

_PARAMETERS = ir.scalar("scale"), ir.scalar("zero point")
_ENTRY = p.QUANTIZE_AWAY("x", *_PARAMETERS) | SIGN_CHANGE
_EXIT = p.DEQUANTIZE("x", *_PARAMETERS) | SIGN_CHANGE
_MOVE = ir.operation([p.TRANSPOSE, p.RESHAPE], "x")
_REMEDY = "quantize the whole model, or keep io='original'"


@dataclass(frozen=True)
class Edge:
    """How an input or an output of the file differs from the model's."""

    quantization: Quantization | None = None
    """None unless the model has floats there."""
    channels_last: bool = False


def cut_edges(graph: ir.Graph) -> tuple[ir.Graph, list[Edge]]:
    """The graph from int8 codes to int8 codes, and its inputs' and then its outputs' changes."""
    uses, b = ir.Uses(graph), ir.Builder()
    entries = [_entry(value, uses) for value in graph.inputs]
    exits = [_exit(b, *pair, uses) for pair in zip(graph.output_names, graph.outputs, strict=True)]
    inputs = {
        codes: given if codes is given else ir.Value(codes.type, given.name)
        for given, (codes, _) in zip(graph.inputs, entries, strict=True)
    }
    both = replace(
        graph,
        inputs=tuple(dict.fromkeys([*graph.inputs, *inputs.values()])),
        ops=(*graph.ops, *b.ops),
        outputs=tuple(value for value, _ in exits),
        tensors={},
    )
    cut = ir.rewrite(both, ir.Rule(ir.operation(), lambda _, m: inputs.get(m.root.output)))
    return replace(cut, inputs=tuple(inputs.values())), [edge for _, edge in (*entries, *exits)]


def _entry(given: ir.Value, uses: ir.Uses) -> tuple[ir.Value, Edge]:
    value, edge, to_last = given, Edge(), (0, *range(2, given.rank), 1)
    while len(readers := uses.readers(value)) == 1 and uses.is_private(value, *readers):
        (op,) = readers
        if not edge.channels_last and _reorders(op, to_last):
            edge = replace(edge, channels_last=True)
        elif value.dtype != INT8 and (match := _ENTRY.match(op, uses)):
            edge = replace(edge, quantization=_quantization(match))
        else:
            break
        value = op.output
    if _is_real(value) and uses.readers(value):
        raise UnsupportedError(
            f"input '{given.name}' is not just quantized by one scale: {_REMEDY}"
        )
    return value, edge


def _exit(b: ir.Builder, name: str, given: ir.Value, uses: ir.Uses) -> tuple[ir.Value, Edge]:
    value, after = _MOVE.trace(given, uses, 1)
    value, found = _EXIT.trace(value, uses, int(value.dtype == UINT8 or _is_real(value)))
    value, before = _MOVE.trace(value, uses, int(not after))
    if _is_real(value):
        raise UnsupportedError(f"output '{name}' is not dequantized by one scale: {_REMEDY}")
    edge = Edge(_quantization(found[0]) if found else None)
    for op in (move.root for move in (*before, *after)):
        if _reorders(op, (0, given.rank - 1, *range(1, given.rank - 1))):
            return value, replace(edge, channels_last=True)
        value = b.emit(op.primitive, value, *op.inputs[1:], **op.attributes)
    return value, edge


def _reorders(op: ir.Op, order: Ints) -> bool:
    """Whether it gives an image's axes this order. With one channel or pixel, a reshape does."""
    if op.primitive not in (p.TRANSPOSE, p.RESHAPE) or not 2 < op["x"].rank == len(order):
        return False
    if op.primitive is p.TRANSPOSE:
        return bool(op.attributes["perm"] == order)
    long = [axis for axis in order if op["x"].dim(axis) != 1]
    return long == sorted(long) and op.output.shape == tuple(map(op["x"].dim, order))


def _quantization(match: ir.Match) -> Quantization | None:
    if "scale" not in match.values:
        return None
    return per_tensor(stored(match["scale"]), match["zero point"])


def _is_real(value: ir.Value) -> bool:
    return not np.issubdtype(value.dtype, np.integer) and value.dtype != bool
