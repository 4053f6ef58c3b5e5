"""The operators of TOSA 1.0 that may be written, and the limits of its level 8K.

Nothing reaches the text unless it fits this table.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantir import ir
from quantir.legalizing import INSTRUCTION, Instruction, require, sizes

BOOL, INT8, UINT8, INT16, UINT16, INT32, FLOAT16, FLOAT32 = STORABLE = tuple(
    map(np.dtype, ("bool", "int8", "uint8", "int16", "uint16", "int32", "float16", "float32"))
)
INT48 = np.dtype(np.int64)
"""Holds the sums of 16-bit codes. Only a rescale can read them."""
WITH_SHAPES = "pad", "reshape", "slice", "tile"
"""The operators whose int64 operands are shapes instead."""
MOST_AXES, MOST_PARTS, LONGEST_WINDOW, _MOST_BYTES = 6, 64, 8192, 2**31 - 1

_BY_TYPES = {
    STORABLE: "cast pad reshape select slice tile transpose",
    (BOOL, INT8, UINT8, INT32, FLOAT16, FLOAT32): "concat",
    STORABLE[1:]: "gather",
    (BOOL,): "logical_and logical_not logical_or logical_xor",
    (INT8, INT16): "argmax clamp table",
    (INT8, INT32, INT48): "rescale",
    (INT8, INT16, FLOAT32): "avg_pool2d conv2d conv3d depthwise_conv2d matmul max_pool2d",
    (INT8, INT16, INT32, FLOAT32): "reduce_max reduce_min",
    (INT32,): "arithmetic_right_shift bitwise_and bitwise_or bitwise_xor clz intdiv"
    " logical_left_shift",
    (INT32, FLOAT32): "abs add equal greater greater_equal maximum minimum mul reduce_sum sub",
    (FLOAT32,): "ceil cos erf exp floor log reciprocal reduce_product rsqrt sigmoid sin tanh",
}
OPERATORS = {name: dtypes for dtypes, names in _BY_TYPES.items() for name in names.split()}
"""The types that each takes as its first operand."""


def emit(
    b: ir.Builder,
    operator: str,
    operands: Sequence[ir.Value],
    result: ir.TensorType,
    **attributes: Any,
) -> ir.Value:
    """Declines what the table lacks."""
    first = operands[0].dtype
    require(first in OPERATORS[operator], f"TOSA has no {operator} of {first}")
    are_sums = (first, result.dtype) == (INT16, INT48) and (
        "conv" in operator or operator == "matmul"
    )
    require(are_sums or result.dtype in STORABLE, f"TOSA does not compute in {result.dtype}")
    for value in (*(x for x in operands if x.dtype != np.int64), ir.Value(result)):
        require(value.rank <= MOST_AXES, f"TOSA's tensors have at most {MOST_AXES} axes")
        size = math.prod(sizes(value)) * value.dtype.itemsize
        require(0 < size <= _MOST_BYTES, "TOSA's tensors are not empty, and hold under 2 GB")
    return b.emit(INSTRUCTION, *operands, instruction=Instruction(operator, result, attributes))


def each(b: ir.Builder, operator: str, *operands: ir.Value | int, **attributes: Any) -> ir.Value:
    """An elementwise operator whose result has the type of its first operand."""
    x = next(each for each in operands if isinstance(each, ir.Value))
    values = [
        each if isinstance(each, ir.Value) else b.constant(np.full((1,) * x.rank, each), x.dtype)
        for each in operands
    ]
    result = typed(x.dtype, np.broadcast_shapes(*map(sizes, values)))
    if operator == "mul":
        values.append(b.constant([attributes.pop("shift", 0)], INT8))
    return emit(b, operator, values, result, **attributes)


def typed(dtype: np.dtype[Any], shape: Sequence[int]) -> ir.TensorType:
    return ir.TensorType(dtype, tuple(shape))
