"""Gives every unknown size a name, so that passes can tell when two of them are the same."""

from itertools import count

from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.types import TensorType


class NamedSizes:
    """Visits a graph's operations in order, and keeps a twin of each value with named sizes."""

    def __init__(self) -> None:
        self._twins: dict[Value, Value] = {}
        self._numbers = count()

    def __getitem__(self, value: Value) -> Value:
        if value.constant is None and value not in self._twins:
            self._twins[value] = self._named(value.type)
        return self._twins.get(value, value)

    def visit(self, op: Op) -> None:
        tracked = op.primitive.track
        if all(None not in (value.shape or ()) for value in op.outputs) and not tracked:
            return
        operands = [self[value] for value in op.inputs]
        try:
            types = op.primitive.result_types(*operands, **op.attributes)
        except QuantirError:  # left for run time, which reports it with the real sizes
            return
        self._twins.update(zip(op.outputs, map(self._named, types), strict=True))
        if tracked:
            self[op.output].contents = tracked(*operands, **op.attributes)

    def _named(self, known: TensorType) -> Value:
        if known.shape is None or None not in known.shape:
            return Value(known)
        # No file's own symbol begins with a control character.
        shape = tuple(f"\0{next(self._numbers)}" if dim is None else dim for dim in known.shape)
        return Value(TensorType(known.dtype, shape))
