"""Runs a graph one step at a time, so that results can be looked at and replaced on the way."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantir.runtime.engine import Engine
from quantir.runtime.errors import DATA_ERRORS, QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.plan.guard import check_step
from quantir.runtime.plan.steps import Step, choose_steps


@np.errstate(all="ignore")
def run_step(step: Step, operands: Sequence[Array]) -> list[Array]:
    check_step(step, operands)
    try:
        returned = step.function(*operands)
    except (QuantirError, *DATA_ERRORS) as error:
        raise step.failure(error) from error
    return step.results(returned, operands)


@np.errstate(all="ignore")
def run_definition(step: Step, operands: Sequence[Array]) -> list[Array]:
    """What the step's operations give one by one, without its kernel."""
    return step.results(NotImplemented, operands)


class Stepper:
    """Gives a graph's named tensors on demand, running no further than it has to.

    A tensor is kept until it has been released and no step has yet to read it.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        tensors: Mapping[str, Value],
        inputs: Mapping[Value, Array],
        run: Callable[[Step, Sequence[Array]], list[Array]] = run_step,
    ) -> None:
        self.makers = {value: step for step in steps for value in step.outputs}
        self.tensors = {
            name: value
            for name, value in tensors.items()
            if value in self.makers or value in inputs or value.constant is not None
        }
        """Those of `tensors` that the steps make, and do not fuse away."""
        self._known = dict(inputs)
        self._settled = set(inputs)
        self._claims = Counter([*self.tensors.values(), *(v for s in steps for v in s.inputs)])
        self._pending = iter(steps)
        self._run = run

    @staticmethod
    def by_definition(
        graph: Graph, tensors: Mapping[str, Value], inputs: Mapping[str, Array], engine: Engine
    ) -> "Stepper":
        """One step for each operation. Only nested graphs run on the engine's kernels."""
        steps = choose_steps(replace(graph, outputs=tuple(tensors.values())), (), engine.compile)
        return Stepper(steps, tensors, {value: inputs[value.name] for value in graph.inputs})

    def __getitem__(self, name: str) -> Array:
        return self._array(self.tensors[name])

    def take_over(self, name: str, array: Array) -> None:
        """Let later steps read `array`. Of several tensors that share a value, the first counts."""
        value = self.tensors.get(name)
        if value is None or value.constant is not None or value in self._settled:
            return
        own = self._array(value)
        if (own.dtype, own.shape) == (array.dtype, array.shape):
            self._known[value] = array
            self._settled.add(value)

    def release(self, name: str) -> None:
        if name in self.tensors:
            self._drop_claim(self.tensors[name])

    def _array(self, value: Value) -> Array:
        if value.constant is not None:
            return value.constant
        while value not in self._known:
            step = next(self._pending)
            results = self._run(step, [self._array(operand) for operand in step.inputs])
            self._known.update(zip(step.outputs, results, strict=True))
            for operand in step.inputs:
                self._drop_claim(operand)
        return self._known[value]

    def _drop_claim(self, value: Value) -> None:
        self._claims[value] -= 1
        if not self._claims[value]:
            self._known.pop(value, None)
