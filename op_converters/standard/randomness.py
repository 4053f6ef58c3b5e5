"""Operators that draw random numbers."""

import numpy as np

from quantir.op_converters.registry import converter
from quantir.runtime import primitives as p
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.builder import Builder, Sizes
from quantir.runtime.ir.dtypes import FLOAT64, INT64, DType
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.primitive import check_rank
from quantir.runtime.ir.types import Ints


def _draw(b: Builder, shape: Sizes, seed: float | None, *, normal: bool = False) -> Value:
    if seed is not None and seed % 1 != 0:  # seeds are floats, and 0.1 must differ from 0.2
        seed = int(np.float32(seed).view(np.uint32))
    key = None if seed is None else int(seed) % 2**32
    return b.emit(p.RANDOM, b.sizes(shape), normal=normal, seed=key)


def _type_like(x: Value, dtype: int | None) -> DType:
    return x.dtype if dtype is None else dtypes.from_onnx(dtype)


def _affine(b: Builder, draws: Value, factor: float, offset: float, dtype: DType) -> Value:
    return b.cast(b.add(b.mul(draws, factor), offset), dtype)


@converter("RandomUniform", versions=(1, 22))
def random_uniform(
    b: Builder, /, *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0,
    seed: float | None = None,
) -> Value:  # fmt: skip
    return _affine(b, _draw(b, shape, seed), high - low, low, dtypes.from_onnx(dtype))


@converter("RandomUniformLike", versions=(1, 22))
def random_uniform_like(
    b: Builder, x: Value, /, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0,
    seed: float | None = None,
) -> Value:  # fmt: skip
    return _affine(b, _draw(b, b.shape(x), seed), high - low, low, _type_like(x, dtype))


@converter("RandomNormal", versions=(1, 22))
def random_normal(
    b: Builder, /, *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0,
    seed: float | None = None,
) -> Value:  # fmt: skip
    return _affine(b, _draw(b, shape, seed, normal=True), scale, mean, dtypes.from_onnx(dtype))


@converter("RandomNormalLike", versions=(1, 22))
def random_normal_like(
    b: Builder, x: Value, /, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0,
    seed: float | None = None,
) -> Value:  # fmt: skip
    return _affine(b, _draw(b, b.shape(x), seed, normal=True), scale, mean, _type_like(x, dtype))


@converter("Bernoulli", versions=(15, 22))
def bernoulli(
    b: Builder, x: Value, /, *, dtype: int | None = None, seed: float | None = None
) -> Value:
    return b.cast(b.less(_draw(b, b.shape(x), seed), b.cast(x, FLOAT64)), _type_like(x, dtype))


@converter("Multinomial", versions=(7, 22))
def multinomial(
    b: Builder, logits: Value, /, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    check_rank(logits, 2, "the input")
    chances = b.emit(p.SOFTMAX, b.cast(logits, FLOAT64), axis=1, log=False)
    ends = b.emit(
        p.CUMULATE, chances, b.constant(1, INT64), product=False, exclusive=False, reverse=False
    )
    draws = b.mul(_draw(b, [b.dim(logits, 0), sample_size], seed), b.slice(ends, 1, -1))
    below = b.less(b.unsqueeze(draws, [2]), b.unsqueeze(ends, [1]))
    first = b.emit(
        p.ARG_EXTREME, b.cast(below, dtypes.UINT8), axis=2, largest=True, last=False, keepdims=False
    )
    return b.cast(first, dtypes.from_onnx(dtype))
