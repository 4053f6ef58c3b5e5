"""Steps with their values replaced by places in the list of a run's arrays, run one by one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from quantir.runtime.ir.dtypes import Array
from quantir.runtime.plan.guard import Guard
from quantir.runtime.plan.steps import Step

Timer: TypeAlias = Callable[[Step, float], None]
"""Is told the seconds that each step took."""


@dataclass(slots=True, eq=False)
class Instruction:
    step: Step
    reads: list[int]
    writes: list[int]
    frees: list[int]
    kind: int | None = None
    checked: Hashable = None
    """The shapes that last passed the guard."""


def execute(
    instructions: Sequence[Instruction], guard: Guard, arrays: list[Any], timer: Timer | None = None
) -> None:
    """In a small model this loop costs as much as the kernels, hence the cases by operand count."""
    for instruction in instructions:
        start = timer and perf_counter()
        step = instruction.step
        match instruction.reads:
            case (first,):
                operands: Sequence[Array] = (x := arrays[first],)
                shapes: Hashable = (x.shape,)
            case (first, second):
                operands = (x := arrays[first], y := arrays[second])
                shapes = (x.shape, y.shape)
            case reads:
                operands = [arrays[slot] for slot in reads]
                shapes = tuple([x.shape for x in operands])
        if shapes == instruction.checked:
            try:
                result = step.function(*operands)
            except Exception as error:
                step.fail(error)
        else:
            if instruction.kind is None:
                instruction.kind = guard.kind_of(step)
            result = tuple(guard.run(step, instruction.kind, operands, shapes))
            instruction.checked = shapes
        if type(result) is np.ndarray:
            arrays[instruction.writes[0]] = result
        else:
            for slot, array in zip(instruction.writes, step.results(result, operands), strict=True):
                arrays[slot] = array
        for slot in instruction.frees:
            arrays[slot] = None
        if timer and start:
            timer(step, perf_counter() - start)
