"""Random quantized operands, and the formulas that serve as oracles, written without quantir."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from tests.support.models import Case, assert_identical

EIGHT_BIT = [np.uint8, np.int8]
NARROW = [ml_dtypes.uint2, ml_dtypes.int2, ml_dtypes.uint4, ml_dtypes.int4]
INTEGER_CODES = [*EIGHT_BIT, np.uint16, np.int16, *NARROW]
FLOAT8 = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
]
FLOAT_CODES = [*FLOAT8, ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]


class Sampler:
    """Makes the choices of one example from a seed.

    Hypothesis favours its simplest values, which for codes and scales are the least telling.
    """

    def __init__(self, seed):
        self.seed, self.rng = seed, np.random.default_rng(seed)
        self.ties = self.flip()  # scales that are powers of two put many results on exact halves

    def __repr__(self):
        return f"Sampler({self.seed})"

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flip(self):
        return self.pick(False, True)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, rank, low=1, high=6):
        return tuple(self.between(low, high) for _ in range(rank))

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.pick(n, n, 1) for n in shape[self.between(0, len(shape)) :])

    def codes(self, dtype, shape=()):
        """Uniform over the whole type. Float codes are finite."""
        if dtype in FLOAT_CODES:
            bits = self.rng.integers(2 ** ml_dtypes.finfo(dtype).bits, size=shape)
            values = np.asarray(bits, np.uint8).view(dtype).astype(np.float32)
            return np.where(np.isfinite(values), values, 0).astype(dtype)
        info = ml_dtypes.iinfo(dtype)
        return np.asarray(self.rng.integers(info.min, info.max + 1, shape)).astype(dtype)

    def scales(self, shape=(), near=2.0**-5, dtype=np.float32):
        exponents = np.log2(near) + self.rng.uniform(-1.5, 1.5, shape)
        return np.asarray(2.0 ** (np.rint(exponents) if self.ties else exponents)).astype(dtype)

    def parameters(self, dtype, shape=(), near=2.0**-5):
        return self.scales(shape, near), self.codes(dtype, shape)

    def reals(self, shape, spread=1.0):
        return np.asarray(self.rng.normal(0, spread, shape), np.float32)

    def case(self, operator, *operands, stored=(), **attributes):
        """The first operand or all are fed at run time, with fixed or with unknown sizes."""
        fed = self.pick([0], [i for i in range(len(operands)) if i not in stored])
        while operands[-1] is None:
            operands = operands[:-1]
        return Case(operator, *operands, fed=fed, symbolic=self.flip(), **attributes)

    def window(self, rank, *, dilations=True):
        """The attributes of a window, and the sizes of an input that holds at least one."""
        kernel = self.shape(rank, 1, 3)
        attributes = {"kernel_shape": kernel, "strides": self.shape(rank, 1, 2)}
        gaps = (1,) * rank
        if self.pick(False, False, True):
            attributes["auto_pad"] = self.pick("VALID", "SAME_UPPER", "SAME_LOWER")
            # With a stride beyond the kernel, SAME asks for negative padding: runtimes differ.
            attributes["strides"] = tuple(map(min, attributes["strides"], kernel))
        else:
            attributes["pads"] = [self.between(0, size - 1) for size in kernel * 2]
            if dilations:
                gaps = attributes["dilations"] = self.shape(rank, 1, 2)
        extents = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
        return attributes, tuple(extent + self.between(0, 4) for extent in extents)


samplers = st.integers(0, 2**32 - 1).map(Sampler)


def assert_matches_onnxruntime(case):
    assert_identical(case.quantir(), case.onnxruntime())


def centered(codes, zero_point):
    return codes.astype(np.int64) - (0 if zero_point is None else zero_point.astype(np.int64))


def dequantized(codes, scale, zero_point):
    return np.asarray(centered(codes, zero_point).astype(np.float32) * scale)


def saturated(scaled, zero_point):
    """Round half to even, add the zero point, and clamp to its type."""
    info = ml_dtypes.iinfo(zero_point.dtype)
    shifted = np.rint(scaled).astype(np.float64) + zero_point.astype(np.float64)
    return np.asarray(np.clip(shifted, info.min, info.max), np.int64).astype(zero_point.dtype)


def requantized(sums, a_scale, b_scale, scale, zero_point):
    return saturated(sums.astype(np.float32) * ((a_scale * b_scale) / scale), zero_point)


def repeated(parameter, sizes, shape):
    """Each entry of a blocked parameter, repeated `sizes` times and cut to `shape`."""
    for axis, size in enumerate(sizes):
        parameter = parameter.repeat(size, axis)
    return parameter[tuple(slice(size) for size in shape)]


def packed(codes, bits):
    """Rows of unsigned codes as bytes, low bits first."""
    stream = np.unpackbits(codes.astype(np.uint8)[..., None], -1, bits, bitorder="little")
    rows = stream.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(rows, -1, bitorder="little")


def assert_within_one_step(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.abs(centered(actual, expected)).max(initial=0) <= 1
