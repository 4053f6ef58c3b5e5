"""Runs a graph one step at a time, so that results can be looked at and replaced on the way."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantir.runtime.engine import Engine
from quantir.runtime.errors import DATA_ERRORS, InputError, LimitError, QuantirError, explain
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph, Value
from quantir.runtime.plan.guard import check_step
from quantir.runtime.plan.steps import Step, choose_steps, run_ops


def run_step(step: Step, operands: Sequence[Array]) -> list[Array]:
    check_step(step, operands)
    result = _guarded(step, lambda: step.function(*operands))
    return run_definition(step, operands) if result is NotImplemented else _as_arrays(result)


def run_definition(step: Step, operands: Sequence[Array]) -> list[Array]:
    """What the step's operations give one by one, without its kernel."""
    known = dict(zip(step.inputs, operands, strict=True))
    return _as_arrays(_guarded(step, lambda: run_ops(step.ops, known)))


def _guarded(step: Step, compute: Callable[[], object]) -> object:
    try:
        with np.errstate(all="ignore"):
            return compute()
    except (QuantirError, *DATA_ERRORS) as error:
        kind = LimitError if isinstance(error, LimitError | MemoryError) else InputError
        raise kind(f"{step.ops[-1].where}: {explain(error)}") from error


def _as_arrays(result: object) -> list[Array]:
    return [np.asarray(array) for array in (result if isinstance(result, tuple) else (result,))]


class Stepper:
    """Gives the `wanted` values on demand, running no further than it has to."""

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        wanted: Iterable[Value],
        inputs: Mapping[str, Array],
        run: Callable[[Step, Sequence[Array]], list[Array]] = run_step,
    ) -> None:
        self.graph = graph
        self._wanted = set(wanted)
        self._known = {value: inputs[value.name] for value in graph.inputs}
        self._settled = set(graph.inputs)
        self._makers = {value: step for step in steps for value in step.outputs}
        self._last_readers = {value: step for step in steps for value in step.inputs}
        self._pending = iter(steps)
        self._run = run

    @staticmethod
    def by_definition(
        graph: Graph, wanted: Iterable[Value], inputs: Mapping[str, Array], engine: Engine
    ) -> "Stepper":
        """One step for each operation. Only nested graphs run on the engine's kernels."""
        outputs = tuple(wanted)
        steps = choose_steps(replace(graph, outputs=outputs), (), engine.compile)
        return Stepper(graph, steps, outputs, inputs)

    def maker(self, value: Value) -> Step | None:
        return self._makers.get(value)

    def __getitem__(self, value: Value) -> Array:
        if value.constant is not None:
            return value.constant
        while value not in self._known:
            self._advance(next(self._pending))
        return self._known[value]

    def __setitem__(self, value: Value, array: Array) -> None:
        """Let later steps read `array`. Of several tensors that share a value, the first counts."""
        fits = self[value].dtype == array.dtype  # also runs its step, which must not come later
        if fits and value.constant is None and value not in self._settled:
            self._known[value] = array
            self._settled.add(value)

    def _advance(self, step: Step) -> None:
        results = self._run(step, [self[value] for value in step.inputs])
        self._known.update(zip(step.outputs, results, strict=True))
        for value in step.inputs:
            if self._last_readers[value] is step and value not in self._wanted:
                self._known.pop(value, None)
