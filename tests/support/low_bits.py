"""Low-bit weights in the forms that converters emit, for a `Twins` builder."""

from unittest import mock

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT32, UINT4, bit_width, is_integer
from tests.support.twins import codes, reals, scales


def widened(b, x):
    """A cast to float32 that is not folded, as that of a large constant is not."""
    with mock.patch("quantir.runtime.ir.builder.evaluate", return_value=None):
        return b.cast(x, FLOAT32)


def stored_codes(b, dtype, shape, make=None):
    """Rows are padded to whole bytes, or to whole words."""
    make, bits = make or b.constant, bit_width(dtype)
    if bits == 8:
        return make(codes(b.rng, shape, dtype))
    unit = b.rng.choice([1, 4])
    data = make(codes(b.rng, (shape[0], -(-shape[1] * bits // (8 * unit)) * unit), np.uint8))
    return b.emit(p.UNPACK, data, dtype=dtype, count=shape[1])


def low_bit_weights(b, dtype, shape, axis, block, has_zero_points, storage=FLOAT32, make=None):
    """The scales are stored as `storage`. `make` turns arrays into constants or inputs."""
    counts = [-(-size // block) if index == axis else size for index, size in enumerate(shape)]
    zero_point = b.constant(int(is_integer(dtype)), dtype)
    if has_zero_points:
        zero_point = stored_codes(b, dtype, counts, make)
    scale = widened(b, (make or b.constant)(scales(b.rng, counts).astype(storage)))
    blocks = tuple((index, block if index == axis else 1) for index in range(2))
    return b.dequantize(stored_codes(b, dtype, shape, make), scale, zero_point, blocks)


def picked_levels(b, filters, depth, block):
    """As MatMulBnb4 has them."""
    nibbles = stored_codes(b, UINT4, (filters, depth))
    in_order = b.cast(b.gather(nibbles, b.constant(np.arange(depth) ^ 1), 1), INT32)
    levels = b.gather(b.constant(reals(b.rng, 16)), in_order, 0)
    scale = b.constant(scales(b.rng, (filters, -(-depth // block))))
    groups = b.constant(np.arange(depth) // block)
    return b.emit(p.SCALE_GROUPS, levels, scale, b.like(0, scale), groups)
