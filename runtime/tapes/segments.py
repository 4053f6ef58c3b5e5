"""Runs of steps that are replayed from a tape, without Python between their kernels.

A plan is cut into segments around the steps that only numpy can do. A segment has a tape for each
set of layouts that it meets. It is cut again, for good, around each step that declines some.
"""

from collections.abc import Collection, Container, Iterator, Sequence
from itertools import groupby
from typing import Any

from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.native.calls import layout_of
from quantir.runtime.plan.instructions import Instruction, execute
from quantir.runtime.tapes.binding import (
    Binder,
    DeclinedError,
    Fixed,
    Known,
    may_bind,
    reads_only_sizes,
)
from quantir.runtime.tapes.linking import Tape, in_place, link

_ENTERING_BYTES = 64 << 10  # of what follows from shapes. A tape is for the contents of so many


def segments(instructions: Sequence[Instruction], binder: Binder) -> list["Segment"]:
    fixed, apart = set(binder.constants), set()
    for each in instructions:
        step = each.step
        if not may_bind(step):
            apart.add(each)
        elif reads_only_sizes(step) or fixed.issuperset(each.reads):
            fixed.update(each.writes)
        elif not step.bind or not fixed.issuperset(each.reads[n] for n in step.contents):
            apart.add(each)
    return list(Segment(instructions, binder, fixed, taped=True).cut(apart))


class Segment:
    def __init__(
        self,
        instructions: Sequence[Instruction],
        binder: Binder,
        fixed: Container[int],
        *,
        taped: bool,
    ) -> None:
        """`fixed` has the slots that follow from shapes."""
        self.instructions, self._binder = instructions, binder
        self._fixed, self._taped = fixed, taped
        made = {
            slot: value.dtype
            for each in instructions
            for slot, value in zip(each.writes, each.step.outputs, strict=True)
        }
        read = dict.fromkeys(slot for each in instructions for slot in each.reads)
        freed = {slot for each in instructions for slot in each.frees}
        self._inputs = [slot for slot in read if slot not in made and slot not in binder.constants]
        self._by_contents = [n for n, slot in enumerate(self._inputs) if slot in fixed]
        self._outputs = {slot: dtype for slot, dtype in made.items() if slot not in freed}
        self._frees = sorted(freed - made.keys())

    def run(self, arrays: list[Any]) -> Collection[Instruction]:
        """Gives the instructions around which the segment should be cut."""
        declined: Collection[Instruction] = ()
        if self._taped:
            inputs = [arrays[slot] for slot in self._inputs]
            try:
                results = self._tape(inputs)(inputs)
            except DeclinedError as error:
                if all(x.size for x in inputs):  # no kernel takes an empty batch, but that passes
                    return {error.instruction, *self._declining(arrays)}
            except (QuantirError, MemoryError):  # the steps say what is wrong, and where
                pass
            else:
                if isinstance(results, int):
                    declined = [self.instructions[results]]
                else:
                    for slot, array in zip(self._outputs, results, strict=True):
                        arrays[slot] = array
                    for slot in self._frees:
                        arrays[slot] = None
                    return ()
        execute(self.instructions, self._binder.guard, arrays)
        return declined

    def cut(self, around: Collection[Instruction]) -> Iterator["Segment"]:
        if not any(each in around for each in self.instructions):
            yield self
            return
        for apart, run in groupby(self.instructions, lambda each: each in around):
            instructions = list(run)
            has_kernels = any(each.step.kernel.startswith("native") for each in instructions)
            taped = self._taped and not apart and (has_kernels or len(instructions) > 1)
            yield Segment(instructions, self._binder, self._fixed, taped=taped)

    def _known(self, slot: int, x: Array) -> Known:
        is_fixed = slot in self._fixed and x.nbytes <= _ENTERING_BYTES
        return Fixed.of(x.copy("K")) if is_fixed else layout_of(x)

    def _tape(self, inputs: Sequence[Array]) -> Tape:
        known = (inputs[n] for n in self._by_contents)
        contents = [x.tobytes() for x in known if x.nbytes <= _ENTERING_BYTES]
        key = self, *[(x.shape, x.strides, type(x)) for x in inputs], *contents
        tapes = self._binder.tapes
        tape: Tape | None = tapes.kept.get(key)
        if tape is None:
            tape = self._new_tape(inputs, last := tapes.kept.get(self))
            tapes.keep(key, tape, tape.size(last) + sum(map(len, contents)))
            tapes.keep(self, tape)
        return tape

    def _new_tape(self, inputs: Sequence[Array], last: Tape | None) -> Tape:
        entering = {
            slot: self._known(slot, x) for slot, x in zip(self._inputs, inputs, strict=True)
        }
        binding = self._binder.bind(self.instructions, entering, last.binding if last else None)
        bounds = binding.bounds
        if last and not last.link.has_parts_in_place:
            fitting = (last.link.fits(n, last.bounds[n], bounds[n]) for n in binding.changed)
            if all(fitting):
                return Tape(binding, bounds, last.link, self._outputs)
        bounds, parts = in_place(self._binder, self.instructions, binding, self._outputs)
        advances = dict.fromkeys(self._inputs, 0)
        linked = link(self.instructions, bounds, advances, self._outputs, parts)
        return Tape(binding, bounds, linked, self._outputs)

    def _declining(self, arrays: list[Any]) -> Iterator[Instruction]:
        """Runs the steps one by one, so that one cut serves for all that decline."""
        binder = self._binder
        for each in self.instructions:
            fed = (slot for slot in each.reads if slot not in binder.constants)
            known = {slot: self._known(slot, arrays[slot]) for slot in fed}
            try:
                binder.resolve(each, binder.operands(each, known))
            except (DeclinedError, QuantirError, MemoryError):
                yield each
            execute([each], binder.guard, arrays)
