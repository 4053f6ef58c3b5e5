"""Runs many iterations of a loop's body in one replay, such as a recurrent layer's time steps."""

import math
from collections.abc import Sequence

import numpy as np

from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import INT64, Array, DType
from quantir.runtime.ir.graph import MAX_TRACKED, Graph
from quantir.runtime.ir.types import Ints
from quantir.runtime.native.calls import Bound, Calls, layout_of
from quantir.runtime.native.library import Library
from quantir.runtime.native.rules.moves import require_all
from quantir.runtime.native.views import Layout, UnsuitedError, dense_strides, layout
from quantir.runtime.plan.instructions import Instruction
from quantir.runtime.tapes.binding import (
    Binder,
    DeclinedError,
    Fixed,
    Known,
    for_step,
    may_bind,
    reads_only_sizes,
)
from quantir.runtime.tapes.linking import Tape, Wired, link

_STACKED_BYTES = 4 << 20  # of one replay's rows, since the loop may stop at any time

_Rows = list[tuple[Ints, DType]]


class Iterations:
    """The body maps (iteration, states, captured) to (condition, states, rows)."""

    def __init__(
        self, body: Graph, instructions: Sequence[Instruction], results: list[int],
        binder: Binder, library: Library,
    ) -> None:  # fmt: skip
        self._body, self._instructions, self._results = body, instructions, results
        self._binder, self._library = binder, library
        self._declined = not all(may_bind(each.step) for each in instructions)
        self._wanted: set[int] = set()
        """The slots whose elements some step must know in order to be bound."""
        for each in reversed(instructions):
            step = each.step
            if reads_only_sizes(step):
                continue
            if step.bind is None or not self._wanted.isdisjoint(each.writes):
                self._wanted.update(each.reads)
            self._wanted.update(each.reads[n] for n in step.contents)

    def run(
        self, first: int, most: int, states: Sequence[Array], captured: Sequence[Array]
    ) -> tuple[int, Sequence[Array], list[Array]]:
        """How many iterations it has done, the states after those, and their rows.

        It leaves to the caller an iteration that ends the loop or in which something is wrong.
        """
        if self._declined or any(x.dtype.hasobject for x in (*states, *captured)):
            return 0, states, []
        states = [np.array(x, order="C") for x in states]  # the tape overwrites them
        entering: list[Known] = [layout((), ()), *map(layout_of, states)]
        for slot, x in enumerate(captured, len(entering)):
            is_wanted = slot in self._wanted and x.size <= MAX_TRACKED
            entering.append(Fixed.of(x.copy("K")) if is_wanted else layout_of(x))
        key, tapes = (self, *entering), self._binder.tapes
        if key not in tapes.kept:
            made = self._tape(entering, len(states))
            tapes.keep(key, made, made[0].size() if made else 0)
        if not (found := tapes.kept.get(key)):
            return 0, states, []
        tape, rows = found
        row_bytes = sum((math.prod(shape) * dtype.itemsize for shape, dtype in rows), 8)
        count = min(most, _STACKED_BYTES // row_bytes + 1)
        stacks = [np.empty((count, *shape), dtype) for shape, dtype in rows]
        numbers = np.arange(first, first + count, dtype=INT64)
        done = tape.repeat([numbers, *states, *captured, *stacks], count) // len(tape.bounds)
        return done, states, [stack[:done] for stack in stacks]

    def _tape(self, entering: Sequence[Known], carried: int) -> tuple[Tape, _Rows] | None:
        try:
            binding = self._binder.bind(self._instructions, dict(enumerate(entering)), None)
        except DeclinedError:
            self._declined = not any(0 in x.shape for x in entering)  # an empty batch passes
            return None
        except (QuantirError, MemoryError):
            return None
        # The body ends in one more step, which stores its rows and then its states.
        ends = [binding.known.get(slot) or self._binder.constant(slot) for slot in self._results]
        dtypes = [value.dtype for value in self._body.outputs]
        rows = [(x.shape, dtype) for x, dtype in zip(ends, dtypes, strict=True)][1 + carried :]
        stacks = [layout(shape, dense_strides(shape, dtype.itemsize)) for shape, dtype in rows]
        # The stacks of rows have no slots in the body, so they get negative ones.
        places = [*range(1, 1 + carried), *range(-1, -1 - len(rows), -1)]
        fresh = {
            slot
            for each, bound in zip(self._instructions, binding.bounds, strict=True)
            for slot, y in zip(each.writes, bound.results if bound else (), strict=False)
            if y.buffer >= len(each.reads)
        }
        known = for_step([*ends, *entering[1 : 1 + carried], *stacks])
        try:
            storing = self._store(known, dtypes + dtypes[1:], places, fresh)
        except (UnsuitedError, QuantirError):
            return None
        advances = {slot: INT64.itemsize * (slot == 0) for slot in range(len(entering))}
        for slot, (shape, dtype) in zip(places[carried:], rows, strict=True):
            advances[slot] = math.prod(shape) * dtype.itemsize
        bounds, last = [*binding.bounds, storing], Wired([*self._results, *places], [])
        linked = link([*self._instructions, last], bounds, advances, ())
        return Tape(binding, bounds, linked, {}), rows

    def _store(
        self,
        known: Sequence[Layout | Array],
        dtypes: Sequence[DType],
        places: Sequence[int],
        fresh: set[int],
    ) -> Bound:
        """`known` has the body's results, and then the `places` of all but the condition."""
        calls = Calls(self._library, known, None)
        going, *views = calls.views(dtypes)
        if isinstance(going.buffer, int) or not going.buffer:
            require_all(calls, going)
        copies = []
        pairs = zip(self._results[1:], places, views, views[len(places) :], strict=False)
        for slot, place, new, old in pairs:
            if new.shape != old.shape:
                raise UnsuitedError
            if slot == place or not new.size:
                continue
            may_lie_in_a_state = slot not in fresh and place > 0  # which is overwritten first
            copies.append((calls.copy(new) if may_lie_in_a_state else new, old))
        for pair in reversed(copies):
            calls("copy", *pair)
        return calls.finish([])
