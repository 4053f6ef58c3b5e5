"""Integer results are identical to the numpy twin's on every build."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantir
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32
from quantir.runtime.native.interface import WINOGRAD_DEPTH
from quantir.runtime.primitives.fixed_point.rows import byte_exponentials
from quantir.runtime.primitives.fixed_point.softmax import exponentials
from tests.support.models import assert_identical
from tests.support.twins import Twins, awkward, code_types, codes, reals, scales, seeds, windows

WIDE_TYPES = st.sampled_from([np.dtype(np.uint16), np.dtype(np.int16)])
ENDINGS = st.sampled_from(
    ["sums", "floats", "codes", "clamped", "residual", "residual first", "double", "single"]
)


def parameters(b, dtype, shape=()):
    return b.constant(scales(b.rng, shape)), b.constant(codes(b.rng, shape, dtype))


def finish(b, sums, ending, dtype, channels):
    """An epilogue. `channels` is the shape of a parameter that varies by channel."""
    rng = b.rng

    def shape():
        return channels if rng.random() < 0.5 else ()

    if ending == "sums":
        return sums
    if ending == "floats":
        y = b.mul(b.cast(sums, FLOAT32), b.fed_or_stored(scales(rng, shape())))
        return b.add(b.fed(reals(rng, sums.shape)), b.add(y, b.fed_or_stored(reals(rng, channels))))
    if ending in ("double", "single"):
        multiplier = b.constant(rng.choice([2**30, rng.integers(2**30, 2**31)], shape()), np.int32)
        shift = b.constant(rng.integers(30, 44, shape()), np.int32)
        zeros = b.constant(0, np.int32), b.constant(codes(rng, shape(), np.int8))
        options = {"rounding": ending, "left_shift": 0, "scales": None}
        return b.emit(p.RESCALE, sums, zeros[0], multiplier, shift, zeros[1], **options)
    own = parameters(b, dtype, shape())
    factors = b.constant(scales(rng) / 8), b.constant(scales(rng, shape()))
    y = b.emit(p.REQUANTIZE, sums, *factors, *own)
    if ending != "codes":
        y = b.clamp(y, *(b.constant(codes(rng, shape(), dtype)) for _ in range(2)))
    if ending.startswith("residual"):
        other_dtype = rng.choice([np.dtype(np.int8), np.dtype(np.uint8)])
        other = b.fed(codes(rng, sums.shape, other_dtype)), *parameters(b, other_dtype, shape())
        addends = (*other, y, *own) if ending == "residual first" else (y, *own, *other)
        y = b.emit(p.QUANTIZED_ADD, *addends, *parameters(b, dtype, shape()))
    return y


@given(seeds, windows(), st.tuples(code_types, code_types, code_types), ENDINGS, st.data())
@pytest.mark.parametrize("depthwise", [False, True])
def test_convolution(depthwise, rng, geometry, dtypes, ending, data):
    window, sizes = geometry
    groups = data.draw(awkward if depthwise else st.sampled_from([1, 1, 2, 3]))
    depth, filters = (1, groups) if depthwise else (data.draw(awkward), groups * data.draw(awkward))
    b = Twins(rng)
    sums = b.emit(
        p.CONV_INTEGER,
        b.fed(codes(rng, (rng.integers(1, 3), groups * depth, *sizes), dtypes[0])),
        b.fed_or_stored(codes(rng, (), dtypes[0])),
        b.fed_or_stored(codes(rng, (filters, depth, *window.kernel), dtypes[1])),
        b.fed_or_stored(codes(rng, (filters,) * rng.integers(2), dtypes[1])),
        b.fed_or_stored(codes(rng, (filters,), np.int32) >> int(rng.choice([0, 18]))),
        window=window,
        group=groups,
    )
    y = finish(b, sums, ending, dtypes[2], (filters, *[1] * window.rank))
    b.check(y)


STACKS = st.sampled_from([((), ()), ((2, 3), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,))])


@given(
    seeds, STACKS, st.integers(1, 230), st.tuples(awkward, awkward), code_types, code_types, ENDINGS
)
def test_matrix_product(rng, stacks, rows, sizes, left, right, ending):
    (depth, filters), b = sizes, Twins(rng)
    sums = b.emit(
        p.MATMUL_INTEGER,
        b.fed(codes(rng, (*stacks[0], rows, depth), left)),
        b.fed_or_stored(codes(rng, (), left)),
        b.fed_or_stored(codes(rng, (*stacks[1], depth, filters), right)),
        b.fed_or_stored(codes(rng, (filters,) * rng.integers(2), right)),
    )
    b.check(finish(b, sums, ending, left, (filters,)))


@given(seeds, windows(), code_types, code_types, st.integers(1, 2), awkward, st.integers(0, 3))
def test_the_8_bit_instruction_never_saturates(
    rng, geometry, dtype, w_dtype, groups, filters, risks
):
    """Weights at the very edge of what it can add, and a few beyond, meet the largest inputs."""
    (window, sizes), b = geometry, Twins(rng)
    edge, depth = rng.choice([(64, 51), (32, 56)]).tolist()  # for two products, and for four
    w = rng.choice([-edge, edge], (groups * filters, depth, *window.kernel))
    for _ in range(risks):
        first = rng.integers(0, 50, endpoint=True) // 2 * 2
        w[rng.integers(len(w)), first : first + 2, *[-1] * window.rank] = rng.choice(
            [-128, edge + 1, 127]
        )
    zero = 128 if w_dtype == np.uint8 else 0
    x = np.full((1, groups * depth, *sizes), np.iinfo(dtype).max, dtype)
    x[rng.random(x.shape) < 0.2] = 3
    operands = (
        b.fed(x),
        b.fed(codes(rng, (), dtype)),
        b.constant(w + zero, w_dtype),
        b.constant(zero, w_dtype),
    )
    steps = b.check(b.emit(p.CONV_INTEGER, *operands, window=window, group=groups))
    assert steps[0].kernel == "native conv bytes"


@given(seeds, st.tuples(code_types, code_types, code_types), ENDINGS, st.data())
def test_winograd_is_exact(rng, dtypes, ending, data):
    pads, sizes = data.draw(st.tuples(*[st.integers(0, 2)] * 4)), rng.integers(3, 14, 2)
    groups, depth = rng.integers(1, 3), data.draw(st.sampled_from([32, 64, 96]))
    b, filters = Twins(rng), groups * data.draw(st.sampled_from([32, 33, 70]))
    sums = b.emit(
        p.CONV_INTEGER,
        b.fed(codes(rng, (rng.integers(1, 3), groups * depth, *sizes), dtypes[0])),
        b.fed_or_stored(codes(rng, (), dtypes[0])),
        b.constant(codes(rng, (filters, depth, 3, 3), dtypes[1])),
        b.constant(codes(rng, (filters,) * rng.integers(2), dtypes[1])),
        window=p.Window((3, 3), (1, 1), (1, 1), pads),
        group=int(groups),
    )
    b.check(finish(b, sums, ending, dtypes[2], (filters, 1, 1)))
    assert "native conv winograd" in b.kernels


@pytest.mark.parametrize("depth", [WINOGRAD_DEPTH, WINOGRAD_DEPTH + 32])
def test_winograd_is_used_only_where_its_largest_sums_fit(rng, depth):
    b, window = Twins(rng), p.Window((3, 3), (1, 1), (1, 1), (0, 0, 0, 0))
    x, w = (np.full(shape, 255, np.uint8) for shape in ((1, depth, 4, 4), (32, depth, 3, 3)))
    zero = b.constant(0, np.uint8)
    b.check(b.emit(p.CONV_INTEGER, b.fed(x), zero, b.constant(w), zero, window=window, group=1))
    assert ("native conv winograd" in b.kernels) == (depth == WINOGRAD_DEPTH)


def rescaled_wide(b, sums, channels):
    rng, target = b.rng, b.rng.choice([np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.int32)])
    shape = channels if rng.random() < 0.5 else ()
    return b.emit(
        p.RESCALE, sums, b.constant(0, np.int64),
        b.constant(rng.integers(2**14, 2**15, shape), np.int16),
        b.constant(rng.integers(14, 42, shape), np.int32),
        b.constant(codes(rng, (), np.int8) * (target == np.int8), target),
        rounding=str(rng.choice(["single", "double"])), left_shift=0, scales=None,
    )  # fmt: skip


def wide_operands(b, x_shape, w_shape, filters):
    return (
        b.fed(codes(b.rng, x_shape, np.int16)), b.constant(0, np.int16),
        b.constant(codes(b.rng, w_shape, np.int8)), b.constant(0, np.int8),
        b.constant(b.rng.integers(-(2**33), 2**33, filters) >> b.rng.choice([0, 12]), np.int64),
    )  # fmt: skip


@given(seeds, windows(), st.data())
@pytest.mark.parametrize("depthwise", [False, True])
def test_convolution_of_16_bits(depthwise, rng, geometry, data):
    (window, sizes), b = geometry, Twins(rng)
    groups = data.draw(awkward if depthwise else st.sampled_from([1, 1, 2]))
    depth, filters = (1, groups) if depthwise else (data.draw(awkward), groups * data.draw(awkward))
    shapes = (2, groups * depth, *sizes), (filters, depth, *window.kernel)
    sums = b.emit(p.CONV_INTEGER, *wide_operands(b, *shapes, filters), window=window, group=groups)
    b.check(rescaled_wide(b, sums, (filters, *[1] * window.rank)))


@given(seeds, awkward, st.sampled_from([1, 33, 511, 512, 513, 3000]), awkward)
def test_matrix_product_of_16_bits_sums_beyond_32(rng, rows, depth, filters):
    b = Twins(rng)
    sums = b.emit(p.MATMUL_INTEGER, *wide_operands(b, (rows, depth), (depth, filters), filters))
    b.check(rescaled_wide(b, sums, (filters,)))


@given(seeds, windows(), awkward, awkward, code_types, st.booleans(), st.integers(0, 2))
def test_what_follows_a_product_is_its_epilogue(rng, geometry, depth, filters, dtype, dense, form):
    (window, sizes), b = geometry, Twins(rng)
    x = b.fed(codes(rng, (2, depth if dense else filters, *sizes), dtype))
    w = b.constant(codes(rng, (filters, depth if dense else 1, *window.kernel), np.int8))
    zeros = b.constant(3, dtype), b.constant(0, np.int8)
    sums = b.emit(
        p.CONV_INTEGER, x, zeros[0], w, zeros[1], window=window, group=1 if dense else filters
    )
    channels, own = (filters, *[1] * window.rank), parameters(b, dtype)
    y = b.emit(p.REQUANTIZE, sums, *(b.constant(scales(rng) / 8) for _ in range(2)), *own)
    y = b.dequantize(y, *own)
    y = b.mul(y, b.clamp(b.add(b.div(y, 6), 0.5), 0, 1))
    if form > 0:  # which no table can hold
        y = b.mul(y, b.constant(scales(rng, channels)))
    if form > 1:
        y = b.add(y, b.dequantize(b.fed(codes(rng, y.shape, dtype)), *parameters(b, dtype)))
    b.check(b.quantize(y, *parameters(b, rng.choice([dtype, np.dtype(np.int16)]))))


def test_one_panel_may_hold_all_the_risky_weights(rng):
    b, w = Twins(rng), np.zeros((512, 1024), np.int8)
    w[:, 20] = -128
    x, zero = b.fed(np.full((7, 512), 255, np.uint8)), b.constant(9, np.uint8)
    sums = b.emit(p.MATMUL_INTEGER, x, zero, b.constant(w), b.constant(0, np.int8))
    (step,) = b.check(b.add(sums, b.fed(codes(rng, 1024, np.int32))))
    assert step.kernel == "native matmul bytes"


def test_the_largest_products_do_not_saturate_and_sums_wrap(rng):
    b, depth = Twins(rng), 40_000  # 255 * 255 * depth is beyond int32
    x, w = b.fed(np.full((7, depth), 255, np.uint8)), b.constant(np.full((depth, 17), 127, np.int8))
    b.check(b.emit(p.MATMUL_INTEGER, x, b.constant(0, np.uint8), w, b.constant(-128, np.int8)))


@pytest.mark.parametrize("ending", ["codes", "floats"])
def test_an_addend_that_turns_out_to_broadcast_is_added_afterwards(rng, ending):
    b = Twins(rng)
    x, zero = b.fed(codes(rng, (9, 5), np.uint8), ("rows", 5)), b.constant(3, np.uint8)
    sums = b.emit(p.MATMUL_INTEGER, x, zero, b.constant(codes(rng, (5, 20), np.uint8)), zero)
    if ending == "floats":
        b.check(b.add(b.mul(b.cast(sums, FLOAT32), 0.5), b.fed(reals(rng, (1, 20)), (None, 20))))
    else:
        pair, other = parameters(b, np.uint8), b.fed(codes(rng, (1, 20), np.uint8), (None, 20))
        y = finish(b, sums, ending, np.uint8, (20,))
        b.check(b.emit(p.QUANTIZED_ADD, y, *pair, other, *pair, *parameters(b, np.uint8)))


@given(seeds, st.booleans().flatmap(windows), awkward, code_types, st.booleans())
def test_pools(rng, geometry, channels, dtype, count_pads):
    window, sizes = geometry
    b = Twins(rng)
    x = b.fed(codes(rng, (2, channels, *sizes), dtype))
    pairs = *parameters(b, dtype), *parameters(b, dtype)
    per_channel = parameters(b, dtype, (channels, *[1] * window.rank))
    b.check(
        b.emit(p.MAX_POOL, x, window=window),
        b.emit(p.QUANTIZED_AVERAGE_POOL, x, *pairs, window=window, count_pads=count_pads),
        b.emit(p.QUANTIZED_MEAN, x, *pairs[:2], *per_channel, axes=tuple(range(2, x.rank))),
        steps=3,
    )


BROADCASTS = st.sampled_from(
    [((70, 130), (70, 130)), ((3, 1), (3,)), ((3,), (3, 1)), ((2, 17, 5, 3), (17, 1, 1)), ((), ())]
)


@given(seeds, BROADCASTS, code_types)
@pytest.mark.parametrize("primitive", [p.QUANTIZED_ADD, p.QUANTIZED_MUL])
def test_sums_and_products_of_codes(primitive, rng, shapes, dtype):
    b = Twins(rng)
    operands = [v for s in shapes for v in (b.fed(codes(rng, s, dtype)), *parameters(b, dtype))]
    b.check(b.emit(primitive, *operands, *parameters(b, dtype)))


def with_ties_and_extremes(rng, shape):
    x = rng.integers(-600, 600, shape).astype(np.float32) / 32
    x.flat[rng.integers(x.size, size=5)] = [np.inf, -np.inf, np.nan, 3e9, -0.0]
    return x


@given(seeds, st.lists(awkward, min_size=1, max_size=3), code_types, st.booleans())
def test_quantize_dequantize_and_requantize(rng, shape, dtype, per_axis):
    b, axis = Twins(rng), int(rng.integers(-len(shape), len(shape)))
    blocks, sizes = (((axis, 1),), (shape[axis],)) if per_axis else ((), ())
    pair = parameters(b, dtype, sizes)
    fed = [b.fed(scales(rng, sizes)) for sizes in ((), (shape[-1],), ())]
    b.check(
        b.quantize(b.fed(with_ties_and_extremes(rng, shape)), *pair, blocks),
        b.dequantize(b.fed(codes(rng, shape, dtype)), *pair, blocks),
        b.emit(p.REQUANTIZE, b.fed(codes(rng, shape, np.int16).astype(np.int32)), *fed,
               b.fed(codes(rng, (), dtype))),
        steps=3,
    )  # fmt: skip


@given(seeds, st.lists(awkward, max_size=3), st.sampled_from([0, 1, 1e-44, 1e37]), st.data())
def test_dynamic_quantize(rng, shape, spread, data):
    x = np.asarray(rng.integers(-255, 256, shape) / 32 * spread, np.float32)
    x = data.draw(st.sampled_from([np.positive, np.abs, lambda x: -np.abs(x)]))(x[None])
    x.flat[0] = data.draw(st.sampled_from([x.flat[0], x.flat[0], np.nan, np.inf]))
    b = Twins(rng)
    b.check(*b.emit_many(p.DYNAMIC_QUANTIZE, b.fed(x)))


@given(seeds, st.lists(awkward, max_size=3), code_types)
def test_a_function_of_codes_is_one_look_up(rng, shape, dtype):
    b = Twins(rng)
    x = b.dequantize(b.fed(codes(rng, shape, dtype)), *parameters(b, dtype))
    b.check(b.quantize(b.mul(x, b.emit(p.SIGMOID, x)), *parameters(b, dtype)))


@given(seeds, st.sampled_from(["double", "single"]), awkward, st.booleans())
@pytest.mark.parametrize("source", [np.int8, np.int32])
@pytest.mark.parametrize("target", [np.int8, np.int32])
def test_rescale(source, target, rng, rounding, channels, by_channel):
    b, shape = Twins(rng), (channels, 1) if by_channel else ()
    x = codes(rng, (2, channels, 37), source) >> int(
        rng.choice([0, 0, 7 if source is np.int8 else 20])
    )
    multiplier = np.where(rng.random(shape) < 0.5, 2**30, rng.integers(2**30, 2**31, shape))
    y = b.emit(
        p.RESCALE, b.fed(x), b.constant(codes(rng, shape, np.int8), source),
        b.constant(multiplier, np.int32), b.constant(rng.integers(24, 63, shape), np.int32),
        b.constant(codes(rng, shape, np.int8) * (target is np.int8), target),
        rounding=rounding, left_shift=int(rng.choice([0, 20])), scales=None,
    )  # fmt: skip
    b.check(y)


@given(seeds, windows(), awkward, WIDE_TYPES)
def test_codes_of_16_bits_are_pooled_and_requantized(rng, geometry, channels, dtype):
    (window, sizes), b = geometry, Twins(rng)
    x = b.fed(codes(rng, (2, channels, *sizes), dtype))
    again = b.quantize(b.dequantize(x, *parameters(b, dtype)), *parameters(b, dtype))
    b.check(b.emit(p.MAX_POOL, x, window=window), again, steps=2)


@pytest.mark.parametrize("size", [513, 2**16 + 1])
def test_a_table_of_16_bits(rng, size):
    b = Twins(rng)
    x, entries = (
        b.fed(rng.integers(-(2**15), 2**15, (3, 70), np.int16)),
        rng.integers(999, size=size),
    )
    b.check(b.emit(p.TABLE, x, b.constant(entries, np.int16)))


@given(seeds, st.lists(awkward, min_size=1, max_size=3), code_types, st.data())
def test_sums_and_means_of_codes_along_any_axes(rng, shape, dtype, data):
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    b = Twins(rng)
    x = b.fed(codes(rng, shape, dtype))
    mean = b.emit(p.QUANTIZED_MEAN, x, *parameters(b, dtype), *parameters(b, dtype), axes=axes)
    total, largest = (
        b.reduce(b.cast(x, np.dtype(np.int32)), kind, axes)
        for kind in (p.Reduction.SUM, p.Reduction.MAX)
    )
    wrapped = b.reduce(b.fed(codes(rng, shape, np.int32)), p.Reduction.SUM, axes)
    least = b.reduce(b.fed(codes(rng, shape, np.int16)), p.Reduction.MIN, axes)
    b.check(total, largest, wrapped, least, mean, steps=5)


@given(seeds, st.lists(awkward, min_size=1, max_size=3))
def test_a_chain_of_int32_wraps(rng, shape):
    b = Twins(rng)
    x, y = b.fed(codes(rng, shape, np.int32)), b.cast(b.fed(codes(rng, shape, np.int16)), np.int32)
    b.check(b.clamp(b.sub(b.mul(x, y), b.add(y, 2**31 - 9)), -(2**30) - 1, 2**30 + 1))


@given(seeds, awkward)
def test_quotients_and_high_products_of_int32(rng, length):
    b = Twins(rng)
    x, y = (
        b.fed(codes(rng, (4, length), np.int32) >> rng.integers(31, size=length, dtype="i4"))
        for _ in "xy"
    )
    divisors = rng.integers(1, 2 ** rng.integers(1, 32, length)).astype(np.int32)
    quotients = b.div(x, b.constant(divisors)), b.div(x, b.fed(divisors))
    b.check(*quotients, b.emit(p.MUL_HIGH, x, y), steps=3)


@given(seeds, awkward, st.sampled_from([1, 2, 33, 700, 5000]), st.sampled_from(["i1", "i2"]))
def test_the_softmax_of_tflite(rng, rows, length, dtype):
    b, scale, axis = Twins(rng), 2 ** rng.uniform(-12, 1), int(rng.integers(2))
    x = b.fed(np.moveaxis(codes(rng, (rows % 9 + 1, length), np.int8), 1, axis))
    options = {"axis": axis, "dtype": np.dtype(dtype), "x_scale": scale, "x_zero_point": 0}
    b.check(b.emit(p.INTEGER_SOFTMAX, x, b.constant(exponentials(scale)), **options))


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_normalizations_and_wide_softmaxes_are_spelled_out_for_the_kernels(rng, dtype):
    b = Twins(rng)
    x = b.fed(codes(rng, (3, 40, 70), dtype))
    table, options = b.constant(byte_exponentials(0.01)), {"longest": 128, "x_scale": 0.01}
    graph = b.finish(
        {
            "normalized": b.emit(p.INTEGER_NORMALIZE, x, axes=(2,), epsilon=0.1, center=True),
            "shares": b.emit(p.WIDE_SOFTMAX, x, table, axis=2, log=False, **options),
        }
    )
    native, defined = (quantir.load(graph, kernels=each) for each in ("native", "numpy"))
    assert_identical(*(model.run({"x1": b.arrays[0]}).values() for model in (native, defined)))
    assert not {"integer_normalize", "wide_softmax"} & {x.kernel for x in native._interpreter.steps}


def test_a_function_that_no_program_says_is_a_table_even_before_a_chain(rng):
    b = Twins(rng)
    x = b.dequantize(b.fed(codes(rng, 99, np.uint8)), *parameters(b, np.uint8))
    own = parameters(b, np.uint8)
    b.check(b.dequantize(b.quantize(b.emit(p.RATIONAL_SIGMOID, x), *own), *own), steps=2)
    assert b.kernels == {"native look_up", "native chain"}
