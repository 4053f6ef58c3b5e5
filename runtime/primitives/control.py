"""Control flow. In `compute`, a nested graph arrives as a function from arrays to arrays."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from quantir.runtime.errors import InputError, ModelError
from quantir.runtime.ir.containers import either_type, kind_of
from quantir.runtime.ir.dtypes import BOOL, INT64, Array
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.ir.primitive import Accuracy, Primitive, Trait, check_dtype, check_rank
from quantir.runtime.ir.types import TensorType, plain, symbolic
from quantir.runtime.ir.writer import Writer
from quantir.runtime.limits import active_limits, reserve


class Compiled(Protocol):
    @property
    def graph(self) -> Graph: ...

    def __call__(self, arrays: Sequence[Array]) -> list[Array]: ...


def _check_scalar(value: Value, dtype: np.dtype[np.generic], what: str) -> None:
    check_dtype(value, [dtype], what)
    check_rank(value, 0, what)


def _if_type(
    condition: Value, *captured: Value, then_branch: Graph, else_branch: Graph
) -> tuple[TensorType, ...]:
    _check_scalar(condition, BOOL, "the condition")
    if len(captured) != len(then_branch.inputs) + len(else_branch.inputs):
        raise ModelError("the operands do not match the branches' inputs")
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise ModelError("the branches have different numbers of outputs")
    return tuple(
        either_type(first.type, second.type)
        for first, second in zip(then_branch.outputs, else_branch.outputs, strict=True)
    )


def _if(
    condition: Array, *captured: Array, then_branch: Compiled, else_branch: Compiled
) -> tuple[Array, ...]:
    split = len(then_branch.graph.inputs)
    return tuple(then_branch(captured[:split]) if condition else else_branch(captured[split:]))


def _export_if(
    w: Writer, condition: Value, *captured: Value, then_branch: Graph, else_branch: Graph
) -> tuple[Value, ...]:
    split = len(then_branch.inputs)
    first = w.subgraph(then_branch, captured[:split])
    second = w.subgraph(else_branch, captured[split:])
    return w.nodes("If", condition, then_branch=first, else_branch=second)


IF = Primitive(
    "if",
    _if_type,
    _if,
    foldable=False,
    export=_export_if,
    traits=Trait.MOVES,
    meaning="The results of `then_branch` if `condition` holds, and otherwise those of"
    " `else_branch`. `captured` holds the inputs of the first, then those of the second.",
)


def _loop_type(
    trips: Value, condition: Value, *operands: Value, body: Graph, carried: int
) -> tuple[TensorType, ...]:
    _check_scalar(trips, INT64, "the trip count")
    if len(body.inputs) != 1 + len(operands) or len(body.outputs) < 1 + carried:
        raise ModelError("the operands do not match the body's inputs and outputs")
    for flag in (condition, body.outputs[0]):
        _check_scalar(flag, BOOL, "the condition")
    states = [
        either_type(first.type, later.type)
        for first, later in zip(operands[:carried], body.outputs[1:], strict=False)
    ]
    for value in body.outputs[1 + carried :]:
        if kind_of(value.dtype):
            raise ModelError(f"only tensors can be stacked, not {value.type}")
    # With no iteration, a row's symbolic sizes come out as 0, so they prove nothing.
    rows = ((value.dtype, plain(value.shape)) for value in body.outputs[1 + carried :])
    stacks = [
        TensorType(dtype, None if row is None else (None, *symbolic(row))) for dtype, row in rows
    ]
    return (*states, *stacks)


@dataclass
class _Iterations:
    spent: int = 0


# Nested loops draw on the outermost one's count, or their limits would multiply.
_iterations: ContextVar[_Iterations | None] = ContextVar("iterations", default=None)


def _certain_iterations(
    trips: Array | None, condition: Array | None, captured: Sequence[Array | None], body: Graph
) -> int:
    """How many iterations a loop is sure to take, with those inside it. None is an unknown."""
    if trips is None or condition is None or not condition or trips < 1:
        return 0
    known = dict(zip(body.inputs[::-1], captured[::-1], strict=False))
    each = 1
    for op in body.ops:
        if op.primitive is LOOP:
            count, going, *operands = (known.get(value, value.constant) for value in op.inputs)
            reads = operands[op.attributes["carried"] :]
            each += _certain_iterations(count, going, reads, op.attributes["body"])
    return each * (1 if _may_stop_early(body) else int(trips))


def _may_stop_early(body: Graph) -> bool:
    return not body.outputs[0].scalar()


class _Stack:
    """Copies each row's bytes. The row itself may be a view that keeps a whole state alive."""

    def __init__(self, row: Value, certain_rows: int) -> None:
        self._dtype, self._certain_rows = row.dtype, certain_rows
        self._shape = tuple(dim if isinstance(dim, int) else 0 for dim in row.shape or ())
        self._data, self._rows = bytearray(), 0

    def extend(self, rows: Array) -> None:
        if self._rows and rows.shape[1:] != self._shape:
            raise InputError(f"cannot stack shapes {self._shape} and {rows.shape[1:]}")
        self._shape, self._rows = rows.shape[1:], self._rows + len(rows)
        if self._rows == len(rows) or self._rows > self._certain_rows:
            reserve((max(self._rows, self._certain_rows), *self._shape), rows.dtype)
        self._data += rows.tobytes()

    def array(self) -> Array:
        return np.frombuffer(self._data, self._dtype).reshape(self._rows, *self._shape)


def no_iterations(
    first: int, most: int, states: Sequence[Array], captured: Sequence[Array]
) -> tuple[int, Sequence[Array], list[Array]]:
    """A body may have a method `iterate` that does several: see tapes/iterations.py."""
    return 0, states, []


def _loop(
    trips: Array, condition: Array, *operands: Array, body: Compiled, carried: int
) -> tuple[Array, ...]:
    states: Sequence[Array] = operands[:carried]
    captured = operands[carried:]
    limits, iterations = active_limits(), _iterations.get() or _Iterations()
    certain = _certain_iterations(trips, condition, captured, body.graph)
    limits.check("loop_iterations", iterations.spent + certain, f"a loop of {certain} iterations")
    rows = 0 if _may_stop_early(body.graph) else int(trips)
    stacks = [_Stack(row, rows) for row in body.graph.outputs[1 + carried :]]
    iterate = getattr(body, "iterate", no_iterations)
    iteration, end, token = 0, int(trips), _iterations.set(iterations)
    try:
        while iteration < end and condition:
            # A kernel's last bits may depend on the layout, and a replay has only this one.
            states = [np.asarray(state, order="C") for state in states]
            most = min(end - iteration, limits.loop_iterations - iterations.spent)
            done, states, made = iterate(iteration, most, states, captured)
            iterations.spent += done or 1
            if not done:
                limits.check("loop_iterations", iterations.spent, "the loop")
                condition, *results = body([np.asarray(iteration, INT64), *states, *captured])
                states, made = results[:carried], [row[None] for row in results[carried:]]
            iteration += done or 1
            for stack, new in zip(stacks, made, strict=True):
                stack.extend(new)
    finally:
        _iterations.reset(token)
    return (*states, *(stack.array() for stack in stacks))


def _export_loop(
    w: Writer, trips: Value, condition: Value, *operands: Value, body: Graph, carried: int
) -> tuple[Value, ...]:
    iteration, *others = body.inputs
    with_condition = replace(body, inputs=(iteration, Value(condition.type), *others))
    written = w.subgraph(with_condition, operands[carried:])
    return w.nodes("Loop", trips, condition, *operands[:carried], body=written)


LOOP = Primitive(
    "loop",
    _loop_type,
    _loop,
    foldable=False,
    export=_export_loop,
    traits=Trait.MOVES,
    meaning="Runs `body` while `condition` holds, at most `trips` times. The body maps"
    " (iteration, states, captured) to (condition, states, rows), where the states begin"
    " as the first `carried` operands and the rest are captured. The results are the last"
    " states, then each row stacked along a new first axis.",
)


def _check_type(x: Value, condition: Value, *, message: str) -> TensorType:
    check_dtype(condition, [BOOL], "the condition")
    return x.type


def _check(x: Array, condition: Array, *, message: str) -> Array:
    if not condition.all():
        raise InputError(message)
    return x


def _export_check(w: Writer, x: Value, condition: Value, *, message: str) -> Value:
    w.caveat(f"bad input is no longer refused ({message})")
    return x


CHECK = Primitive(
    "check",
    _check_type,
    _check,
    export=_export_check,
    traits=Trait.SELECTS,
    meaning="`x` itself, or an InputError with `message` unless `condition` holds everywhere.",
)


ENOUGH = Primitive(
    "enough",
    lambda needed, most: TensorType(needed.dtype, needed.shape),
    lambda needed, most: needed,
    decompose=lambda b, needed, most: needed,
    accuracy=Accuracy.EXACT,
    meaning="`needed` itself: a number of steps. The graph gives the same results with `most`,"
    " which a loop can be unrolled for.",
)
