"""TFLite's operators as instructions in the IR."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from quantir import ir, legalizing
from quantir.legalizing import INSTRUCTION, require, sizes, stored
from quantir.tflite.kernels import KERNELS

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Ints: TypeAlias = tuple[int, ...]

INT8, UINT8, INT16, INT32, INT64, FLOAT32, BOOL = STORABLE = tuple(
    map(np.dtype, ("int8", "uint8", "int16", "int32", "int64", "float32", "bool"))
)
_WITH_A_BIAS = "CONV_2D", "DEPTHWISE_CONV_2D"


@dataclass(frozen=True)
class Quantization:
    """What a tensor's codes stand for. Only weights, biases and outputs have several scales."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0
    zero_points: tuple[int, ...] = ()
    """Of an output that has one for each scale."""


@dataclass(frozen=True, eq=False)
class Instruction(legalizing.Instruction):
    """The operator has its name in the schema, and the options are the fields of its table."""

    quantization: tuple[Quantization | None, ...] = ()
    """Of each operand, then of the result. Codes that have none here all share one."""
    version: int = 1


def emit(
    b: ir.Builder,
    operator: str,
    operands: Sequence[ir.Value],
    result: ir.TensorType,
    quantization: Sequence[Quantization | None] = (),
    version: int = 1,
    **options: Any,
) -> ir.Value:
    """Declines what the table of kernels lacks. `version` is the least that the options need."""
    kernel, types = KERNELS[operator], [*(value.type for value in operands), result]
    data = {"CAST": types, "SELECT_V2": [result]}.get(operator, types[:1])
    but_for_a_bias = [result] if operator in _WITH_A_BIAS else types
    for dtype in (
        *(each.dtype for each in data),
        *{INT64} & {each.dtype for each in but_for_a_bias},
    ):
        require(dtype.name in kernel.versions, f"TFLite Micro has no {operator} of {dtype}")
    require(
        all(len(each.shape or ()) <= kernel.axes for each in types),
        f"TFLite's {operator} takes at most {kernel.axes} axes",
    )
    version = max(version, *(kernel.versions[each.dtype.name] for each in data))
    stated = tuple(quantization) or (None,) * len(types)
    instruction = Instruction(operator, result, options, stated, version)
    return b.emit(INSTRUCTION, *operands, instruction=instruction)


def require_narrow(x: ir.Value) -> None:
    """Micro can move and compare int64, but nothing that follows could compute with it."""
    require(x.dtype != INT64, "TFLite Micro does not compute in int64")


def typed(dtype: DTypeLike, shape: Sequence[int]) -> ir.TensorType:
    return ir.TensorType(np.dtype(dtype), tuple(shape))


def indices(numbers: ArrayLike) -> ir.Value:
    """TFLite Micro takes sizes, axes and positions only as int32."""
    return ir.Value.of(np.asarray(numbers, INT32))


def single(array: Array, what: str) -> Any:
    if array.size == 0 or (array != array.flat[0]).any():
        raise ir.NoMatchError(f"TFLite has one {what} for a whole tensor, except for weights")
    return array.flat[0].item()


def per_tensor(scale: ArrayLike, zero_point: ir.Value) -> Quantization:
    zero = single(stored(zero_point, "a zero point"), "zero point")
    return Quantization((single(np.asarray(scale, FLOAT32), "scale"),), zero)


def along_last(b: ir.Builder, x: ir.Value, axis: int) -> tuple[ir.Value, Ints]:
    """`x` with `axis` changed places with the last, and the order that undoes that."""
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return b.transpose(x, order), tuple(order)


def as_int16(
    b: ir.Builder, x: ir.Value, stated: Quantization, gain: int = 1
) -> tuple[ir.Value, Quantization]:
    """The same numbers as TFLite's 16-bit operators take them, without a zero point.

    8-bit codes are multiplied by `gain`, a power of two.
    """
    if x.dtype == INT16:
        require(not stated.zero_point, "TFLite's 16-bit codes have no zero point")
        return x, stated
    wide = Quantization((stated.scales[0] / gain,))
    if x.constant is not None:
        return b.constant((x.constant.astype(INT16) - stated.zero_point) * gain), wide
    return emit(b, "QUANTIZE", [x], typed(INT16, sizes(x)), [stated, wide], 2), wide


def from_int16(b: ir.Builder, y: ir.Value, dtype: DTypeLike, stated: Quantization) -> ir.Value:
    """Undoes `as_int16` for a result."""
    if dtype == INT16:
        return as_int16(b, y, stated)[0]
    return emit(
        b, "QUANTIZE", [y], typed(dtype, sizes(y)), [Quantization(stated.scales), stated], 2
    )
