"""Binds a run of steps to the layouts of what enters it. No kernel runs for that.

What follows from the shapes alone, such as a size or a mask, is computed here, once. When some
layouts change, as a decoder's caches do, only the steps that they reach are bound again.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.containers import kind_of
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import MAX_TRACKED
from quantir.runtime.native.calls import Bound
from quantir.runtime.native.views import Layout, layout, stand_in
from quantir.runtime.plan.guard import Guard
from quantir.runtime.plan.instructions import Instruction
from quantir.runtime.plan.steps import Step
from quantir.runtime.tapes import store

_FIXED_BYTES = 1 << 20  # of one result


class DeclinedError(Exception):
    """This instruction cannot be part of a tape, for these layouts."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction


@dataclass(frozen=True, slots=True)
class Fixed:
    """An operand whose elements are known. Large ones are equal only if they are one array."""

    array: Array = field(compare=False)
    key: Hashable

    @classmethod
    def of(cls, x: Array) -> "Fixed":
        view = x.view(np.ndarray)
        view.flags.writeable = False  # the caller may be given it
        is_small = x.size <= MAX_TRACKED and not x.dtype.hasobject
        return cls(view, (layout(x.shape, x.strides), x.tobytes()) if is_small else id(view))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)


Known: TypeAlias = Layout | Fixed


class Binding(NamedTuple):
    known: Mapping[int, Known]
    """By slot."""
    bounds: Sequence[Bound | None]
    """For each instruction, or None if its results are fixed."""
    changed: Sequence[int]
    """The instructions that differ from those of the binding before."""


def may_bind(step: Step) -> bool:
    pure = all(op.primitive.deterministic and not op.subgraphs() for op in step.ops)
    return pure and not any(kind_of(value.dtype) for value in (*step.inputs, *step.outputs))


def reads_only_sizes(step: Step) -> bool:
    return step.ops[-1].primitive is p.SHAPE


def for_step(known: Sequence[Known]) -> list[Layout | Array]:
    return [x.array if isinstance(x, Fixed) else x for x in known]


class Binder:
    """Of one graph's plan."""

    def __init__(self, guard: Guard, tapes: store.Tapes, constants: Mapping[int, Array]) -> None:
        self.guard, self.tapes, self.constants = guard, tapes, constants
        self._fixed: dict[int, Fixed] = {}
        self._twins: dict[Instruction, Hashable] = {}

    def bind(
        self,
        instructions: Sequence[Instruction],
        entering: Mapping[int, Known],
        last: Binding | None,
    ) -> Binding:
        known = {**last.known, **entering} if last else dict(entering)
        bounds: list[Bound | None] = list(last.bounds) if last else [None] * len(instructions)
        new = {slot for slot, x in entering.items() if not last or last.known[slot] != x}
        changed, fixed_bytes = [], 0
        for index, each in enumerate(instructions):
            if last and new.isdisjoint(each.reads):
                continue
            bounds[index], results = self.resolve(each, self.operands(each, known))
            changed.append(index)
            for slot, result in zip(each.writes, results, strict=True):
                if known.get(slot) != result:
                    new.add(slot)
                known[slot] = result
                fixed_bytes += result.array.nbytes if isinstance(result, Fixed) else 0
            if fixed_bytes > store.KEPT_BYTES:
                raise MemoryError
        return Binding(known, bounds, changed)

    def operands(self, each: Instruction, known: Mapping[int, Known]) -> tuple[Known, ...]:
        return tuple([known.get(slot) or self.constant(slot) for slot in each.reads])

    def constant(self, slot: int) -> Fixed:
        if slot not in self._fixed:
            self._fixed[slot] = Fixed.of(self.constants[slot])
        return self._fixed[slot]

    def resolve(
        self, each: Instruction, operands: tuple[Known, ...]
    ) -> tuple[Bound | None, Sequence[Known]]:
        """The step's calls, and what is then known of its results."""
        key = self._twin(each), operands
        if (found := self.tapes.kept.get(key)) is None:
            if reads_only_sizes(each.step) or all(isinstance(x, Fixed) for x in operands):
                found = None, self._evaluate(each, operands)
                self.tapes.keep(key, found, sum(x.array.nbytes for x in found[1]))
            else:
                bound = self._bind(each, operands)
                found = bound, [layout(y.shape, y.strides) for y in bound.results]
                self.tapes.keep(key, found, bound.size)
        return found

    def _twin(self, each: Instruction) -> Hashable:
        """What steps share if they do the same, as the attention of all a decoder's layers does."""
        if each not in self._twins:
            step, each.kind = each.step, self.guard.kind_of(each.step)
            read = {x for op in step.ops for x in op.inputs}
            hidden = (x.constant for x in read.difference(step.inputs))
            has_weights = any(x is not None and x.size > MAX_TRACKED for x in hidden)
            self._twins[each] = each if has_weights else (self.guard, each.kind, step.kernel)
        return self._twins[each]

    def _evaluate(self, each: Instruction, operands: Sequence[Known]) -> list[Fixed]:
        step, shapes = each.step, tuple([x.shape for x in operands])
        arrays = [
            x.array if isinstance(x, Fixed) else stand_in(x.shape, value.dtype)
            for x, value in zip(operands, step.inputs, strict=True)
        ]
        results = self.guard.run(step, each.kind or 0, arrays, shapes)
        if any(y.nbytes > _FIXED_BYTES for y in results):
            raise DeclinedError(each)
        return list(map(Fixed.of, results))

    def _bind(self, each: Instruction, operands: Sequence[Known]) -> Bound:
        step, kind, shapes = each.step, each.kind or 0, tuple([x.shape for x in operands])
        if step.bind is None or not all(isinstance(operands[n], Fixed) for n in step.contents):
            raise DeclinedError(each)
        types = self.guard.expect(step, kind, operands, shapes)
        bound: Bound | None = step.bind(for_step(operands))
        if bound is None:
            raise DeclinedError(each)
        self.guard.confirm(step, kind, shapes, types, bound.results)
        return bound
