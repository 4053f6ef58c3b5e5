"""Brings scales and zero points into the IR's form, in every layout that the schemas allow."""

from typing import NamedTuple

from quantir.runtime import primitives as p
from quantir.runtime.errors import ModelError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, FLOAT_TYPES, DType
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype
from quantir.runtime.ir.types import element_count, normalize_axis


class QuantParams(NamedTuple):
    scale: Value
    zero_point: Value


def scalar_if_single(b: Builder, parameter: Value) -> Value:
    """Exporters write a per-tensor parameter with shape [1] as often as with shape []."""
    single = parameter.shape and element_count(parameter.shape) == 1
    return b.reshape(parameter, []) if single else parameter


def zero_point_of(b: Builder, zero_point: Value | None, dtype: DType) -> Value:
    return b.constant(0, dtype) if zero_point is None else scalar_if_single(b, zero_point)


def scale_of(b: Builder, scale: Value) -> Value:
    check_dtype(scale, FLOAT_TYPES, f"the scale {scale.label}")
    return b.cast(scalar_if_single(b, scale), FLOAT32)


def per_tensor(b: Builder, scale: Value, zero_point: Value | None, dtype: DType) -> QuantParams:
    """A float32 scalar and a scalar zero point, which is 0 of `dtype` when absent."""
    return QuantParams(
        b.scalar(scale_of(b, scale), f"the scale {scale.label}"),
        b.scalar(zero_point_of(b, zero_point, dtype), "the zero point"),
    )


def onnx_layout(
    b: Builder, x: Value, scale: Value, zero_point: Value, axis: int, block_size: int
) -> tuple[QuantParams, p.Blocks]:
    """What the `axis` and `block_size` of QuantizeLinear and DequantizeLinear mean."""
    if block_size < 0:
        raise ModelError(f"block_size={block_size} cannot be negative")
    parameters = QuantParams(scalar_if_single(b, scale), scalar_if_single(b, zero_point))
    if all(parameter.shape == () for parameter in parameters):
        return parameters, ()
    if block_size:
        rank = scale.rank if x.shape is None else x.rank
        blocked = normalize_axis(axis, rank)
        return parameters, tuple((i, block_size if i == blocked else 1) for i in range(rank))
    if x.shape is None:
        return parameters, ((axis, 1),)
    if not -x.rank <= axis < x.rank and None in (element_count(v.shape) for v in parameters):
        # A parameter whose size shows only at run time can still be per-tensor, and need no axis.
        return QuantParams(b.scalar(scale, "the scale"), b.scalar(zero_point, "the zero point")), ()
    return parameters, ((normalize_axis(axis, x.rank), 1),)


def _constant_along(b: Builder, parameter: Value, axis: int) -> Value:
    """Require size 1 on the axis that a product sums over, at run time if not known before."""
    if parameter.dim(axis) == 1:
        return parameter
    if isinstance(parameter.dim(axis), int):
        raise ModelError(f"{parameter.label} ({parameter.type}) varies along the summed axis")
    return b.unsqueeze(b.squeeze(parameter, [axis]), [axis])


def per_row(b: Builder, parameter: Value) -> Value:
    """A parameter of a product's left operand, as a scalar or [..., rows, 1]."""
    if parameter.rank < 2:
        return b.unsqueeze(parameter, [1]) if parameter.rank else parameter
    return _constant_along(b, parameter, -1)


def per_column(b: Builder, parameter: Value) -> Value:
    """A parameter of a product's right operand, as a scalar, [columns] or [..., 1, columns]."""
    return parameter if parameter.rank < 2 else _constant_along(b, parameter, -2)


def per_channel(b: Builder, parameter: Value, rank: int) -> Value:
    """A scalar or a vector over channels, shaped to broadcast against channels-first data."""
    if parameter.rank > 1:
        raise ModelError(f"{parameter.label} must be a scalar or a vector, not {parameter.type}")
    return b.unsqueeze(parameter, range(1, rank - 1)) if parameter.rank else parameter
