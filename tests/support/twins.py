"""Runs a graph on every build of the native kernels, and compares with the numpy definitions."""

import numpy as np
from hypothesis import strategies as st

from quantir.runtime import primitives as p
from quantir.runtime.interpreter import Interpreter
from quantir.runtime.ir.builder import Builder
from quantir.runtime.native.rules.choice import native_rules
from tests.support.kernel_builds import all_builds

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
code_types = st.sampled_from([np.dtype(np.uint8), np.dtype(np.int8)])
awkward = st.sampled_from([1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 32, 33, 48, 70])
"""Sizes around the widths of vectors, tiles and panels."""


def codes(rng, shape, dtype):
    """Uniform codes, or only the two extremes, which make the largest sums."""
    info = np.iinfo(dtype)
    if info.bits == 8 and np.prod(shape) > 16 and rng.random() < 0.4:
        # Like trained weights: few neighbours would saturate the 8-bit instruction.
        spread = rng.normal((info.min + info.max + 1) / 2, 20, shape)
        spread[rng.random(shape) < 0.03] = rng.choice([info.min, info.max])
        return np.clip(spread, info.min, info.max).astype(dtype)
    if rng.random() < 0.4:
        return np.asarray(
            rng.choice([info.min, info.max], shape, p=rng.permutation([0.1, 0.9])), dtype
        )
    return np.asarray(rng.integers(info.min, info.max, shape, endpoint=True), dtype)


def reals(rng, shape):
    return np.asarray(rng.normal(size=shape), np.float32)


def scales(rng, shape=()):
    """Half of them are powers of two, which make exact ties."""
    powers = 2.0 ** rng.integers(-6, 0, shape)
    return np.asarray(
        powers if rng.random() < 0.5 else powers * rng.uniform(1, 2, shape), np.float32
    )


def in_any_layout(rng, array):
    """The same values: as they are, channels last, with axes reversed, or strided backwards."""
    choice = rng.integers(4) if array.ndim > 1 else 0
    if choice == 1:
        return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)
    if choice == 2:
        return np.asfortranarray(array)
    return array[..., ::-1].repeat(2, -1)[..., ::-2] if choice == 3 else array


@st.composite
def windows(draw, ceil_mode=False):
    """A window, and spatial sizes that it fits."""
    rank = draw(st.integers(1, 3))

    def each(low, high, count=rank):
        return tuple(draw(st.integers(low, high)) for _ in range(count))

    auto_pad = draw(st.sampled_from([p.AutoPad.NOTSET, *p.AutoPad]))
    window = p.Window(each(1, 3), each(1, 3), each(1, 2), each(0, 2, 2 * rank), auto_pad, ceil_mode)
    extra = each(0, (450, 30, 4)[rank - 1])
    return window, tuple(window.span(axis) + more for axis, more in enumerate(extra))


class Twins(Builder):
    """A builder that keeps an array for each input."""

    def __init__(self, rng):
        super().__init__()
        self.rng, self.arrays = rng, []
        self.kernels = set()
        """Those that any build has used."""

    def fed(self, array, shape=None):
        self.arrays.append(in_any_layout(self.rng, np.asarray(array)))
        return self.input(f"x{len(self.arrays)}", array.dtype, shape or array.shape)

    def fed_or_stored(self, array):
        return self.fed(array) if self.rng.random() < 0.3 else self.constant(array)

    def check(self, *outputs, steps=1, tolerance=0, native=True):
        """The plan has `steps` steps, none falls back to numpy, and the results are the twin's.

        `tolerance` is for floats, as a share of the largest result.
        """
        graph = self.finish({f"y{index}": value for index, value in enumerate(outputs)})
        expected = Interpreter(graph)(self.arrays)
        for name, library in all_builds().items():
            outcomes = []
            interpreter = Interpreter(graph, native_rules(_recording(library, outcomes)))
            actual = interpreter(self.arrays)
            assert steps in (None, len(interpreter.steps)), [
                step.kernel for step in interpreter.steps
            ]
            assert not native or (outcomes and all(outcomes)), name
            for ours, theirs in zip(actual, expected, strict=True):
                allowed = tolerance * np.abs(theirs[np.isfinite(theirs)].astype(float)).max(
                    initial=0
                )
                np.testing.assert_allclose(ours, theirs, 0, allowed, err_msg=name, strict=True)
            self.kernels.update(step.kernel for step in interpreter.steps)
        return interpreter.steps


def _recording(library, outcomes):
    def bind(name):
        kernel = library(name)

        def call(*operands):
            outcomes.append(kernel(*operands))
            return outcomes[-1]

        return call

    return bind
