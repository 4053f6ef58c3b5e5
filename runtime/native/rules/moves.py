"""Steps that only move elements, and arithmetic on a few integers."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.containers import kind_of
from quantir.runtime.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, Array
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.patterns import Match, operation, rule
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.ir.types import normalize_axes, normalize_axis
from quantir.runtime.limits import reserve
from quantir.runtime.native.calls import Calls, native_step
from quantir.runtime.native.library import Library
from quantir.runtime.native.rules.resampling import take
from quantir.runtime.native.views import UnsuitedError, View, stand_in
from quantir.runtime.plan.steps import Step
from quantir.runtime.plan.views import views as numpy_views
from quantir.runtime.primitives.shaping import clamped_slice

_FEW = 4096  # integers; beyond that, numpy's vector loops repay the return to Python
_INTEGERS = BOOL, INT32, INT64
_SIGNS = {
    p.ADD: "+", p.SUB: "-", p.MUL: "*", p.DIV: "/", p.MIN: "v", p.MAX: "^", p.AND: "&",
    p.OR: "|", p.LESS: "<", p.LESS_EQUAL: "[", p.EQUAL: "=", p.WHERE: "?", p.CAST: " ",
}  # fmt: skip
_FOLDS = {p.Reduction.SUM: "+", p.Reduction.MIN: "v", p.Reduction.MAX: "^"}
_VIEWS = p.TRANSPOSE, p.RESHAPE, p.SQUEEZE, p.UNSQUEEZE, p.SLICE, p.BROADCAST


def _view(calls: Calls, op: Op, x: View, *parameters: Any) -> View:
    if op.primitive is p.TRANSPOSE:
        return x.transpose(op.attributes["perm"])
    shape = op.primitive.compute(stand_in(x.shape, x.dtype), *parameters, **op.attributes).shape
    if op.primitive is p.BROADCAST:
        return x.broadcast(shape) or x
    if op.primitive is not p.SLICE:
        return calls.reshape(x, shape)
    for start, end, axis, step in zip(*(each.tolist() for each in parameters), strict=True):
        x = x.cut(axis, clamped_slice(start, end, step, x.shape[axis]))
    return x


@rule(operation(_VIEWS))
def views(library: Library, match: Match) -> Step | None:
    """numpy's views lie as these do, and cost less outside a tape."""
    op = match.root
    if step := numpy_views.action(match):

        def describe(calls: Calls, x: View) -> View:
            for each in step.ops:
                x = _view(calls, each, x, *(value.constant for value in each.inputs[1:]))
            return x

        return replace(
            step, bind=native_step(library, "view", step.ops, step.inputs, describe).bind
        )
    found = _step(library, op, _view, range(1, len(op.inputs)))
    return found and replace(found, kernel=op.primitive.name, function=_definition(op))


def _definition(op: Op) -> Callable[..., Any]:
    return partial(op.primitive.compute, **op.attributes)


def _step(library: Library, op: Op, describe: Callable[..., View], contents: range) -> Step | None:
    if kind_of(op.output.dtype):
        return None
    step = native_step(
        library, op.primitive.name, [op], op.inputs,
        lambda calls, *operands: describe(calls, op, *operands), contents=tuple(contents),
    )  # fmt: skip
    # Sizes are many and short, and a vector can lie in only one way.
    is_vector = op.output.shape is not None and op.output.rank < 2
    return replace(step, function=_definition(op)) if is_vector else step


def _concat(calls: Calls, op: Op, *parts: View) -> View:
    axis, shape = op.attributes["axis"], list(parts[0].shape)
    shape[axis], start = sum(part.shape[axis] for part in parts), 0
    y = calls.empty(tuple(shape), op.output.dtype, max(parts, key=lambda part: part.size).order)
    for place, part in enumerate(parts):
        if part.size:
            calls.copy_part(place, part, y.cut(axis, slice(start, start + part.shape[axis])))
        start += part.shape[axis]
    return y


def _gather(calls: Calls, op: Op, x: View, indices: View) -> View:
    if op.primitive is p.GATHER:
        axis, depth, counts = normalize_axis(op.attributes["axis"], x.ndim), 1, indices.shape
    else:
        axis, depth, counts = 0, indices.shape[-1], indices.shape[:-1]
    if indices.size > _FEW or op.attributes.get("batch_dims") or not x.ndim:
        raise UnsuitedError
    before, count, after = x.shape[:axis], math.prod(counts), x.shape[axis + depth :]
    y = calls.empty((*before, count, *after), x.dtype)
    tuples = calls.reshape(calls.contiguous(indices), (count, depth))
    calls("gather", x.move_axis(axis, 0), tuples, y.move_axis(axis, 0))
    return calls.reshape(y, (*before, *counts, *after))


def _pad(calls: Calls, op: Op, x: View, pads: Array, fill: View) -> View:
    mode, widths = op.attributes["mode"], pads.reshape(2, -1).T.tolist()
    if not pads.any():
        return x
    if (pads < 0).any() or not x.size:
        raise UnsuitedError
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    reserve(shape, x.dtype)  # before any indices are made for it
    inside = y = calls.empty(shape, x.dtype, x.order) if mode is p.PadMode.CONSTANT else x
    for axis, (before, after) in enumerate(widths):
        if mode is p.PadMode.CONSTANT:
            end = before + x.shape[axis]
            for margin in (slice(before), slice(end, None)):
                if (edge := inside.cut(axis, margin)).size:
                    calls("copy", fill, edge)
            inside = inside.cut(axis, slice(before, end))
        elif before or after:
            places, zero = np.arange(x.shape[axis]), np.array(0)
            y = take(
                calls, y, axis, p.PAD.compute(places, np.array([before, after]), zero, mode=mode)
            )
    if mode is p.PadMode.CONSTANT:
        calls("copy", x, inside)
    return y


def _dilate(calls: Calls, op: Op, x: View, fill: View) -> View:
    pairs = zip(normalize_axes(op.attributes["axes"], x.ndim), op.attributes["steps"], strict=True)
    steps = dict.fromkeys(range(x.ndim), 1) | dict(pairs)
    if not x.size:
        raise UnsuitedError
    shape = tuple((size - 1) * steps[axis] + 1 for axis, size in enumerate(x.shape))
    spots = y = calls.empty(shape, x.dtype, x.order)
    for axis, step in steps.items():
        spots = spots.cut(axis, slice(None, None, step))
    calls("copy", fill, y)
    calls("copy", x, spots)
    return y


def _combine(calls: Calls, sign: str, y: View, *operands: View) -> View:
    if y.size > _FEW:
        raise UnsuitedError
    calls("integers", np.array([ord(sign)], UINT8), y, *operands)
    return y


def require_all(calls: Calls, condition: View) -> None:
    """The kernel declines unless it holds, and so ends a tape."""
    _combine(calls, "!", calls.empty(condition.shape, BOOL), condition)


def _check(calls: Calls, op: Op, x: View, condition: View) -> View:
    require_all(calls, condition)
    return x


def _reduce(calls: Calls, op: Op, x: View, axes: Array | None = None) -> View:
    """The kernel goes through the elements in order, so it can read what it has just written."""
    reduced = normalize_axes(range(x.ndim) if axes is None else axes.tolist(), x.ndim)
    sign, first = _FOLDS[op.attributes["kind"]], x
    for axis in reduced:
        first = first.cut(axis, slice(1))
    y = calls.empty(first.shape, x.dtype)
    calls("copy", np.zeros((), x.dtype) if sign == "+" else first, y)
    totals = y.broadcast(x.shape) or y
    _combine(calls, sign, totals, totals, x)
    kept = tuple(size for axis, size in enumerate(x.shape) if axis not in reduced)
    return y if op.attributes["keepdims"] else calls.reshape(y, kept)


def _integers(calls: Calls, op: Op, *operands: View) -> View:
    y = calls.empty(np.broadcast_shapes(*(x.shape for x in operands)), op.output.dtype)
    return _combine(calls, "f" if y.dtype == FLOAT32 else _SIGNS[op.primitive], y, *operands)


_MOVES: dict[Primitive, tuple[Callable[..., View], range]] = {
    p.CONCAT: (_concat, range(0)),
    p.GATHER: (_gather, range(0)),
    p.GATHER_ND: (_gather, range(0)),
    p.CHECK: (_check, range(0)),
    p.PAD: (_pad, range(1, 2)),
    p.DILATE: (_dilate, range(0)),
}


@rule(operation(_MOVES))
def move(library: Library, match: Match) -> Step | None:
    return _step(library, match.root, *_MOVES[match.root.primitive])


@rule(operation([*_SIGNS, p.REDUCE]))
def integers(library: Library, match: Match) -> Step | None:
    op = match.root
    if any(value.dtype not in _INTEGERS for value in op.inputs):
        return None
    if op.primitive is not p.REDUCE:
        fits = op.output.dtype in (*_INTEGERS, FLOAT32)
        return _step(library, op, _integers, range(0)) if fits else None
    fits = op.output.dtype != BOOL and op.attributes["kind"] in _FOLDS
    return _step(library, op, _reduce, range(1, len(op.inputs))) if fits else None
