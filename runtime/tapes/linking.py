"""Makes a tape of bound steps: gives each buffer a place, in an arena or in an array of its own."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from quantir.runtime.ir.dtypes import Array, DType
from quantir.runtime.native.calls import Bound
from quantir.runtime.native.library import arena, empty, replay
from quantir.runtime.native.views import View
from quantir.runtime.plan.instructions import Instruction
from quantir.runtime.tapes.binding import Binder, Binding, Fixed, for_step

_ALIGNMENT = 64
_TAPE_BYTES, _LINK_BYTES = 200, 800  # of Python's objects, for each step
_SPARE_BYTES = 256  # so that a small tensor that grows with each token seldom needs a new place


@dataclass(eq=False)
class _Buffer:
    size: int = 0
    array: int | None = None
    """Its place among a replay's arrays. Those that have none share the arena."""
    offset: int = 0
    advance: int = 0
    uses: list[int] = field(default_factory=list)


class Link(NamedTuple):
    """Where all buffers lie. It holds for other sizes too, as long as the steps still `fit`."""

    places: tuple[bytes, ...]
    """For each instruction: see `Place` in c/tape.h."""
    buffers: Mapping[tuple[int, int], _Buffer]
    """By the instruction and its own number for them."""
    given_out: Sequence[tuple[int, int]]
    """Those that hold a result. Among the arrays they follow the inputs, before the arena."""
    results: Mapping[int, tuple[int, int]]
    """By slot, the array and the offset."""
    arena_bytes: int
    has_parts_in_place: bool

    def fits(self, index: int, old: Bound | None, new: Bound | None) -> bool:
        if not (old and new):
            return old is new
        if _flow(old) != _flow(new):
            return False
        pairs = ((self.buffers[index, n], each) for n, each in enumerate(new.buffers))
        return all(own.array is not None or _bytes(*each) <= own.size for own, each in pairs)


def _flow(bound: Bound) -> object:
    """All that a link depends on, but for the buffers' sizes."""
    return [(y.buffer, y.offset) for y in bound.results], len(bound.buffers), bool(bound.calls)


def _bytes(shape: Sequence[int], dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


class Wired(NamedTuple):
    """The slots of an instruction."""

    reads: Sequence[int]
    writes: Sequence[int]


class _Part(NamedTuple):
    """Of a concatenation. Its producer writes it where it belongs."""

    producer: int
    whole: tuple[int, int]


def link(
    instructions: Sequence[Instruction | Wired],
    bounds: Sequence[Bound | None],
    inputs: Mapping[int, int],
    outputs: Iterable[int],
    parts: Sequence[_Part] = (),
) -> Link:
    """`inputs` has for each slot the bytes by which it moves on with each round."""
    nowhere = _Buffer(array=0), 0
    where = {slot: (_Buffer(0, n, 0, inputs[slot]), 0) for n, slot in enumerate(inputs)}
    buffers = {
        (index, n): _Buffer(-(-(_bytes(*each) + _SPARE_BYTES) // _ALIGNMENT) * _ALIGNMENT)
        for index, bound in enumerate(bounds)
        for n, each in enumerate(bound.buffers if bound else ())
    }
    owners = {buffer: key for key, buffer in buffers.items()}
    buffers.update({(part.producer, 0): buffers[part.whole] for part in parts})
    tables: list[list[tuple[_Buffer, int]]] = []
    for index, (each, bound) in enumerate(zip(instructions, bounds, strict=True)):
        tables.append(table := [])
        if bound:
            table += [where.get(slot, nowhere) for slot in each.reads]
            table += [(buffers[index, n], 0) for n in range(len(bound.buffers))]
            for buffer, _ in table if bound.calls else ():
                buffer.uses.append(index)
            for slot, y in zip(each.writes, bound.results, strict=True):
                buffer, offset = table[y.buffer]
                where[slot] = buffer, offset + y.offset
    given_out: list[tuple[int, int]] = []
    results = {}
    for slot in filter(where.__contains__, outputs):
        buffer, offset = where[slot]
        if buffer.array is None:
            buffer.array = len(inputs) + len(given_out)
            given_out.append(owners[buffer])
        results[slot] = buffer.array, offset
    arena_bytes = _share_arena([x for x in owners if x.array is None and x.uses])
    last = len(inputs) + len(given_out)

    def encoded(table: list[tuple[_Buffer, int]]) -> bytes:
        rows = ((last if x.array is None else x.array, x.offset + at, x.advance) for x, at in table)
        return array("q", [number for row in rows for number in row]).tobytes()

    return Link(tuple(map(encoded, tables)), buffers, given_out, results, arena_bytes, bool(parts))


def _share_arena(buffers: Sequence[_Buffer]) -> int:
    """Each takes the lowest gap that is free at its first use, so few bytes are ever touched."""
    live: list[tuple[int, int, int]] = []  # start, end, last use
    for buffer in sorted(buffers, key=lambda each: each.uses[0]):
        live = sorted(each for each in live if each[2] >= buffer.uses[0])
        for start, end, _ in live:
            if start - buffer.offset >= buffer.size:
                break
            buffer.offset = end
        live.append((buffer.offset, buffer.offset + buffer.size, buffer.uses[-1]))
    return max((each.offset + each.size for each in buffers), default=0)


def in_place(
    binder: Binder, instructions: Sequence[Instruction], binding: Binding, outputs: Iterable[int]
) -> tuple[list[Bound | None], list[_Part]]:
    """The steps, with those that only a concatenation reads writing straight into it."""
    bounds, parts = list(binding.bounds), []
    reads = Counter([*outputs, *(slot for each in instructions for slot in each.reads)])
    makers = {each.writes[0]: n for n, each in enumerate(instructions) if len(each.writes) == 1}
    wholes = ((index, bound) for index, bound in enumerate(binding.bounds) if bound)
    for index, whole in wholes:
        spared = set()
        for place, target, call in whole.parts:
            slot = instructions[index].reads[place]
            if reads[slot] > 1 or slot not in makers or not binding.bounds[makers[slot]]:
                continue
            each = instructions[producer := makers[slot]]
            operands = for_step(binder.operands(each, binding.known))
            placed = each.step.bind and each.step.bind(operands, target)
            if placed and placed.results[0] == target._replace(buffer=len(each.reads)):
                bounds[producer] = placed
                spared.add(id(call))
                number = int(target.buffer) - len(instructions[index].reads)
                parts.append(_Part(producer, (index, number)))
        if spared:
            bounds[index] = replace(whole, calls=[x for x in whole.calls if id(x) not in spared])
    return bounds, parts


class Tape:
    """Stands for a run of steps, on inputs with the layouts that they were bound to."""

    def __init__(
        self,
        binding: Binding,
        bounds: Sequence[Bound | None],
        link: Link,
        outputs: Mapping[int, DType],
    ) -> None:
        self.binding, self.bounds, self.link = binding, bounds, link
        self._codes = tuple([bound.code if bound else b"" for bound in bounds])
        self._buffers = [own.buffers[n] for index, n in link.given_out if (own := bounds[index])]
        self._results: list[View | Array] = []
        for slot, dtype in outputs.items():
            known = binding.known[slot]
            if isinstance(known, Fixed):
                self._results.append(known.array)
            else:
                self._results.append(View(*link.results[slot], dtype, known.shape, known.strides))

    def size(self, last: "Tape | None" = None) -> int:
        """The bytes that it keeps, beyond those of the binding's steps and of the `last` tape."""
        pairs = zip(self.bounds, self.binding.bounds, strict=False)
        own = (bound.size for bound, shared in pairs if bound and bound is not shared)
        has_own_link = last is None or last.link is not self.link
        return (_TAPE_BYTES + _LINK_BYTES * has_own_link) * len(self.bounds) + sum(own)

    def repeat(self, inputs: list[Array], rounds: int) -> int:
        """The number of steps that were done before a kernel declined, as for a bad index."""
        return replay(
            self._codes, self.link.places, [*inputs, arena(self.link.arena_bytes)], rounds
        )

    def __call__(self, inputs: list[Array]) -> list[Array] | int:
        """The results, or else the place of the step at which a kernel has declined."""
        arrays = inputs + [empty(*each) for each in self._buffers]
        if (done := self.repeat(arrays, 1)) < len(self._codes):
            return done
        results = []
        for y in self._results:
            if not isinstance(y, View):
                results.append(y)
            elif (place := int(y.buffer)) < len(inputs):
                results.append(y.within(inputs[place]))
            else:
                results.append(np.ndarray(y.shape, y.dtype, arrays[place], y.offset, y.strides))
        return results
