"""Says operations with other numbers of axes, between reshapes. No result changes."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from quantir import InputError, ir
from quantir.ir import primitives as p
from quantir.legalizing.operands import require, sizes, stored

_PRODUCTS = p.MATMUL, p.MATMUL_INTEGER
_ALONG_ONE_AXIS = p.CONCAT, p.SOFTMAX, p.INTEGER_SOFTMAX, p.ARG_EXTREME, p.CUMULATE
_RESHAPES = p.RESHAPE, p.SQUEEZE, p.UNSQUEEZE


@ir.rule(ir.operation(ir.Trait.ELEMENTWISE))
def equal_ranks(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """Every operand of an elementwise operation gets as many axes as the result."""
    op, rank = match.root, match.root.output.rank
    if all(x.rank == rank for x in op.inputs) or op.primitive is p.RESCALE:
        return None  # whose parameters must stay constants
    operands = (b.unsqueeze(x, range(rank - x.rank)) for x in op.inputs)
    return b.emit(op.primitive, *operands, **op.attributes)


def at_most_axes(most: int) -> ir.Rule[ir.Value]:
    """Only the graph's inputs and outputs, and the reshapes next to them, keep more."""
    if most < 4:
        raise InputError(f"a transpose needs 4 axes, not {most}")

    @ir.rule(ir.operation())
    def fewer_axes(b: ir.Builder, match: ir.Match) -> ir.Value | None:
        op = match.root
        if all(len(value.shape or ()) <= most for value in (*op.inputs, *op.outputs)):
            return None
        y = _with_fewer_axes(b, match.uses, op, most)
        return y and b.reshape(y, sizes(op.output))

    return fewer_axes


def _with_fewer_axes(b: ir.Builder, uses: ir.Uses, op: ir.Op, most: int) -> ir.Value | None:
    """The elements of the result, in their order but not in their shape."""
    primitive = op.primitive
    if primitive in _RESHAPES:
        earlier = uses.made_by(op["x"], *_RESHAPES)
        return earlier["x"] if earlier else None
    if primitive in _PRODUCTS:
        plain = all((x.rank > 1) == (name in "xw") for name, x in op.operands.items())
        return _broadcasting(b, uses, op, most) if plain else None
    if ir.Trait.ELEMENTWISE in primitive.traits:
        return _broadcasting(b, uses, op, most)
    if primitive in _ALONG_ONE_AXIS:
        return _along_one_axis(b, op)
    if primitive in (p.SLICE, p.PAD, p.BROADCAST):
        return _axis_by_axis(b, op)
    if primitive is p.REDUCE:
        return _reduce(b, uses, op, most)
    return _transpose(b, op, most) if primitive is p.TRANSPOSE else None


def _runs(shape: Sequence[int], key: Callable[[int], object]) -> list[list[int]]:
    """The axes longer than 1, in runs of neighbours with one key. A run can become one axis."""
    long = (axis for axis, size in enumerate(shape) if size != 1)
    return [list(run) for _, run in groupby(long, key)]


def _merged(shape: Sequence[int], runs: Sequence[Sequence[int]]) -> list[int]:
    return [math.prod(shape[axis] for axis in run) for run in runs]


def _around(b: ir.Builder, x: ir.Value, shape: Sequence[int], axis: int) -> ir.Value:
    """`x`, which has the elements of `shape`, with `axis` as its second of at most three."""
    inner = math.prod(shape[axis % len(shape) + 1 :])
    return b.reshape(x, [math.prod(shape[:axis]), shape[axis], *[inner] * (inner > 1)])


def _codes_of(
    b: ir.Builder, uses: ir.Uses, x: ir.Value
) -> tuple[ir.Value, Callable[[ir.Value], ir.Value]]:
    """What `x` was widened from, and how. Moving those codes instead keeps a layer in one piece."""
    op = uses.made_by(x, p.RESCALE, p.CAST)
    widens = op and op["x"].dtype in (np.int8, np.int16) and x.dtype == np.int32
    if op and widens and not any(value.shape for value in op.inputs[1:]):
        return op["x"], lambda y: b.emit(op.primitive, y, *op.inputs[1:], **op.attributes)
    return x, lambda y: y


def _broadcasting(b: ir.Builder, uses: ir.Uses, op: ir.Op, most: int) -> ir.Value:
    """An elementwise operation, or a product, whose last two axes stay as they are."""
    operands, kept, whole = op.operands, 2 * (op.primitive in _PRODUCTS), sizes(op.output)
    names = [name for name, x in operands.items() if x.rank > (1 if kept else 0)]
    require(op.primitive is not p.RESCALE or names == ["x"], "it has too many axes")
    shapes = {name: sizes(operands[name], len(whole)) for name in names}
    outer = whole[: len(whole) - kept]
    runs = _runs(outer, lambda axis: [shape[axis] == 1 for shape in shapes.values()])
    for name, shape in shapes.items():
        (x, widen), matrix = _codes_of(b, uses, operands[name]), shape[len(outer) :]
        if len(runs) + kept > most:
            x = b.reshape(b.broadcast(x, outer + matrix), [math.prod(outer), *matrix])
        else:
            x = b.reshape(x, [*_merged(shape, runs), *matrix])
        operands[name] = widen(x)
    return b.emit(op.primitive, *operands.values(), **op.attributes)


def _along_one_axis(b: ir.Builder, op: ir.Op) -> ir.Value:
    if op.primitive is p.CUMULATE:
        x = _around(b, op["x"], sizes(op["x"]), int(stored(op["axis"])))
        return b.emit(p.CUMULATE, x, b.like(1, op["axis"]), **op.attributes)
    axis = op.attributes["axis"]
    inputs = [_around(b, x, sizes(x), axis) if x.rank > 1 else x for x in op.inputs]
    return b.emit(op.primitive, *inputs, **{**op.attributes, "axis": 1})


def _reduce(b: ir.Builder, uses: ir.Uses, op: ir.Op, most: int) -> ir.Value:
    x, widen = _codes_of(b, uses, op["x"])
    order = list(range(x.rank))
    reduced = set((stored(op["axes"]) % x.rank).tolist() if "axes" in op.operands else order)
    if len(_runs(sizes(x), reduced.__contains__)) > most:
        order.sort(key=reduced.__contains__)
        x = b.transpose(x, order)
    runs = _runs(sizes(x), lambda axis: order[axis] in reduced)
    axes = [place for place, run in enumerate(runs) if order[run[0]] in reduced]
    x = widen(b.reshape(x, _merged(sizes(x), runs) + [1] * (not axes)))
    return b.reduce(x, op.attributes["kind"], axes or [len(runs)])


def _transpose(b: ir.Builder, op: ir.Op, most: int) -> ir.Value:
    x, shape = op["x"], sizes(op["x"])
    long = [axis for axis in op.attributes["perm"] if shape[axis] != 1]
    runs = _runs(shape, lambda axis: long.index(axis) - sorted(long).index(axis))
    lengths, order = _merged(shape, runs), np.argsort([long.index(run[0]) for run in runs]).tolist()
    if len(runs) <= most:
        return b.transpose(b.reshape(x, lengths), order)
    now = list(range(len(runs)))
    for place, run in enumerate(order):  # each run in turn jumps over those in its way
        if (at := now.index(run)) > place:
            parts = now[:place], now[place:at], [run], now[at + 1 :]
            x = b.transpose(b.reshape(x, _merged(lengths, parts)), (0, 2, 1, 3))
            now.insert(place, now.pop(at))
    return x


def _axis_by_axis(b: ir.Builder, op: ir.Op) -> ir.Value:
    x, shape = op["x"], list(sizes(op["x"], op.output.rank))
    for axis, size in enumerate(sizes(op.output)):
        x = _around(b, x, shape, axis)
        if op.primitive is p.SLICE:
            bounds = (stored(op[name]).tolist() for name in ("axes", "starts", "ends", "steps"))
            for each, start, end, step in zip(*bounds, strict=True):
                x = b.slice(x, 1, start, end, step) if each % len(shape) == axis else x
        elif op.primitive is p.BROADCAST and size != shape[axis]:
            x = b.broadcast(x, [size, *sizes(x)[2:]])
        elif op.primitive is p.PAD and any(ends := stored(op["pads"])[axis :: len(shape)]):
            pads = np.outer(ends, np.arange(x.rank) == 1).ravel()
            x = b.emit(p.PAD, x, b.constant(pads), op["fill"], **op.attributes)
        shape[axis] = size
    return x


_SUMMING = p.ADD, p.SUB, p.MUL, p.REDUCE, p.MATMUL_INTEGER, p.CONV_INTEGER
_SUMS = ir.operation(_SUMMING).named("sums")
_CLAMPED = p.MIN(p.MAX(_SUMS, ir.constant()), ir.constant())


def with_its_rescale(rule: ir.Rule[ir.Value]) -> ir.Rule[ir.Value]:
    """Applies a rule to rescaled sums only, and puts the reshape that it ends in last.

    The rescale so stays next to its sums, and a back end still finds the layer.
    """

    @ir.rule(p.RESCALE((_CLAMPED | _SUMS).shared(), *[ir.constant()] * 4))
    def layer(b: ir.Builder, match: ir.Match) -> ir.Value | None:
        found = rule.pattern.match(match.op("sums"), match.uses)
        if not (found and (whole := rule.action(b, found))):
            return None
        last = match.uses.made_by(whole, *_RESHAPES)
        y, old = last["x"] if last else whole, match["sums"]
        for op in match.ops[1:]:
            operands = [y if x is old else _by_channel(b, x, y) for x in op.inputs]
            y, old = b.emit(op.primitive, *operands, **op.attributes), op.output
        return b.reshape(y, sizes(old))

    return layer


def _by_channel(b: ir.Builder, parameter: ir.Value, sums: ir.Value) -> ir.Value:
    array = stored(parameter)
    fits = array.size == 1 or array.size == parameter.dim(-1) == sums.dim(-1)
    require(fits, "its parameters vary by more than the last axis")
    return b.constant(array.squeeze())
