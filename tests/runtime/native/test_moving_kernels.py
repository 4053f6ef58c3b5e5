"""Resizing, padding, joining and gathering give the numpy twin's results on every build."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantir.runtime import primitives as p
from tests.support.twins import Twins, awkward, codes, reals, seeds, windows

TYPES = st.sampled_from(list(map(np.dtype, ["i1", "u2", "f4", "i8"])))
SHAPES = st.tuples(st.integers(1, 2), awkward, st.integers(1, 9), st.integers(1, 9))


def numbers(rng, shape, dtype):
    return reals(rng, shape) if dtype.kind == "f" else codes(rng, shape, dtype)


def resized(b, x, **how):
    sizes = b.constant(
        [size + b.rng.choice([1, 2, size, -(size // 2) or 3]) for size in x.shape[2:]]
    )
    corners = str(b.rng.choice(["half_pixel", "asymmetric", "align_corners"]))
    how = p.Resampling(coordinate_transformation_mode=corners, **how)
    return b.emit(p.RESIZE, x, sizes, axes=(2, 3), how=how)


@given(seeds, SHAPES, TYPES)
def test_the_nearest_element_of_any_type(rng, shape, dtype):
    b = Twins(rng)
    b.check(resized(b, b.fed(numbers(rng, shape, dtype))))


@given(seeds, SHAPES, st.sampled_from(["linear", "cubic"]), st.integers(0, 1))
def test_interpolation(rng, shape, mode, antialias):
    b = Twins(rng)
    y = resized(b, b.fed(reals(rng, shape)), mode=mode, antialias=antialias)
    b.check(y, tolerance=1e-6)


@given(seeds, windows(), st.sampled_from([1, 3, 17]))
def test_col2im_adds_in_the_definitions_order(rng, geometry, channels):
    (window, sizes), b = geometry, Twins(rng)
    blocks = math.prod(extent.outputs for extent in window.extents(sizes))
    columns = b.fed(reals(rng, (2, channels * math.prod(window.kernel), blocks)))
    b.check(b.emit(p.COL2IM, columns, b.constant(sizes), window=window))


@given(seeds, SHAPES, TYPES)
@pytest.mark.parametrize("mode", p.PadMode)
def test_pad(mode, rng, shape, dtype):
    b, pads = Twins(rng), np.append(rng.integers(3, size=7), 1)
    x = b.fed(numbers(rng, [size + 2 for size in shape], dtype))
    b.check(b.emit(p.PAD, x, b.constant(pads), b.constant(7, dtype), mode=mode))


@given(seeds, SHAPES, TYPES, st.integers(-4, 3))
def test_concat_and_gather(rng, shape, dtype, axis):
    b, other = Twins(rng), list(shape)
    other[axis] += 2
    x = b.concat([b.fed(numbers(rng, each, dtype)) for each in (shape, other)], axis % 4)
    indices = b.fed(rng.integers(-x.size(axis), x.size(axis), (2, 3)))
    b.check(b.gather(x, indices, axis % 4), steps=2)


@given(seeds, SHAPES, TYPES)
def test_dilate(rng, shape, dtype):
    b, steps = Twins(rng), tuple(rng.integers(1, 4, 2).tolist())
    x = b.fed(numbers(rng, shape, dtype))
    b.check(b.emit(p.DILATE, x, b.constant(7, dtype), axes=(-1, 2), steps=steps))
