"""Kernel calls for the steps that numpy otherwise does, so that those need not end a tape."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import BOOL, FLOAT32, INT32, INT64, Array
from quantir.runtime.ir.graph import Op
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import normalize_axis
from quantir.runtime.native.library import Library, empty, empty_like, owner
from quantir.runtime.plan.steps import Step

_FEW = 4096  # integers; beyond that, numpy's vector loops repay the return to Python
_INTEGERS = BOOL, INT32, INT64
_SIGNS = {
    p.ADD: b"+",
    p.SUB: b"-",
    p.MUL: b"*",
    p.MIN: b"v",
    p.MAX: b"^",
    p.AND: b"&",
    p.OR: b"|",
    p.LESS: b"<",
    p.LESS_EQUAL: b"[",
    p.EQUAL: b"=",
    p.WHERE: b"?",
    p.CAST: b" ",
}


def through_kernels(library: Library, step: Step) -> tuple[Callable[..., Any], range] | None:
    """The step's function, and the places of the operands whose contents it reads in Python."""
    op, count = step.ops[-1], len(step.inputs)
    if all(
        Trait.VIEW in o.primitive.traits or o.primitive in (p.RESHAPE, p.BROADCAST)
        for o in step.ops
    ):
        return partial(_views, library, step), range(1, count)
    if len(step.ops) > 1 or step.inputs != op.inputs:
        return None
    if op.primitive in _MOVES:
        return partial(_MOVES[op.primitive], library, op), range(0)
    exact = all(value.dtype in _INTEGERS for value in op.inputs)
    if op.primitive in _SIGNS and exact and op.output.dtype in (*_INTEGERS, FLOAT32):
        return partial(_integers, library, op), range(0)
    return None


def copied(library: Library, x: Array) -> Any:
    """A new contiguous array."""
    result = empty(x.shape, x.dtype)
    return result if library("copy")(x, result) else NotImplemented


def require_all(library: Library, condition: Array) -> bool:
    """A tape ends at this call if the condition does not hold."""
    return library("integers")(memoryview(b"!"), empty(condition.shape, BOOL), condition)


def _views(library: Library, step: Step, *arrays: Array) -> Any:
    known, x = dict(zip(step.inputs, arrays, strict=True)), arrays[0]
    for op in step.ops:
        parameters = [known.get(value, value.constant) for value in op.inputs[1:]]
        view = op.primitive.compute(x, *parameters, **op.attributes)
        if owner(view) is not owner(x):
            if (x := copied(library, x)) is NotImplemented:
                return x
            view = op.primitive.compute(x, *parameters, **op.attributes)
        x = view
    return x


def _concat(library: Library, op: Op, *parts: Array) -> Any:
    axis = normalize_axis(op.attributes["axis"], parts[0].ndim)
    ends = np.cumsum([part.shape[axis] for part in parts]).tolist()
    largest = max(parts, key=np.size)  # its order in memory is kept, as channels last must be
    result = empty_like(
        largest, largest.dtype, (*largest.shape[:axis], ends[-1], *largest.shape[axis + 1 :])
    )
    pieces = zip(parts, np.split(result, ends[:-1], axis), strict=True)
    return (
        result if all(library("copy")(*pair) for pair in pieces if pair[0].size) else NotImplemented
    )


def _gather(library: Library, op: Op, x: Array, indices: Array) -> Any:
    axis = normalize_axis(op.attributes["axis"], x.ndim)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if indices.size > _FEW or not (indices.flags.c_contiguous or indices.ndim == 1):
        return NotImplemented
    result = empty((*before, indices.size, *after), x.dtype)
    done = library("gather")(
        np.moveaxis(x, axis, 0), indices.reshape(-1), np.moveaxis(result, axis, 0)
    )
    return result.reshape((*before, *indices.shape, *after)) if done else NotImplemented


def _check(library: Library, op: Op, x: Array, condition: Array) -> Any:
    return x if condition.size <= _FEW and require_all(library, condition) else NotImplemented


def _integers(library: Library, op: Op, *arrays: Array) -> Any:
    result = empty(np.broadcast_shapes(*(x.shape for x in arrays)), op.output.dtype)
    sign = memoryview(b"f" if result.dtype == FLOAT32 else _SIGNS[op.primitive])
    return (
        result
        if result.size <= _FEW and library("integers")(sign, result, *arrays)
        else NotImplemented
    )


_MOVES: dict[object, Callable[..., Any]] = {p.CONCAT: _concat, p.GATHER: _gather, p.CHECK: _check}
