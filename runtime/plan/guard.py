"""Runs the type rules again on real shapes, so that no kernel meets operands that do not fit."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import count

from quantir.runtime.errors import InputError, ModelError, QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import MAX_TRACKED, Graph, Value
from quantir.runtime.ir.types import TensorType, static_shape
from quantir.runtime.limits import reserve
from quantir.runtime.plan.steps import Step

_REMEMBERED = 1024


def check_step(step: Step, arrays: Sequence[Array]) -> None:
    """Raise unless the arrays' shapes suit the step and its results are within the limits."""
    known = {
        value: Value(TensorType(value.dtype, array.shape), value.name)
        for value, array in zip(step.inputs, arrays, strict=True)
        if value.constant is None
    }
    for op in step.ops:
        try:
            operands = (known.get(value, value) for value in op.inputs)
            types = op.primitive.result_types(*operands, **op.attributes)
            for result in types:
                if (sizes := static_shape(result.shape)) is not None:
                    reserve(sizes, result.dtype)
        except QuantirError as error:
            # The graph was well typed for all that was known, so the inputs' sizes are at fault.
            kind = InputError if isinstance(error, ModelError) else type(error)
            raise kind(f"{op.where}: {error}") from error
        known.update(zip(op.outputs, map(Value, types), strict=True))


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
        form = []
        for op in step.ops:
            operands = (_operand_form(value, places) for value in op.inputs)
            nested = {key: _graph_form(graph) for key, graph in op.subgraphs().items()}
            form.append((op.primitive, *operands, *{**op.attributes, **nested}.items()))
            places.update((value, -len(places) - 1) for value in op.outputs)
        return self._kinds.setdefault(tuple(form), next(self._numbers))

    def check(self, step: Step, kind: int, arrays: Sequence[Array], shapes: Hashable) -> None:
        if (kind, shapes) not in self._passed:
            check_step(step, arrays)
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
