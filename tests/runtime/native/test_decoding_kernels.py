"""A decoder's attention, the halves and non-maximum suppression, on every build."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantir.runtime import primitives as p
from quantir.runtime.interpreter import Interpreter
from quantir.runtime.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.support.twins import Twins, reals, seeds


@given(
    seeds, st.sampled_from([0, 1, 127, 128, 300]), st.sampled_from([8, 24, 72]), st.integers(1, 3)
)
@pytest.mark.parametrize(
    ("dtype", "step"), [(FLOAT32, 2**-16), (FLOAT16, 2**-10), (BFLOAT16, 2**-7)], ids=str
)
def test_a_few_queries_over_a_cache(dtype, step, rng, stored, size, length):
    b, group = Twins(rng), int(rng.choice([1, 2]))

    def fed(heads, rows, width=size):
        b.arrays.append(reals(rng, (2, heads, rows, width)).astype(dtype))
        return b.input(f"x{len(b.arrays)}", dtype, b.arrays[-1].shape)

    starts, total = np.array([stored, rng.integers(stored + 1)]), stored + length
    sinks = reals(rng, 2 * group) if rng.random() < 0.5 else -np.inf
    results = b.emit_many(
        p.CACHED_ATTENTION, fed(2 * group, length), fed(2, length), fed(2, length),
        fed(2, stored), fed(2, stored), b.fed(starts), b.fed(starts + length), b.constant(total),
        b.constant(sinks, dtype), *([fed(1, length, total)] if rng.random() < 0.5 else []),
        scale=size**-0.5, softcap=float(rng.choice([0, 3])), causal=bool(rng.integers(2)),
        window=int(rng.choice([0, 5, 140])),
    )  # fmt: skip
    b.check(*results, tolerance=step)  # the result is rounded once, from sums in another order


@pytest.mark.parametrize("length", [2, 20])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_reaches_only_the_tokens_that_see_it(length, poison, rng):
    b = Twins(rng)
    q, k, v = (reals(rng, (1, 1, length, 8)) for _ in "qkv")
    v[:, :, -1] = poison
    none, start = b.constant(v[:, :, :0]), np.zeros(1, np.int64)
    result, *_ = b.emit_many(
        p.CACHED_ATTENTION, b.fed(q), b.fed(k), b.fed(v), none, none, b.fed(start),
        b.fed(start + length), b.constant(length), b.constant(-np.inf, FLOAT32),
        scale=1.0, softcap=0.0, causal=True, window=0,
    )  # fmt: skip
    b.check(earlier := b.slice(result, 2, 0, -1), steps=None, tolerance=1e-5)
    assert np.isfinite(Interpreter(b.finish({"y": earlier}))(b.arrays)).all()


def test_a_run_of_keys_that_is_all_masked_counts_for_nothing(rng):
    b, bias = Twins(rng), np.zeros((1, 1, 1, 300), FLOAT32)
    bias[..., :200] = -np.inf
    q, k, v = (
        b.input(name, FLOAT32, (1, 2, n, 16)) for name, n in zip("qkv", (1, 300, 300), strict=True)
    )
    b.arrays += [reals(rng, value.shape) for value in (q, k, v)]
    b.check(b.emit(p.ATTENTION, q, k, v, b.constant(bias), scale=0.25), tolerance=1e-5)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_casts_give_numpys_bits(dtype, rng):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = np.sort(every.astype(FLOAT32))
        ties = (wide[:-1] / 2 + wide[1:] / 2)[:-2]
    for x, target in (
        (every[:-3], FLOAT32),
        (np.concatenate([wide, ties, np.nextafter(ties, 0), [65520, 1e30]], dtype=FLOAT32), dtype),
    ):
        b = Twins(rng)
        b.check(b.cast(b.cast(b.fed(x), target), FLOAT32))
        b = Twins(rng)
        b.check(b.cast(b.fed(x[x == x]), target))


@given(seeds, st.sampled_from([1, 9, 200]), st.sampled_from([1, 8, 500]), st.booleans())
def test_non_max_suppression(rng, count, limit, centered):
    b = Twins(rng)
    boxes = rng.integers(0, 9, (2, count, 4)).astype(FLOAT32)  # so that overlaps tie too
    scores = rng.integers(0, 20, (2, 3, count)).astype(FLOAT32)
    for array in (boxes, scores):
        array[rng.random(array.shape) < 0.02] = np.nan
    settings = [b.constant(limit), b.constant(rng.choice([0, 0.25, 0.5, 1]), FLOAT32)]
    settings += [b.constant(4, FLOAT32)] * int(rng.integers(2))
    b.check(
        b.emit(p.NON_MAX_SUPPRESSION, b.fed(boxes), b.fed(scores), *settings, centered=centered)
    )
