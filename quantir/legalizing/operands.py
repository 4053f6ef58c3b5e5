"""What a rule asks of its operands. It declines where they cannot answer."""

import numpy as np

from quantir import ir
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.types import Ints


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ir.NoMatchError(otherwise)


def stored(value: ir.Value, what: str = "a parameter") -> Array:
    if value.constant is None:
        raise ir.NoMatchError(f"{what} is computed at run time")
    return value.constant


def sizes(value: ir.Value, rank: int = 0) -> Ints:
    """With ones in front, if it has fewer axes than `rank`."""
    fixed = tuple(dim for dim in value.shape or () if isinstance(dim, int))
    require(fixed == value.shape, "its sizes are known only at run time")
    return (1,) * (rank - len(fixed)) + fixed


def left_open(op: ir.Op) -> str | None:
    """What only a run can tell, and even a compiler with symbolic sizes must know."""
    values = [*op.inputs, *op.outputs]
    values += [value for body in op.subgraphs().values() for value in body.inputs]
    if any(value.dtype.names for value in values):
        return "sequences and optionals are not written"
    if any(value.shape is None for value in values):
        return "a rank is known only at run time: give shapes="
    if any(op[name].constant is None for name in op.operands.keys() & {"axis", "axes"}):
        return "its axes are known only at run time"
    if window := op.attribute("window"):
        is_open = not all(isinstance(size, int) for size in op.inputs[0].dims[2:])
        if window.auto_pad is not ir.primitives.AutoPad.NOTSET or (window.ceil_mode and is_open):
            return "its padding depends on sizes that are open: give shapes="
    return None


def is_uniform(x: ir.Value) -> bool:
    return x.constant is not None and len(np.unique(x.constant)) == 1
