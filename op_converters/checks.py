"""Requirements on values that may be known only at run time."""

from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder, Operand
from quantir.runtime.ir.graph import Value


def checked(b: Builder, x: Value, condition: Value, message: str) -> Value:
    """`x`, or an error when it is computed unless `condition` holds everywhere."""
    if condition.constant is not None and condition.constant.all():
        return x
    return b.emit(p.CHECK, x, condition, message=message)


def within(b: Builder, x: Value, low: Operand, high: Operand) -> Value:
    """Whether `low <= x <= high`."""
    return b.emit(p.AND, b.binary(p.LESS_EQUAL, low, x), b.binary(p.LESS_EQUAL, x, high))
