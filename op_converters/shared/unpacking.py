"""Reads codes of 2, 4 or 8 bits, and floats, out of bytes."""

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT64, UINT2, UINT4, UINT8, DType
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_dtype

CODE_TYPES = {2: UINT2, 4: UINT4, 8: UINT8}


def unpack_codes(b: Builder, data: Value, bits: int, count: int) -> Value:
    """The first `count` unsigned codes of each row of bytes."""
    check_dtype(data, [UINT8], f"the packed tensor {data.label}")
    if bits < 8:
        return b.emit(p.UNPACK, data, dtype=CODE_TYPES[bits], count=count)
    return data if data.dim(-1) == count else b.slice(data, -1, 0, count)


def floats_from_bytes(b: Builder, data: Value, dtype: DType) -> Value:
    """The little-endian floats, of at most 32 bits, in each row of bytes."""
    size = dtype.itemsize
    words = b.reshape(b.cast(data, INT64), [b.shape(data, 0, -1), data.size(-1) // size, size])
    patterns = b.reduce(b.mul(words, b.constant(256 ** np.arange(size))), p.Reduction.SUM, [-1])
    return b.emit(p.BITCAST, b.cast(patterns, np.dtype(f"u{size}")), dtype=dtype)
