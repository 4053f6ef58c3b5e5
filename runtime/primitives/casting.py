"""Conversions between element types, and between packed bytes and narrow elements."""

import ml_dtypes
import numpy as np

from quantir.runtime.errors import ModelError
from quantir.runtime.ir.dtypes import (
    FLOAT64,
    INDEX_TYPES,
    INT64,
    UINT8,
    Array,
    DType,
    bit_width,
    is_float,
    is_integer,
    widened,
)
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import Primitive, check_dtype
from quantir.runtime.ir.types import TensorType, with_dim
from quantir.runtime.primitives.elementwise import ELEMENTWISE


def convert(x: Array, *, dtype: DType) -> Array:
    """Floats round to nearest even or truncate to integers, and integers wrap."""
    # ml_dtypes has no direct cast between most of its types.
    if is_integer(x.dtype) and (bit_width(x.dtype) < 8 or bit_width(dtype) < 8):
        x = x.astype(INT64)
    return widened(x).astype(dtype)


def saturating_convert(x: Array, dtype: DType) -> Array:
    """Convert to a float type, with whatever overflows becoming its largest finite value."""
    largest = float(ml_dtypes.finfo(dtype).max)
    x = widened(x) if is_float(x.dtype) else convert(x, dtype=FLOAT64)
    return np.asarray(np.clip(x, -largest, largest)).astype(dtype)


def _cast_contents(x: Value, *, dtype: DType) -> Array | None:
    return x.contents if dtype in INDEX_TYPES else None


CAST = Primitive("cast", lambda x, dtype: TensorType(dtype, x.shape), convert, track=_cast_contents)
ELEMENTWISE.add(CAST)


def _bitcast_type(x: Value, *, dtype: DType) -> TensorType:
    if bit_width(x.dtype) != bit_width(dtype):
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    return TensorType(dtype, x.shape)


BITCAST = Primitive("bitcast", _bitcast_type, lambda x, dtype: x.view(dtype))


def packed_bytes(count: int, dtype: DType) -> int:
    return -(-count * bit_width(dtype) // 8)


def _unpack_type(data: Value, *, dtype: DType, count: int) -> TensorType:
    check_dtype(data, [UINT8], "packed data")
    if bit_width(dtype) >= 8 or count < 0:
        raise ModelError(f"cannot unpack {count} elements of type {dtype}")
    available = data.dim(-1)
    if isinstance(available, int) and available < packed_bytes(count, dtype):
        raise ModelError(f"{available} bytes do not hold {count} elements of type {dtype}")
    return TensorType(dtype, data.shape and with_dim(data.shape, -1, count))


def unpack(data: Array, *, dtype: DType, count: int) -> Array:
    """The first `count` elements along the last axis, which holds them low bits first."""
    bits = bit_width(dtype)
    if 8 % bits:
        stream = np.unpackbits(data, axis=-1, count=count * bits, bitorder="little")
        elements = stream.reshape(*data.shape[:-1], count, bits)
        return np.packbits(elements, axis=-1, bitorder="little")[..., 0].view(dtype)
    per_byte = 8 // bits
    codes = np.empty((*data.shape[:-1], data.shape[-1] * per_byte), UINT8)
    for position in range(per_byte):
        codes[..., position::per_byte] = (data >> position * bits) & (2**bits - 1)
    return codes[..., :count].view(dtype)


# Never folded: weights under 8 bits stay packed, and memory-mapped where the file allows.
UNPACK = Primitive("unpack", _unpack_type, unpack, foldable=False)
