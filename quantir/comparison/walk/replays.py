"""Calls a model again and again as a program would, so that its tapes are built and replayed."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import count

import numpy as np

from quantir.comparison.bounds.findings import Finding
from quantir.comparison.differences import measure
from quantir.comparison.results import Status
from quantir.comparison.walk.containers import as_fed
from quantir.data.array_files import flattened
from quantir.model import Model
from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.plan.stopping import check_stop, stopping_when

# A call may cut the plan, so that the next has other tapes. Other values show a stale buffer.
_CALLS = (
    *["these inputs", "rotated inputs"] * 2,
    *["smaller inputs"] * 2,
    *["larger inputs"] * 2,
    *["these inputs", "rotated inputs"],
)


def check_replays(model: Model, inputs: Mapping[str, Array]) -> Finding | None:
    """The first output in which a call departs from the run step by step, by any bit."""
    if not (names := _repeatable(model.graph)):
        return None
    cases, budget = {}, math.inf
    for kind, arrays in _variants(model.graph, inputs):
        feeds = {name: as_fed(x) for name, x in arrays.items()}
        steps_taken = count()
        # A run that can be stopped uses no tape at any depth. The model may refuse a variant, and
        # one may keep a loop from ending.
        with suppress(QuantirError), stopping_when(partial(_is_over, steps_taken, budget)):
            cases[kind] = feeds, model._run(feeds, None, check_stop)
        if arrays is inputs:
            budget = 4 * next(steps_taken) + 1000
    for number, kind in enumerate(filter(cases.__contains__, _CALLS), 1):
        feeds, steps = cases[kind]
        results = model.run(feeds)
        expected, found = (flattened({n: run[n] for n in names}) for run in (steps, results))
        for name in expected | found:
            pair = expected.get(name, np.empty(0)), found.get(name, np.empty(0))
            if pair[0].shape != pair[1].shape or pair[0].tobytes() != pair[1].tobytes():
                note = f"call {number}, on {kind}, departs from quantir's run step by step"
                return Finding(Status.MISMATCH, measure(name, *pair[::-1]), note, pair)
        for array in flattened(results).values():  # which are the caller's own
            array.reshape(-1).view(np.uint8).fill(0x55)
    return None


def _is_over(steps_taken: Iterator[int], budget: float) -> bool:
    return next(steps_taken) > budget


def _repeatable(graph: Graph) -> list[str]:
    """The outputs that rest neither on random numbers nor on a back end's function."""
    loose = set[Value]()
    for op in graph.ops:
        within = [op, *(inner for body in op.subgraphs().values() for inner in body.walk())]
        varies = any(not x.primitive.deterministic or x.attributes.get("function") for x in within)
        loose.update(op.outputs if varies or not loose.isdisjoint(op.inputs) else ())
    return [n for n, v in zip(graph.output_names, graph.outputs, strict=True) if v not in loose]


def _variants(
    graph: Graph, inputs: Mapping[str, Array]
) -> Iterator[tuple[str, Mapping[str, Array]]]:
    """Each is made of the given values, so that an index stays within its table."""
    yield "these inputs", inputs
    yield "rotated inputs", {name: np.roll(x, 1) for name, x in inputs.items()}
    for kind, change in (
        ("smaller inputs", lambda size: size - (size > 1)),
        ("larger inputs", lambda size: size + (size == 1)),
    ):
        arrays = {v.name: _resized(inputs[v.name], v, change) for v in graph.inputs}
        if any(x.shape != inputs[name].shape for name, x in arrays.items()):
            yield kind, arrays


def _resized(x: Array, value: Value, change: Callable[[int], int]) -> Array:
    dims = zip(x.shape, value.shape or (None,) * x.ndim, strict=True)
    return np.resize(x, [size if isinstance(dim, int) else change(size) for size, dim in dims])
