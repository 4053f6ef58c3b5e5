"""Each format of weights is one native step, for one row and for many."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT2, UINT4, UINT8
from tests.support.low_bits import low_bit_weights, picked_levels, stored_codes, widened
from tests.support.twins import Twins, awkward, reals, scales, seeds, windows

SUMS = 2e-5  # float32 sums of up to a few thousand terms, in another order

FLOAT4 = np.dtype(ml_dtypes.float4_e2m1fn)
unsigned = st.sampled_from([UINT2, UINT4, UINT8])
integers = unsigned | st.sampled_from([np.int8, ml_dtypes.int4, ml_dtypes.int2]).map(np.dtype)
narrow = st.sampled_from([FLOAT16, BFLOAT16])
storages = st.just(FLOAT32) | narrow
row_counts = st.sampled_from([1, 2]) | awkward
sizes = st.tuples(row_counts, awkward, awkward, awkward)


def check_product(b, rows, w, method):
    """One-hot rows show that each weight is numpy's to the bit, and random ones check the sums."""
    depth = w.size(0)
    one_hot = np.eye(depth, dtype=np.float32)[b.rng.integers(depth, size=rows)]
    x, tolerance = (one_hot, 0) if b.rng.random() < 0.5 else (reals(b.rng, (rows, depth)), SUMS)
    (step,) = b.check(b.matmul(b.fed(x), w), tolerance=tolerance)
    assert step.kernel == f"native matmul {method}"


def turned(b, w):
    return b.transpose(w, (1, 0))


@given(seeds, integers, sizes, st.booleans(), storages)
@pytest.mark.parametrize("by_row", [False, True])
def test_blockwise_codes(by_row, rng, dtype, sizes, has_zero_points, storage):
    (rows, depth, filters, block), b = sizes, Twins(rng)
    depth *= int(rng.choice([3, 4]))
    shape = (filters, depth) if by_row else (depth, filters)
    make = b.fed_or_stored if by_row else None  # an expert's weights are fed
    w = low_bit_weights(b, dtype, shape, int(by_row), block, has_zero_points, storage, make)
    check_product(b, rows, turned(b, w) if by_row else w, "low_bits")


@given(
    seeds, integers, st.integers(60, 700), awkward, st.sampled_from([16, 48, 64, 1024]), storages
)
@pytest.mark.parametrize("method", ["low_bits", "low_bits_offset", "low_bits_levels"])
def test_few_rows_run_along_long_filters(method, rng, dtype, depth, filters, block, storage):
    b, count = Twins(rng), -(-depth // block)
    if method == "low_bits":
        w = low_bit_weights(b, dtype, (filters, depth), 1, block, rng.integers(2), storage)
    elif method == "low_bits_levels":
        w = picked_levels(b, filters, depth // 2 * 2, block)
    else:
        codes = stored_codes(b, (UINT2, UINT4, UINT8)[rng.integers(3)], (filters, depth))
        offset = reals(rng, (filters, count) if rng.integers(3) else ())
        parameters = scales(rng, (filters, count)), offset, np.arange(depth) // block
        w = b.emit(p.SCALE_GROUPS, codes, *map(b.constant, parameters))
    check_product(b, rng.integers(1, 3), turned(b, w), method)


@given(seeds, integers, sizes, st.sampled_from([(), ((0, 1),), ((1, 1),), ((-1, 1), (0, 5))]))
@pytest.mark.parametrize("by_row", [False, True])
def test_scales_for_a_tensor_or_along_an_axis(by_row, rng, dtype, sizes, blocks):
    (rows, depth, filters, _), b = sizes, Twins(rng)
    counts = [-(-(depth, filters)[axis] // block) for axis, block in blocks]
    blocks = [((1 - axis) % 2 if by_row else axis, block) for axis, block in blocks]
    codes = stored_codes(b, dtype, (filters, depth) if by_row else (depth, filters))
    zero_point = b.constant(rng.integers(2, size=counts), dtype)
    w = b.dequantize(codes, b.constant(scales(rng, counts)), zero_point, blocks)
    check_product(b, rows, turned(b, w) if by_row else w, "low_bits")


@given(seeds, integers | st.just(FLOAT4), sizes, storages)
def test_weights_are_rounded_to_the_type_of_their_scales(rng, dtype, sizes, storage):
    (rows, depth, filters, block), b = sizes, Twins(rng)
    shape = filters, -(-depth // block)
    scale = b.constant(scales(rng, shape) * rng.choice([1, 1e-5], shape), storage)
    codes = stored_codes(b, dtype, (filters, depth))
    w = b.dequantize(codes, scale, b.constant(0, dtype), ((0, 1), (1, block)))
    w = b.cast(turned(b, w), FLOAT32) if rng.random() < 0.5 else turned(b, b.cast(w, FLOAT32))
    check_product(b, rows, w, "low_bits_levels" if dtype == FLOAT4 else "low_bits")


def test_a_weight_beyond_float16_is_infinite(rng):
    b, scale = Twins(rng), np.float16([[255.875], [257], [-300]])
    codes = b.constant(np.full((3, 4), 255, np.uint8))
    w = b.dequantize(codes, b.constant(scale), b.constant(0, UINT8), ((0, 1), (1, 4)))
    b.check(b.matmul(b.fed(np.ones((1, 4), np.float32)), turned(b, b.cast(w, FLOAT32))))


@given(seeds, unsigned, sizes, storages)
def test_float_zero_points_and_blocks_in_any_order(rng, dtype, sizes, storage):
    (rows, depth, filters, count), b = sizes, Twins(rng)
    scale = widened(b, b.fed_or_stored(scales(rng, (filters, count)).astype(storage)))
    offset = b.fed_or_stored(reals(rng, (filters, count) if rng.random() < 0.7 else ()))
    groups = b.fed_or_stored(rng.integers(count, size=4 * depth))
    w = b.emit(p.SCALE_GROUPS, stored_codes(b, dtype, (filters, 4 * depth)), scale, offset, groups)
    check_product(b, rows, turned(b, w), "low_bits_offset")


def test_a_block_that_counts_from_the_end_is_left_to_numpy(rng):
    b = Twins(rng)
    scale, groups = b.constant(scales(rng, (3, 2))), b.constant([0, 1, -1, -2])
    w = b.emit(p.SCALE_GROUPS, stored_codes(b, UINT8, (3, 4)), scale, scale, groups)
    b.check(b.matmul(b.fed(reals(rng, (2, 4))), turned(b, w)), native=False)


@given(seeds, sizes)
def test_codes_that_pick_levels(rng, sizes):
    (rows, depth, filters, block), b = sizes, Twins(rng)
    check_product(
        b, rows, turned(b, picked_levels(b, filters, 2 * depth, block)), "low_bits_levels"
    )


@given(seeds, row_counts, st.integers(1, 20), awkward, st.sampled_from([32, 64, 512]), storages)
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("dtype", [UINT2, UINT4, UINT8], ids=str)
def test_input_rounded_to_8_bits(
    dtype, has_zero_points, rng, rows, chunks, filters, block, storage
):
    b, depth = Twins(rng), 32 * chunks * int(rng.choice([1, 4]))
    w = low_bit_weights(b, dtype, (filters, depth), 1, block, has_zero_points, storage)
    x = np.sign(reals(rng, (rows, depth))) if rng.random() < 0.3 else reals(rng, (rows, depth))
    x[-1, :32] = rng.choice([0, 1, 1, -1, np.nan, np.inf])
    rounded = b.emit(p.ROUND_BLOCKS, b.fed(x), block=min(block, 256))
    (step,) = b.check(b.matmul(rounded, turned(b, w)), tolerance=SUMS)
    assert step.kernel == "native matmul low_bits_rounded"


@given(seeds, narrow, sizes, st.booleans())
def test_narrow_floats(rng, dtype, sizes, by_row):
    (rows, depth, filters, _), b = sizes, Twins(rng)
    shape = (filters, depth) if by_row else (depth, filters)
    w = widened(b, b.fed_or_stored(reals(rng, shape).astype(dtype)))
    check_product(b, rows, turned(b, w) if by_row else w, f"{dtype}s")


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("rows", [1, 3])
def test_every_narrow_float_is_widened_exactly(dtype, rows, rng):
    b, w = Twins(rng), np.arange(2**16, dtype=np.uint16).view(dtype)
    b.check(b.matmul(b.fed(np.ones((rows, 1), np.float32)), widened(b, b.constant(w[None]))))


@given(seeds, narrow, windows(), st.sampled_from([(1, 5, 18), (2, 3, 4), (17, 1, 1)]))
def test_convolution_with_narrow_floats(rng, dtype, geometry, channels):
    (window, sizes), (groups, depth, filters), b = geometry, channels, Twins(rng)
    x = b.fed(reals(rng, (1, groups * depth, *sizes)))
    w = b.constant(reals(rng, (groups * filters, depth, *window.kernel)), dtype)
    b.check(b.emit(p.CONV, x, widened(b, w), window=window, group=groups), tolerance=SUMS)
