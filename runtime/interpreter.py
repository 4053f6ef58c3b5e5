"""Runs a graph's steps in order, freeing each intermediate after its last use."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from quantir.runtime.budget import may_prepare, preparing
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.evaluation import SMALL_WORK, evaluate
from quantir.runtime.ir.graph import Graph, Origin, Value
from quantir.runtime.ir.patterns import Rule
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.uses import needed_ops
from quantir.runtime.mapping import mapped_files
from quantir.runtime.native.library import Library
from quantir.runtime.plan.guard import Guard
from quantir.runtime.plan.instructions import Instruction, Timer, execute
from quantir.runtime.plan.steps import Donated, Step, choose_steps
from quantir.runtime.tapes.binding import Binder
from quantir.runtime.tapes.iterations import Iterations
from quantir.runtime.tapes.segments import Segment, segments
from quantir.runtime.tapes.store import Tapes

_PRECOMPUTED_BYTES = 64 << 10  # dequantized biases and gains, but no weights


class Interpreter:
    """A graph made ready to run. One instance may be called from many threads at once."""

    def __init__(
        self,
        graph: Graph,
        rules: Sequence[Rule[Step]] = (),
        library: Library | None = None,
        tapes: Tapes | None = None,
    ) -> None:
        """With the `library` of its native rules, runs of steps are replayed: see tapes/."""
        tapes = tapes or Tapes()
        self.graph = graph = replace(graph, ops=needed_ops(graph.ops, graph.outputs))
        nested: dict[Graph, Interpreter] = {}

        def compile_subgraph(subgraph: Graph) -> Interpreter:
            nested[subgraph] = Interpreter(subgraph, rules, library, tapes)
            return nested[subgraph]

        self.files = mapped_files(graph)
        self._guard = Guard()
        self._slots = {value: slot for slot, value in enumerate(graph.inputs)}
        self._initial: list[Any] = [None] * len(graph.inputs)
        self._instructions: list[Instruction] = []
        with np.errstate(all="ignore"), preparing(graph):
            self.steps = choose_steps(graph, rules, compile_subgraph)
            for step in self.steps:
                self._add(step)
        self.all_steps: list[Step] = [
            *self.steps,
            *(s for inner in nested.values() for s in inner.all_steps),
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
        self._segments: list[Segment] = []
        self.iterations: Iterations | None = None
        """For a graph that is a loop's body."""
        if library:
            constants = {slot: x for slot, x in enumerate(self._initial) if x is not None}
            binder = Binder(self._guard, tapes, constants)
            self._segments = segments(self._instructions, binder)
            self.iterations = Iterations(graph, self._instructions, self._results, binder, library)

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
            self._instructions.append(Instruction(step, reads, writes, []))

    def __call__(self, inputs: Sequence[Array], timer: Timer | None = None) -> list[Array]:
        """The outputs, for arrays of the inputs' types. They may be views of inputs or weights."""
        arrays = self._initial.copy()
        arrays[: len(inputs)] = inputs
        with np.errstate(all="ignore"):
            if timer or not self._segments:
                execute(self._instructions, self._guard, arrays, timer)
            else:
                for segment in self._segments:
                    if around := segment.run(arrays):
                        self._cut(around)
        return [arrays[slot] for slot in self._results]

    def donate(self, inputs: list[Array], buffers: Mapping[tuple[str, str], Array]) -> None:
        """Lets steps work in place. Each buffer is an input's memory and an output's, by name."""
        for place, names in self._overwritable:
            if (buffer := buffers.get(names)) is not None:
                inputs[place] = buffer.view(Donated)

    @cached_property
    def _overwritable(self) -> list[tuple[int, tuple[str, str]]]:
        reads = Counter([*self._results, *(s for each in self._instructions for s in each.reads)])
        names = dict(zip(self._results, self.graph.output_names, strict=True))
        return [
            (slot, (self.graph.inputs[slot].name, names[each.writes[result]]))
            for each in self._instructions
            for operand, result in each.step.overwrites
            if (slot := each.reads[operand]) < len(self.graph.inputs)
            and reads[slot] == 1
            and each.writes[result] in names
        ]

    def _cut(self, around: Collection[Instruction]) -> None:
        self._segments = [part for segment in self._segments for part in segment.cut(around)]
