"""Holds a step's operands and results against the type rules, once for each set of shapes."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import Any

from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import MAX_TRACKED, Graph, Value
from quantir.runtime.ir.types import TensorType
from quantir.runtime.plan.steps import Step

_REMEMBERED = 1024


class Guard:
    """Checks steps, and remembers what has passed.

    A decoder's cache grows with every token, but all its layers then ask the same question.
    """

    def __init__(self) -> None:
        self._kinds: dict[Hashable, int] = {}
        self._numbers = count()
        self._passed: set[tuple[int, Hashable]] = set()

    def kind_of(self, step: Step) -> int:
        """A number that steps share if they differ only in the contents of their weights."""
        places = {value: place for place, value in enumerate(step.inputs)}
        form, numbers = [], count(len(step.inputs))
        for op in step.ops:
            operands = (_operand_form(value, places) for value in op.inputs)
            nested = {key: _graph_form(graph) for key, graph in op.subgraphs().items()}
            form.append((op.primitive, *operands, *{**op.attributes, **nested}.items()))
            places.update(zip(op.outputs, numbers, strict=False))
        return self._kinds.setdefault(tuple(form), next(self._numbers))

    def run(self, step: Step, kind: int, arrays: Sequence[Array], shapes: Hashable) -> list[Array]:
        """The step's results, for shapes that it did not have last time."""
        types = self.expect(step, kind, arrays, shapes)
        try:
            returned = step.function(*arrays)
        except Exception as error:
            step.fail(error)
        results = step.results(returned, arrays)
        self.confirm(step, kind, shapes, types, results)
        return results

    def expect(
        self, step: Step, kind: int, operands: Sequence[Any], shapes: Hashable
    ) -> list[TensorType] | None:
        """The results' types, unless such a step has passed with these shapes."""
        return None if (kind, shapes) in self._passed else step.check(operands)

    def confirm(
        self,
        step: Step,
        kind: int,
        shapes: Hashable,
        types: list[TensorType] | None,
        results: Sequence[Any],
    ) -> None:
        if types is None:
            return
        try:
            step.ops[-1].primitive.check_results(types, results)
        except QuantirError as error:
            raise QuantirError(f"{step.ops[-1].where}: {error}") from error
        if len(self._passed) > _REMEMBERED:
            self._passed.clear()
        self._passed.add((kind, shapes))


def _operand_form(value: Value, places: Mapping[Value, int]) -> Hashable:
    if value.constant is None:
        return places[value], value.dtype
    small = value.constant.size <= MAX_TRACKED
    return value.type, value.constant.tobytes() if small else None


def _graph_form(graph: Graph) -> Hashable:
    return len(graph.inputs), tuple(value.type for value in graph.outputs)
