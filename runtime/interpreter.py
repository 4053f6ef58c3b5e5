"""Runs a graph's steps in order, freeing each intermediate after its last use."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

from quantir.runtime.budget import may_prepare, preparing
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.folding import SMALL_WORK, evaluate
from quantir.runtime.ir.graph import Graph, Origin, Value
from quantir.runtime.ir.patterns import Rule
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.uses import needed_ops
from quantir.runtime.plan.guard import Guard
from quantir.runtime.plan.steps import Step, choose_steps

Timer: TypeAlias = Callable[[Step, float], None]
"""Is told the seconds that each step took."""

_PRECOMPUTED_BYTES = 64 << 10  # dequantized biases and gains, but no weights


@dataclass(slots=True)
class _Instruction:
    """A step with its values replaced by positions in the list of a run's arrays."""

    step: Step
    reads: list[int]
    writes: list[int]
    frees: list[int]
    kind: int | None = None
    checked: Hashable = None
    """The shapes that last passed the guard."""


class Interpreter:
    """A graph made ready to run. One instance may be called from many threads at once."""

    def __init__(self, graph: Graph, rules: Sequence[Rule[Step]] = ()) -> None:
        self.graph = graph = replace(graph, ops=needed_ops(graph.ops, graph.outputs))
        nested: list[Interpreter] = []

        def compile_subgraph(subgraph: Graph) -> Interpreter:
            nested.append(Interpreter(subgraph, rules))
            return nested[-1]

        self._guard = Guard()
        self._slots = {value: slot for slot, value in enumerate(graph.inputs)}
        self._initial: list[Any] = [None] * len(graph.inputs)
        self._instructions: list[_Instruction] = []
        with np.errstate(all="ignore"), preparing(graph):
            self.steps = choose_steps(graph, rules, compile_subgraph)
            for step in self.steps:
                self._add(step)
        self.all_steps: list[Step] = [
            *self.steps,
            *(s for inner in nested for s in inner.all_steps),
        ]
        """Those of nested graphs too."""
        self.relies_on_blas = any(
            Trait.PRODUCT in op.primitive.traits and not step.kernel.startswith("native")
            for step in self.all_steps
            for op in step.ops
        )
        self._results = [self._slot(value) for value in graph.outputs]
        live = set(self._results)
        for instruction in reversed(self._instructions):
            touched = {*instruction.reads, *instruction.writes}
            instruction.frees = [slot for slot in touched - live if self._initial[slot] is None]
            live |= touched

    def slow_nodes(self) -> dict[Origin, str]:
        """The nodes that just miss a fast kernel, and why. A step goes by its product, if any."""
        found = {}
        for step in (step for step in self.all_steps if step.slow):
            products = (op for op in step.ops if Trait.PRODUCT in op.primitive.traits)
            if origin := next(products, step.ops[-1]).origin:
                found[origin] = step.slow
        return found

    def _slot(self, value: Value) -> int:
        if value not in self._slots:
            self._slots[value] = len(self._initial)
            self._initial.append(value.constant)
        return self._slots[value]

    def _add(self, step: Step) -> None:
        writes = [self._slot(value) for value in step.outputs]
        arrays = evaluate(step.ops[-1], _PRECOMPUTED_BYTES, SMALL_WORK)
        if arrays is not None and may_prepare(sum(array.nbytes for array in arrays)):
            for slot, array in zip(writes, arrays, strict=True):
                self._initial[slot] = Value.of(array).constant
        else:
            reads = [self._slot(value) for value in step.inputs]
            self._instructions.append(_Instruction(step, reads, writes, []))

    def __call__(self, inputs: Sequence[Array], timer: Timer | None = None) -> list[Array]:
        """The outputs, for arrays of the inputs' types. They may be views of inputs or weights."""
        arrays = self._initial.copy()
        arrays[: len(inputs)] = inputs
        if self._instructions:
            with np.errstate(all="ignore"):
                _execute(self._instructions, self._guard, arrays, timer)
        return [arrays[slot] for slot in self._results]


def _execute(
    instructions: list[_Instruction], guard: Guard, arrays: list[Any], timer: Timer | None
) -> None:
    """In a small model this loop costs as much as the kernels, hence the cases by operand count."""
    for instruction in instructions:
        start = timer and perf_counter()
        step = instruction.step
        match instruction.reads:
            case (first,):
                operands: Sequence[Array] = (x := arrays[first],)
                shapes: Hashable = x.shape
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
