"""Sequences and optionals at import.

Where a container's elements are known, they are its `contents`, and converters use them directly.
Nothing then reads the container, so it stays in the graph only for those who ask for it by name.
"""

from collections.abc import Sequence

import numpy as np

from quantir.op_converters.shared.loop_builder import Body, build_loop
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.containers import (
    Kind,
    container_of,
    either_type,
    is_empty,
    kind_of,
    without_sizes,
)
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import TensorType

MOST_KNOWN = 256
"""The longest sequence that is followed element by element."""


def known_elements(container: Value) -> list[Value] | None:
    if is_empty(container.type):
        return []
    return None if container.contents is None else list(container.contents)


def holding(container: Value, elements: Sequence[Value]) -> Value:
    """The container, with a note of its elements."""
    if len(elements) <= MOST_KNOWN:
        container.contents = np.fromiter(elements, object)
    return container


def sequence_of(b: Builder, elements: Sequence[Value]) -> Value:
    return holding(b.emit(p.SEQUENCE, *elements, dtype=elements[0].dtype), elements)


def optional_of(b: Builder, element: Value) -> Value:
    return holding(b.emit(p.OPTIONAL, element, dtype=element.dtype), [element])


def unwrapped(b: Builder, value: Value) -> Value:
    """The element of an optional, and any other value as it is."""
    if kind_of(value.dtype) is not Kind.OPTIONAL:
        return value
    known = known_elements(value)
    return known[0] if known else b.emit(p.OPTIONAL_GET_ELEMENT, value)


def _lacks_wrapping(given: TensorType, other: TensorType) -> bool:
    return kind_of(other.dtype) is Kind.OPTIONAL and kind_of(given.dtype) is not Kind.OPTIONAL


def wrapped_like(b: Builder, value: Value, other: TensorType) -> Value:
    """Where control flow meets an optional with a plain value, the plain one is a full optional."""
    return optional_of(b, value) if _lacks_wrapping(value.type, other) else value


def loop_with_containers(
    b: Builder, trips: Value, condition: Value, initial: Sequence[Value], body: Body
) -> list[Value]:
    """`build_loop`, repeated until the body is built for all that its containers may hold."""
    assumed = [without_sizes(value.type) for value in initial]

    def step(inner: Builder, iteration: Value, states: list[Value]) -> list[Value]:
        for state, known in zip(states, assumed, strict=True):
            state.type = known if kind_of(known.dtype) else state.type
        results = list(body(inner, iteration, states))
        for index, given in enumerate(results[1 : 1 + len(states)]):
            result = wrapped_like(inner, given, assumed[index])
            if _lacks_wrapping(needed[index], result.type):
                needed[index] = container_of(Kind.OPTIONAL, needed[index])
            if kind_of(result.dtype):
                needed[index] = either_type(needed[index], result.type)
            # A round that will be repeated has only to pass the loop's type rule.
            results[1 + index] = result if needed[index] == assumed[index] else states[index]
        return results

    while True:
        needed, first = list(assumed), len(b.ops)
        states = [wrapped_like(b, *pair) for pair in zip(initial, assumed, strict=True)]
        results = build_loop(b, trips, condition, states, step)
        if needed == assumed:
            return results
        del b.ops[first:]
        assumed = needed
