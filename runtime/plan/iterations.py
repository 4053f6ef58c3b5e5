"""Runs many iterations of a loop's body in one replay, such as a recurrent layer's time steps."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from quantir.runtime.ir.dtypes import INT64, Array
from quantir.runtime.plan.instructions import Instruction
from quantir.runtime.plan.segments import KEPT_TAPES, Context, Tape, may_record

_WORTH_RECORDING = 24  # iterations, for shapes that may never come again
_STACKED_BYTES = 4 << 20  # of one replay's rows, since the loop may stop at any time


class Iterations:
    """The body maps (iteration, states, captured) to (condition, states, rows)."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        initial: list[Any],
        results: list[int],
        context: Context,
    ) -> None:
        self._instructions, self._initial, self._results = instructions, initial, results
        self._context, self._declined = context, not all(map(may_record, instructions))
        self._tapes: dict[Hashable, tuple[Tape, list[Array]] | None] = {}

    def run(
        self, first: int, most: int, states: Sequence[Array], captured: Sequence[Array]
    ) -> tuple[int, Sequence[Array], list[Array]]:
        """How many iterations it has done, the states after those, and their rows.

        It leaves to the caller an iteration that ends the loop or in which something is wrong.
        """
        if self._declined or any(x.dtype.hasobject for x in (*states, *captured)):
            return 0, states, []
        states = [np.array(x, order="C") for x in states]  # the tape overwrites them
        key = tuple([(x.shape, x.strides) for x in (*states, *captured)])
        if not self._tapes.get(key) and (key in self._tapes or most >= _WORTH_RECORDING):
            self._keep(key, self._record(first, states, captured))
        if not (found := self._tapes.get(key)):
            self._keep(key, None)
            return 0, states, []
        tape, rows = found
        count = min(most, _STACKED_BYTES // sum((row.nbytes for row in rows), 8) + 1)
        stacks = [np.empty((count, *row.shape), row.dtype) for row in rows]
        numbers = np.arange(first, first + count, dtype=INT64)
        done = tape.repeat(count, [numbers, *states, *captured, *stacks])
        return done, states, [stack[:done] for stack in stacks]

    def _keep(self, key: Hashable, found: tuple[Tape, list[Array]] | None) -> None:
        if len(self._tapes) >= KEPT_TAPES:
            self._tapes = {}
        self._tapes[key] = found

    def _record(
        self, iteration: int, states: Sequence[Array], captured: Sequence[Array]
    ) -> tuple[Tape, list[Array]] | None:
        recording, arrays = self._context.new_recording(), self._initial.copy()
        inputs = [recording.input(np.array(iteration, INT64), INT64.itemsize)]
        inputs += map(recording.input, (*states, *captured))
        arrays[: len(inputs)] = inputs
        for slot in filter(self._context.constants.__contains__, self._results):
            recording.fix(arrays[slot])
        if not all(self._context.record(recording, each, arrays) for each in self._instructions):
            self._declined = True
            return None
        going, *results = (arrays[slot] for slot in self._results)
        rows = results[len(states) :]
        pairs = [
            (new, old)
            for new, old in zip(results, inputs[1 : 1 + len(states)], strict=False)
            if new is not old
        ]
        if not going:
            return None
        # One state's copy must not overwrite another's source.
        fits = all(new.shape == old.shape and not recording.is_input(new) for new, old in pairs)
        fits = fits and (recording.is_fixed(going) or recording.require(going))
        stacked = [
            (row, recording.input(np.empty(row.shape, row.dtype), row.nbytes)) for row in rows
        ]
        self._declined = not (fits and all(recording.copy(*pair) for pair in stacked + pairs))
        return None if self._declined else (recording.finish([]), rows)
