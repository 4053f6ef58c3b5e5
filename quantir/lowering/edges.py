"""Leaves quantizing and the layout to the caller, for `io="int8"`."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantir.lowering.rescaler import NEEDS_SIZES, Codes
from quantir.lowering.signs import SIGNED, UNSIGNED
from quantir.runtime import primitives as p
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import BOOL, FLOAT32, INT32, Array, is_integer
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.patterns import Match, NoMatchError, operation, rule, scalar
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import Ints, static_shape
from quantir.runtime.ir.uses import Uses
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import applying, run_passes
from quantir.runtime.passes.qdq.moves import collapsed, moved, on_codes
from quantir.runtime.passes.qdq.requantizing import stored

_PARAMETERS = scalar("scale"), scalar("zero point")
_ENTRY = operation([p.QUANTIZE, p.QUANTIZE_AWAY], "x", *_PARAMETERS) | SIGNED
_EXIT = p.DEQUANTIZE("x", *_PARAMETERS) | UNSIGNED
_MOVE = operation([p.TRANSPOSE, p.RESHAPE], "x")
_REMEDY = "quantize the whole model, or keep io='original'"


@dataclass(frozen=True)
class Edge:
    """How an input or an output of a lowered graph differs from the model's."""

    scale: float | Array | None = None
    """None unless the model has floats there, and the graph their codes.

    Where the parts of an output have their own, an array that broadcasts against the codes.
    """
    zero_point: int | Array = 0
    """The code of 0. For unsigned integers, which become signed, it is the lowest."""
    channels_last: bool = False


def cut_edges(
    graph: Graph, images: Container[str], edges: Mapping[str, Edge]
) -> tuple[Graph, dict[str, Edge]]:
    """The graph from codes to codes, with the `images` turned, and what its `edges` then are."""
    uses, front, back = Uses(graph), Builder(), Builder()
    edges = {k: replace(e, channels_last=True) if k in images else e for k, e in edges.items()}
    cut: set[Value] = set()
    results = []
    for x in graph.inputs:
        replaced, conversions = _entry(front, x, x.name in images, uses)
        cut.update(replaced)
        edges[x.name] = _with_parameters(edges[x.name], conversions)
    for name, y in zip(graph.output_names, graph.outputs, strict=True):
        if found := _exit(back, y, name in images, uses):
            codes, edges[name] = found[0], _with_parameters(edges[name], found[1])
        else:
            codes, edges[name] = _exit_in_parts(back, name, y, name in images, uses)
        results.append(codes)
    ops = *front.ops, *(op for op in (*graph.ops, *back.ops) if cut.isdisjoint(op.outputs))
    new = front.finish(dict(zip(graph.output_names, results, strict=True)))
    tensors = {**graph.tensors, **new.tensors}
    graph = replace(graph, inputs=new.inputs, ops=ops, outputs=tuple(results), tensors=tensors)
    return run_passes(graph, [remove_dead_code, applying(_idle), remove_dead_code]), edges


def _entry(b: Builder, given: Value, is_image: bool, uses: Uses) -> tuple[list[Value], list[Match]]:
    """Adds the new input. Gives the values that are now made from that, and the conversions."""

    def readers(value: Value) -> list[Op]:
        return [op for op in uses.readers(value) if op.primitive is not p.SHAPE]

    to_last = (0, *range(2, given.rank), 1) if is_image else ()
    way, conversions, unturned = [given], [], 0
    while len(readers(way[-1])) == 1 and way[-1] not in uses.outputs:
        (op,) = readers(way[-1])
        if not unturned and _reorders(op, to_last):
            unturned = len(way)
        elif match := _ENTRY.match(op, uses):
            conversions.append(match)
        else:
            break
        way.append(op.output)
    if _is_real(codes := way[-1]) and readers(codes):
        raise UnsupportedError(
            f"input '{given.name}' is not just quantized by one scale: {_REMEDY}"
        )
    order = to_last if is_image and not unturned else tuple(range(codes.rank))
    x = b.input(given.name, codes.dtype, [codes.dim(axis) for axis in order])
    b.record(Op(p.TRANSPOSE, (x,), {"perm": tuple(np.argsort(order).tolist())}, (codes,)))
    for place, value in enumerate(way[:-1]):  # with open sizes, their shapes are still read
        for op in (op for op in uses.readers(value) if op.primitive is p.SHAPE):
            b.record(replace(op, inputs=(b.move_axis(x, -1, 1) if place < unturned else codes,)))
            way.append(op.output)
    return way, conversions


def _exit(b: Builder, given: Value, is_image: bool, uses: Uses) -> tuple[Value, list[Match]] | None:
    value, after = _MOVE.trace(given, uses, 1)
    value, conversions = _EXIT.trace(value, uses, 1)
    value, before = _MOVE.trace(value, uses, int(not after))
    if _is_real(value):
        return None
    for op in (move.root for move in (*before, *after)):
        if is_image and _reorders(op, (0, given.rank - 1, *range(1, given.rank - 1))):
            return value, conversions
        value = b.emit(op.primitive, value, *op.inputs[1:], **op.attributes)
    return b.move_axis(value, 1, -1) if is_image else value, conversions


def _exit_in_parts(
    b: Builder, name: str, given: Value, is_image: bool, uses: Uses
) -> tuple[Value, Edge]:
    """For an output whose scale varies, as with a detector's boxes and scores."""
    refusal = UnsupportedError(f"output '{name}' is not just dequantized: {_REMEDY}")

    def parts(value: Value) -> tuple[Value, list[Array]]:
        """Its codes, and their scale and zero point."""
        if (op := uses.producers.get(value)) is None or value.shape is None:
            raise refusal
        if op.primitive is p.DEQUANTIZE:
            source = Codes.of(b, op)
            return source.value, [source.scale, stored(source.zero_point)]
        if op.primitive is p.CONCAT:
            return _joined(b, list(map(parts, op.inputs)), op.attributes["axis"])
        if op.primitive is p.PAD and op["fill"].scalar() == 0:
            codes, (scale, zero_point) = parts(op["x"])
            after = [_spread(scale, op, scale.max()), _spread(zero_point, op, 0)]
            return on_codes(b, op, codes, op["pads"], b.like(0, codes)), after
        if Trait.SELECTS not in op.primitive.traits:
            raise refusal
        codes, before = parts(op.inputs[0])
        after = [_spread(x, op) if (short := moved(x, op)) is None else short for x in before]
        return on_codes(b, op, codes), after

    last = uses.producers.get(given)
    is_turned = (
        is_image and last and _reorders(last, (0, given.rank - 1, *range(1, given.rank - 1)))
    )
    try:
        codes, parameters = parts(last["x"] if last and is_turned else given)
    except NoMatchError as reason:
        raise UnsupportedError(f"output '{name}' has several scales, and {reason}") from reason
    scale, zero_point = np.broadcast_arrays(*parameters, np.empty([1] * codes.rank))[:2]
    if is_image and not is_turned:
        codes = b.move_axis(codes, 1, -1)
        scale, zero_point = (np.moveaxis(x, 1, -1) for x in (scale, zero_point))
    if scale.size == 1:
        return codes, Edge(scale.item(), zero_point.item(), is_image)
    return codes, Edge(scale.astype(FLOAT32), zero_point.astype(INT32), is_image)


def _spread(parameter: Array, op: Op, *fill: float) -> Array:
    """Moves a scale or a zero point as if each code had its own."""
    others = [x.constant for x in op.inputs[1 : len(op.inputs) - len(fill)]]
    if (shape := static_shape(op.inputs[0].shape)) is None:
        raise NoMatchError(NEEDS_SIZES)
    if any(x is None for x in others):
        raise NoMatchError("their places depend on the data: keep io='original'")
    fills = (np.asarray(x, parameter.dtype) for x in fill)
    whole = np.broadcast_to(parameter, shape)
    return collapsed(np.asarray(op.primitive.compute(whole, *others, *fills, **op.attributes)))


def _joined(
    b: Builder, parts: list[tuple[Value, list[Array]]], axis: int
) -> tuple[Value, list[Array]]:
    dtype = np.result_type(*(codes.dtype for codes, _ in parts))
    joined = b.concat([b.cast(codes, dtype) for codes, _ in parts], axis)
    if (lengths := static_shape(tuple(codes.dim(axis) for codes, _ in parts))) is None:
        raise NoMatchError(NEEDS_SIZES)
    # An axis of unknown length has one scale all along.
    outline = [size if isinstance(size, int) else 1 for size in joined.shape or ()]
    pieces = []
    for (_, parameters), length in zip(parts, lengths, strict=True):
        outline[axis] = length
        pieces.append([np.broadcast_to(x, outline) for x in parameters])
    return joined, [collapsed(np.concatenate(each, axis)) for each in zip(*pieces, strict=True)]


@rule(p.TRANSPOSE("x"))
def _idle(b: Builder, match: Match) -> Value | None:
    order = match.root.attributes["perm"]
    return match["x"] if list(order) == sorted(order) else None


def _reorders(op: Op, order: Ints) -> bool:
    """Whether it gives an image's axes this order. With one channel or pixel, a reshape does."""
    if op.primitive not in (p.TRANSPOSE, p.RESHAPE) or not 2 < op["x"].rank == len(order):
        return False
    if op.primitive is p.TRANSPOSE:
        return bool(op.attributes["perm"] == order)
    long = [axis for axis in order if op["x"].dim(axis) != 1]
    return long == sorted(long) and op.output.shape == tuple(map(op["x"].dim, order))


def _with_parameters(edge: Edge, conversions: list[Match]) -> Edge:
    for match in conversions:
        if "scale" in match.values:
            zero_point = int(match["zero point"].scalar() or 0)
            return replace(edge, scale=match["scale"].scalar(), zero_point=zero_point)
    if not conversions:
        return edge
    return replace(edge, zero_point=-(2 ** (8 * conversions[0].root.output.dtype.itemsize - 1)))


def _is_real(value: Value) -> bool:
    return not is_integer(value.dtype) and value.dtype != BOOL
