"""TFLite's operators as one primitive of the IR, so that choosing them is a rewrite."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from quantir import UnsupportedError, ir

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = tuple[int, ...]

INT8, UINT8, INT16, INT32, INT64, FLOAT32, BOOL = STORABLE = tuple(
    map(np.dtype, ("int8", "uint8", "int16", "int32", "int64", "float32", "bool"))
)


@dataclass(frozen=True)
class Quantization:
    """What a TFLite tensor's codes stand for. Only a weight or a bias has several scales."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Instruction:
    operator: str
    """Its name in the schema's `BuiltinOperator`."""
    result: ir.TensorType
    quantization: tuple[Quantization | None, ...]
    """Of each operand, then of the result. Codes that have none here all share one."""
    options: Mapping[str, Any]
    """The fields of its table of options."""


def _result(*operands: ir.Value, instruction: Instruction) -> ir.TensorType:
    return instruction.result


def _not_run(*arrays: Array, instruction: Instruction) -> NoReturn:
    raise UnsupportedError(f"{instruction.operator} runs only in TFLite")


TFLITE = ir.Primitive("tflite", _result, _not_run, foldable=False)


def emit(
    b: ir.Builder,
    operator: str,
    operands: Sequence[ir.Value],
    result: ir.TensorType,
    quantization: Sequence[Quantization | None] = (),
    **options: Any,
) -> ir.Value:
    for dtype in (*(value.dtype for value in operands), result.dtype):
        require(dtype in STORABLE, f"TFLite does not compute in {dtype}")
    stated = tuple(quantization) or (None,) * (len(operands) + 1)
    return b.emit(TFLITE, *operands, instruction=Instruction(operator, result, stated, options))


def typed(dtype: DTypeLike, shape: Sequence[int]) -> ir.TensorType:
    return ir.TensorType(np.dtype(dtype), tuple(shape))


def sizes(value: ir.Value) -> Ints:
    return tuple(map(value.size, range(value.rank)))


def stored(value: ir.Value, what: str = "a parameter") -> Array:
    if value.constant is None:
        raise ir.NoMatchError(f"{what} is computed at run time")
    return value.constant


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


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise ir.NoMatchError(otherwise)


def require_rank(most: int, *values: ir.Value) -> None:
    require(all(v.rank <= most for v in values), f"TFLite does it with at most {most} axes")


def along_last(b: ir.Builder, x: ir.Value, axis: int) -> tuple[ir.Value, Ints]:
    """`x` with `axis` changed places with the last, and the order that undoes that."""
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return b.transpose(x, order), tuple(order)
