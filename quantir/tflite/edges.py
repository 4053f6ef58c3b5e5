"""Leaves quantizing and the layout to the caller, for `io="int8"`."""

from dataclasses import dataclass, replace

import numpy as np

from quantir import UnsupportedError, ir
from quantir.ir import primitives as p
from quantir.tflite.instructions import INT8, UINT8, Quantization, per_tensor, stored
from quantir.tflite.integer_layers import SIGN_CHANGE

_PARAMETERS = ir.scalar("scale"), ir.scalar("zero point")
_TURNED = p.TRANSPOSE("x")
_ENTRY = p.QUANTIZE_AWAY("x", *_PARAMETERS) | SIGN_CHANGE
_EXIT = p.DEQUANTIZE("x", *_PARAMETERS) | SIGN_CHANGE
_REMEDY = "quantize the whole model, or keep io='original'"


@dataclass(frozen=True)
class Edge:
    """How an input or an output of the file differs from the model's."""

    quantization: Quantization | None = None
    """None if it was codes already, or is no real number."""
    channels_last: bool = False


def cut_edges(graph: ir.Graph) -> tuple[ir.Graph, list[Edge]]:
    """The graph from int8 codes to int8 codes, and its inputs' and then its outputs' changes."""
    uses, b = ir.Uses(graph), ir.Builder()
    entries = [_entry(value, uses) for value in graph.inputs]
    exits = [_exit(b, *pair, uses) for pair in zip(graph.output_names, graph.outputs, strict=True)]
    inputs = {
        old: b.input(value.name, old.dtype, old.shape)
        for value, (old, _) in zip(graph.inputs, entries, strict=True)
    }

    @ir.rule(ir.operation())
    def read_codes(b: ir.Builder, match: ir.Match) -> ir.Value | None:
        return inputs.get(match.root.output)

    kept = [inputs.pop(old) and old if old in graph.inputs else inputs[old] for old, _ in entries]
    outputs = tuple(value for value, _ in exits)
    every_input = tuple(dict.fromkeys([*graph.inputs, *kept]))
    both = replace(graph, inputs=every_input, ops=(*graph.ops, *b.ops), outputs=outputs, tensors={})
    cut = replace(ir.rewrite(both, read_codes), inputs=tuple(kept))
    return cut, [edge for _, edge in (*entries, *exits)]


def _quantization(match: ir.Match) -> Quantization | None:
    return (
        per_tensor(stored(match["scale"]), match["zero point"]) if "scale" in match.values else None
    )


def _is_real(value: ir.Value) -> bool:
    return not np.issubdtype(value.dtype, np.integer) and value.dtype != bool


def _entry(given: ir.Value, uses: ir.Uses) -> tuple[ir.Value, Edge]:
    value, edge = given, Edge()
    while len(readers := uses.readers(value)) == 1 and uses.is_private(value, *readers):
        (op,), to_last = readers, (0, *range(2, value.rank), 1)
        if (
            op.primitive is p.TRANSPOSE
            and op.attributes["perm"] == to_last
            and value.rank > 2
            and not edge.channels_last
        ):
            edge = replace(edge, channels_last=True)
        elif value.dtype != INT8 and (match := _ENTRY.match(op, uses)):
            edge = replace(edge, quantization=_quantization(match))
        else:
            break
        value = op.output
    if _is_real(value) and uses.readers(value):
        raise UnsupportedError(
            f"input '{given.name}' is not just quantized, by one scale: {_REMEDY}"
        )
    return value, edge


def _exit(b: ir.Builder, name: str, value: ir.Value, uses: ir.Uses) -> tuple[ir.Value, Edge]:
    value, after = _TURNED.trace(value, uses, 1)
    value, found = _EXIT.trace(value, uses, int(value.dtype == UINT8 or _is_real(value)))
    value, before = _TURNED.trace(value, uses, int(not after))
    if _is_real(value):
        raise UnsupportedError(f"output '{name}' is not dequantized, by one scale: {_REMEDY}")
    edge = Edge(_quantization(found[0]) if found else None)
    for turn in (*before, *after):
        order = turn.root.attributes["perm"]
        if value.rank > 2 and order == (0, value.rank - 1, *range(1, value.rank - 1)):
            edge = replace(edge, channels_last=True)
        else:
            value = b.transpose(value, order)
    return value, edge
