"""Operators that make tensors from attributes or sizes."""

import numpy as np

from quantir.op_converters.registry import Floats, converter
from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError, check_choice
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, INT64
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints


@converter("Constant", versions=(1, 9, 11, 12, 13, 19, 21, 23, 24, 25))
def constant(
    b: Builder, /, *, value: Value | None = None, value_float: float | None = None,
    value_floats: Floats | None = None, value_int: int | None = None,
    value_ints: Ints | None = None, sparse_value: Value | None = None,
) -> Value:  # fmt: skip
    forms = {FLOAT32: (value_float, value_floats), INT64: (value_int, value_ints)}
    given = [b.constant(np.array(x, t)) for t, pair in forms.items() for x in pair if x is not None]
    given += filter(None, (value, sparse_value))
    if len(given) != 1:
        raise ModelError(f"exactly one value attribute is required, not {len(given)}")
    return given[0]


@converter("ConstantOfShape", versions=(9, 20, 21, 23, 24, 25))
def constant_of_shape(b: Builder, shape: Value, /, *, value: Value | None = None) -> Value:
    return b.broadcast(b.scalar(value, "value") if value else b.constant(0, FLOAT32), shape)


@converter("Range", versions=(11, 27))
def range_(
    b: Builder, start: Value, limit: Value, delta: Value, /, *, stash_type: int = 1
) -> Value:
    check_choice("stash_type", stash_type, [1])  # 16-bit floats are always computed in float32
    return b.emit(p.RANGE, *(b.scalar(bound, "a range's bound") for bound in (start, limit, delta)))
