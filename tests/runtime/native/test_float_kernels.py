"""Float results are the numpy twin's, but for the order of sums and the last bits of functions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantir
from quantir import ir
from quantir.runtime import primitives as p
from quantir.runtime.interpreter import Interpreter
from quantir.runtime.ir.dtypes import FLOAT32
from quantir.runtime.native.interface import Opcode
from quantir.runtime.native.programs import Chain, Program
from quantir.runtime.native.rules.choice import native_rules
from tests.support.kernel_builds import all_builds
from tests.support.twins import Twins, awkward, codes, reals, seeds, windows

SUMS = 2e-5  # float32 sums of up to a few thousand terms, in another order


@given(seeds, windows(), st.data())
@pytest.mark.parametrize("depthwise", [False, True])
def test_convolution(depthwise, rng, geometry, data):
    window, sizes = geometry
    groups = data.draw(awkward if depthwise else st.sampled_from([1, 1, 2, 3]))
    depth, filters = (1, groups) if depthwise else (data.draw(awkward), groups * data.draw(awkward))
    b = Twins(rng)
    x = b.fed(reals(rng, (2, groups * depth, *sizes)))
    w, bias = (b.fed_or_stored(reals(rng, s)) for s in ((filters, depth, *window.kernel), filters))
    b.check(b.emit(p.CONV, x, w, bias, window=window, group=groups), tolerance=SUMS)


@given(seeds, st.sampled_from([(), (2,), (3, 1)]), st.integers(2, 230), awkward, awkward)
def test_matrix_product_with_bias_and_residual(rng, stack, rows, depth, filters):
    b = Twins(rng)
    y = b.matmul(
        b.fed(reals(rng, (2, rows, depth))), b.fed_or_stored(reals(rng, (*stack, depth, filters)))
    )
    y = b.add(b.add(b.mul(y, 0.3), b.constant(reals(rng, filters))), b.fed(reals(rng, y.shape)))
    b.check(y, tolerance=SUMS)


@given(seeds, st.booleans().flatmap(windows), awkward, st.booleans())
def test_pools_are_identical(rng, geometry, channels, count_pads):
    window, sizes = geometry
    b, x = Twins(rng), reals(rng, (2, channels, *sizes))
    x.flat[rng.integers(x.size)] = np.nan
    x = b.fed(x)
    average = b.emit(p.AVERAGE_POOL, x, window=window, count_pads=count_pads)
    b.check(b.emit(p.MAX_POOL, x, window=window), average, steps=2)


@given(seeds, st.lists(awkward, min_size=1, max_size=3))
def test_a_chain_of_exact_operations_is_identical(rng, shape):
    b, x = Twins(rng), reals(rng, shape)
    x.flat[rng.integers(x.size, size=3)] = [np.nan, np.inf, 2.5]
    x, other = b.fed(x), b.fed(reals(rng, [size if rng.random() < 0.5 else 1 for size in shape]))
    y = b.div(
        b.sub(b.mul(x, other), b.cast(b.fed(codes(rng, shape, np.int32) >> 28), FLOAT32)), 0.3
    )
    y = b.where(
        b.less(y, other), b.emit(p.SQRT, b.emit(p.ABS, y)), b.emit(p.NEG, b.emit(p.ROUND, x))
    )
    b.check(b.clamp(y, other, 2))


@pytest.mark.parametrize("primitive", [p.EXP, p.EXPM1, p.ERF, p.TANH, p.SIGMOID, p.SIN, p.COS])
def test_functions_are_accurate_over_the_whole_range(primitive, rng):
    sizes = np.geomspace(1e-30, 1e30, 4000)
    x = np.concatenate([np.linspace(-100, 100, 20001), sizes, -sizes, [np.inf, -np.inf, np.nan]])
    b, x = Twins(rng), x.astype(np.float32)
    graph = b.finish({"y": b.emit(primitive, b.fed(x))})
    with np.errstate(all="ignore"):
        expected = primitive.compute(x.astype(np.float64)).astype(np.float32)
    # Four units in the last place. Near a root of sine or cosine, those of the reduced argument.
    # The sigmoid's formula gives 0 once exp(-x) overflows, in numpy too.
    least = np.finfo(np.float32).smallest_subnormal
    absolute = {p.SIN: 1e-9, p.COS: 1e-9, p.SIGMOID: 2.0**-128}.get(primitive, least)
    for name, library in all_builds().items():
        (actual,) = Interpreter(graph, native_rules(library))([x])
        np.testing.assert_allclose(actual, expected, 4 * 2.0**-23, absolute, err_msg=name)


@pytest.mark.parametrize("primitive", [p.EXP, p.ERF, p.TANH, p.SIGMOID, p.SIN, p.COS, p.SQRT])
def test_an_element_does_not_depend_on_the_others(primitive, rng):
    b, x = Twins(rng), reals(rng, 9000)
    graph = b.finish({"y": b.emit(primitive, b.input("x", np.float32, ["n"]))})
    x[1::2] *= 1e5
    for name, library in all_builds().items():
        run = Interpreter(graph, native_rules(library))
        np.testing.assert_array_equal(run([x])[0][:400:2], run([x[:400:2]])[0], name)


@given(seeds, awkward, st.sampled_from([5, 33, 384, 2500]), st.booleans(), st.booleans())
def test_normalization_whole_or_spelled_out(rng, channels, length, center, whole):
    b = Twins(rng)
    x = b.fed(reals(rng, (2, channels, length)) + 3)
    if whole:
        y = b.emit(p.NORMALIZE, x, axes=(2,), epsilon=1e-5, center=center)
    else:
        y = b.sub(x, b.reduce(x, p.Reduction.MEAN, [-1], keepdims=True)) if center else x
        variance = b.reduce(b.mul(y, y), p.Reduction.MEAN, [-1], keepdims=True)
        deviation = b.emit(p.SQRT, b.add(variance, 1e-5))
        y = b.div(y, deviation) if rng.random() < 0.5 else b.mul(y, b.div(1, deviation))
    gain, bias = b.constant(reals(rng, length)), b.fed(reals(rng, (channels, 1)))
    b.check(b.add(b.mul(y, gain), bias), tolerance=SUMS)


@given(seeds, awkward, awkward, awkward, awkward, st.integers(1, 3), st.integers(0, 3))
def test_attention(rng, length, keys, size, value_size, group, mask_form):
    b = Twins(rng)
    shapes = (2, 2 * group, length, size), (2, 2, keys, size), (2, 2, keys, value_size)
    mask = reals(rng, [(), (2, 1, 1, keys), (length, keys), (2 * group, length, 1)][mask_form])
    mask[mask > 1.5] = -np.inf
    operands = [b.fed(reals(rng, shape)) for shape in shapes] + [b.fed(mask)] * bool(mask_form)
    b.check(b.emit(p.ATTENTION, *operands, scale=0.3), tolerance=SUMS)


@given(seeds, st.sampled_from([(3,), (2, 3)]), awkward, awkward, awkward, st.booleans())
def test_attention_spelled_out(rng, stack, length, keys, size, masked):
    b = Twins(rng)
    q, k, v = (b.fed(reals(rng, stack + s)) for s in ((length, size), (size, keys), (keys, size)))
    scores = b.div(b.matmul(q, k), 5.5)
    scores = b.add(b.fed(reals(rng, (1, keys))), scores) if masked else scores
    b.check(b.matmul(b.emit(p.SOFTMAX, scores, axis=-1, log=False), v), tolerance=SUMS)


@given(seeds, awkward, st.sampled_from([1, 7, 16, 1000, 5000]))
def test_softmax(rng, rows, length):
    b, x = Twins(rng), reals(rng, (rows, length)) * 20
    x[0, 0] = rng.choice([-np.inf, np.inf, np.nan, 1e30])
    b.check(b.emit(p.SOFTMAX, b.fed(x), axis=-1, log=False), tolerance=SUMS)


@pytest.mark.parametrize("axis", [2, 3])
def test_attention_is_fused_around_a_softmax_that_is_spelled_out(rng, axis):
    b = ir.Builder()
    q, k, v = (b.input(name, FLOAT32, (1, 2, 16, 16)) for name in "qkv")
    graph = b.finish({"y": b.matmul(b.emit(p.SOFTMAX, b.matmul(q, k), axis=axis, log=False), v)})
    inputs = {name: reals(rng, (1, 2, 16, 16)) for name in "qkv"}
    whole, spelled = (quantir.load(x).run(inputs)["y"] for x in (graph, ir.decompose(graph)))
    np.testing.assert_allclose(spelled, whole, rtol=0, atol=0 if axis == 3 else SUMS)


def test_softmax_keeps_its_smallest_probabilities(rng):
    b, x = Twins(rng), np.linspace(0, -110, 441, dtype=np.float32)
    graph = b.finish({"y": b.emit(p.SOFTMAX, b.fed(x), axis=-1, log=False)})
    powers = np.exp(x.astype(np.float64))
    least = np.finfo(np.float32).smallest_subnormal
    for name, library in all_builds().items():
        (actual,) = Interpreter(graph, native_rules(library))([x])
        np.testing.assert_allclose(actual, powers / powers.sum(), SUMS, least, err_msg=name)


@given(seeds, awkward, awkward, awkward, st.integers(1, 3), st.sampled_from([0, 0, 1, 5, 40]))
def test_cached_attention(rng, length, stored, size, group, window):
    b, total = Twins(rng), stored + length - rng.integers(2)
    new = [b.fed(reals(rng, (2, heads, length, size))) for heads in (2 * group, 2, 2)]
    past = [b.fed(x) for x in reals(rng, (2, 2, 2, stored, size))]
    starts = rng.integers(0, total - length + 1, 2)
    ends = starts + rng.integers(1, length + 1, 2)
    sinks = reals(rng, 2 * group) if rng.random() < 0.5 else np.float32(-np.inf)
    bias = b.fed(reals(rng, (2, 1, length, total))) if rng.random() < 0.5 else None
    results = b.emit_many(
        p.CACHED_ATTENTION,
        *(*new, *past, *map(b.fed, (starts, ends, np.int64(total), sinks)), bias),
        scale=0.3,
        softcap=float(rng.choice([0, 0, 2])),
        causal=bool(window or rng.integers(3)),
        window=window,
    )
    b.check(*results, tolerance=SUMS)


@given(seeds, awkward, awkward, st.integers(0, 3), st.booleans())
def test_rotary_is_identical(rng, length, pairs, spare, interleaved):
    b = Twins(rng)
    b.arrays.append(reals(rng, (2, length, 3, 2 * pairs + spare)).swapaxes(1, 2))
    x = b.input("x", np.float32, b.arrays[0].shape)
    cos, sin = (b.constant(reals(rng, (2, 1, length, pairs))) for _ in range(2))
    b.check(b.emit(p.ROTARY, x, cos, sin, interleaved=interleaved), native=pairs > 1)


@given(seeds, st.lists(awkward, min_size=1, max_size=4), st.booleans(), st.data())
@pytest.mark.parametrize("kind", ["sum", "mean", "max", "min"])
def test_reductions_along_any_axes(kind, rng, shape, keepdims, data):
    axes = data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))
    b, x = Twins(rng), reals(rng, shape[:3] + [3] * (len(shape) > 3)) + 4
    if kind in ("max", "min"):
        x.flat[rng.integers(x.size)] = np.nan
    y = b.reduce(b.fed(x), p.Reduction(kind), sorted(axes), keepdims=keepdims)
    b.check(y, tolerance=SUMS * (kind in ("sum", "mean")))


@given(seeds, st.lists(awkward, min_size=2, max_size=3), st.integers(0, 1))
def test_softmax_along_any_axis(rng, shape, axis):
    b = Twins(rng)
    b.check(b.emit(p.SOFTMAX, b.fed(reals(rng, shape)), axis=axis, log=False), tolerance=SUMS)


def test_a_fused_multiply_add_rounds_once():
    """The product is a tie between two floats, which the far smaller addend decides."""
    program, x = Program(), np.float32([1 + 2**-12, -1 - 2**-12] * 3)
    addends = np.float32([2**-80, 2**-80, -(2**-80), -(2**-80), 0, np.inf])
    total = program.emit(Opcode.FMA, *(program.input(FLOAT32) for _ in range(3)))
    code, low, high = Chain(program, total, FLOAT32).code, 1 + 2**-11, 1 + 2**-11 + 2**-23
    for name, library in all_builds().items():
        assert library("elementwise")(code, y := np.empty_like(x), x, np.abs(x), addends)
        assert y.tolist() == [high, -low, low, -high, low, np.inf], name


def test_a_far_cosine_is_accurate_near_its_roots(rng):
    b, x = Twins(rng), np.float32([7.7291789e28, 2.1999385e10])
    graph = b.finish({"y": b.emit(p.COS, b.fed(x))})
    for name, library in all_builds().items():
        (actual,) = Interpreter(graph, native_rules(library))([x])
        np.testing.assert_allclose(actual, [-1.6147698e-09, -2.0126460e-09], 2.0**-22, err_msg=name)
