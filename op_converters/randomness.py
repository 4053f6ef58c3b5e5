"""Operators that draw random numbers."""

import numpy as np

from quantir.op_converters.checks import checked
from quantir.op_converters.registry import Results, converter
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


def _stretched(b: Builder, draws: Value, factor: float, offset: float, dtype: DType) -> Value:
    return b.cast(b.add(b.mul(draws, factor), offset), dtype)


@converter("RandomUniform", versions=(1, 22))
def random_uniform(
    b: Builder, /, *, shape: Ints, dtype: int = 1, low: float = 0.0, high: float = 1.0,
    seed: float | None = None,
) -> Value:  # fmt: skip
    return _stretched(b, _draw(b, shape, seed), high - low, low, dtypes.from_onnx(dtype))


@converter("RandomUniformLike", versions=(1, 22))
def random_uniform_like(
    b: Builder, x: Value, /, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0,
    seed: float | None = None,
) -> Value:  # fmt: skip
    return _stretched(b, _draw(b, b.shape(x), seed), high - low, low, _type_like(x, dtype))


@converter("RandomNormal", versions=(1, 22))
def random_normal(
    b: Builder, /, *, shape: Ints, dtype: int = 1, mean: float = 0.0, scale: float = 1.0,
    seed: float | None = None,
) -> Value:  # fmt: skip
    return _stretched(b, _draw(b, shape, seed, normal=True), scale, mean, dtypes.from_onnx(dtype))


@converter("RandomNormalLike", versions=(1, 22))
def random_normal_like(
    b: Builder, x: Value, /, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0,
    seed: float | None = None,
) -> Value:  # fmt: skip
    return _stretched(b, _draw(b, b.shape(x), seed, normal=True), scale, mean, _type_like(x, dtype))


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


def _all_kept(b: Builder, x: Value) -> Value:
    return b.broadcast(b.constant(True), b.shape(x))


@converter("Dropout", versions=(7,))
def dropout_with_typed_mask(b: Builder, x: Value, /, *, ratio: float = 0.5) -> Results:
    return [x, b.cast(_all_kept(b, x), x.dtype)]


@converter("Dropout", versions=(10,))
def dropout_by_attribute(b: Builder, x: Value, /, *, ratio: float = 0.5) -> Results:
    return [x, _all_kept(b, x)]


@converter("Dropout", versions=(12, 13, 22))
def dropout(
    b: Builder, x: Value, ratio: Value | None = None, training_mode: Value | None = None, /, *,
    seed: int | None = None,
) -> Results:  # fmt: skip
    if training_mode is None or training_mode.scalar() == 0:
        return [x, _all_kept(b, x)]
    chance = b.cast(b.scalar(ratio or b.constant(0.5), "ratio"), FLOAT64)
    chance = b.where(b.scalar(training_mode, "training_mode"), chance, 0)
    valid = b.emit(p.AND, b.binary(p.LESS_EQUAL, 0, chance), b.less(chance, 1))
    chance = checked(b, chance, valid, "the ratio must be in [0, 1)")
    kept = b.emit(p.LESS_EQUAL, chance, _draw(b, b.shape(x), seed))
    return [b.where(kept, b.cast(b.div(b.cast(x, FLOAT64), b.sub(1, chance)), x.dtype), 0), kept]
