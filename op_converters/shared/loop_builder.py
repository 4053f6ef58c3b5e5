"""Builds the loops that Loop, Scan and the recurrent operators become."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Shape, either_shape, unknown_shape

Body: TypeAlias = Callable[[Builder, Value, list[Value]], Sequence[Value]]
"""Maps the iteration number and the states to: whether to go on, new states, rows to stack."""


def build_loop(
    b: Builder, trips: Value, condition: Value, initial: Sequence[Value], body: Body
) -> list[Value]:
    """The final states, then the stacked rows.

    A state may grow from one iteration to the next, so the body is told only its rank. If even
    that changes, the body is built again without it.
    """
    shapes: list[Shape | None] = [v.shape and unknown_shape(v.rank) for v in initial]
    while True:
        inner = b.nested()
        iteration = inner.input("", INT64, ())
        states = [inner.input("", v.dtype, shape) for v, shape in zip(initial, shapes, strict=True)]
        results = body(inner, iteration, states)
        if len(results) <= len(states):
            raise ModelError(f"the body has too few outputs for {len(states)} carried values")
        later = [either_shape(s, v.shape) for s, v in zip(shapes, results[1:], strict=False)]
        if later == shapes:
            break
        shapes = later
    graph, captured = inner.close(results)
    operands = (trips, condition, *initial, *captured)
    return list(b.emit_many(p.LOOP, *operands, body=graph, carried=len(initial)))


def repeat(b: Builder, trips: Value, initial: Sequence[Value], body: Body) -> list[Value]:
    """A loop that never stops early. Its `body` gives only new states and rows."""
    always = b.constant(True)
    return build_loop(b, trips, always, initial, lambda *arguments: [always, *body(*arguments)])
