"""Finds matrix products and convolutions that the kernel in c/kernels/product.h can compute."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import (
    EIGHT_BIT,
    FLOAT32,
    INT8,
    INT64,
    Array,
    bit_width,
    integer_range,
    is_integer,
)
from quantir.runtime.ir.folding import run_ops
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import (
    Match,
    NoMatchError,
    Pattern,
    constant,
    operation,
    rule,
)
from quantir.runtime.ir.types import Ints
from quantir.runtime.primitives.casting import convert

MAX_SPATIAL_AXES = 3
_EXACT_TAPS = 64  # a depthwise sum of this many products of codes is exact in floats
_ROUNDED_CHUNK = 32

Method = IntEnum(
    "Method", "CODES BYTES FLOATS LOW_BITS LOW_BITS_ROUNDED DEPTHWISE SUM_POOL MAX_POOL", start=0
)
Slot = IntEnum(
    "Slot",
    "SETTINGS INPUT INPUT_ZERO_POINT OUTPUT WEIGHTS WEIGHT_ZERO_POINTS WEIGHT_SCALES"
    " EXCESS_WEIGHTS EXCESS_WORDS EXCESS_STARTS WEIGHT_SUMS"
    " INTEGER_BIAS SCALE SCALE_FACTOR BIAS REQUANTIZATION RESIDUAL",
    start=0,
)
"""The kernel's operands."""


class Settings(NamedTuple):
    """The fields of the C structure of this name, but for the window's."""

    method: Method
    groups: int = 1
    filters: int = 0
    channels_last: bool = False
    signed_input: bool = False
    signed_weights: bool = False
    stacked: bool = False
    bits: int = 0
    block: int = 0
    rounded_block: int = 0
    weights_by_row: bool = False
    paired: bool = False
    signed_residual: bool = False
    residual_first: bool = False

    def encoded(self, window: p.Window | None = None, sizes: Ints = ()) -> tuple[Array, Ints]:
        """The structure for a window over an input of these spatial sizes, and the output's."""
        if window is None:
            return np.array([*self, *[1] * 9, *[0] * 6], INT64), ()
        extents = window.extents(sizes)
        outputs = tuple(extent.outputs for extent in extents)
        pads = [extent.before for extent in extents]
        ones = [1] * (MAX_SPATIAL_AXES - window.rank)
        fields = [*window.kernel, *ones, *window.strides, *ones, *window.dilations, *ones]
        return np.array([*self, *fields, *pads, *[0] * len(ones), *outputs, *ones], INT64), outputs


Source: TypeAlias = tuple[Value, Callable[[Array], Array] | None]
"""Where an operand comes from, and what brings it into the kernel's form."""


@dataclass(frozen=True)
class Product:
    ops: tuple[Op, ...]
    settings: Settings
    sources: Mapping[Slot, Source] = field(default_factory=dict)
    window: p.Window | None = None
    """None for a matrix product."""

    @property
    def channel_axis(self) -> int:
        """Counted from the end."""
        return -1 if self.window is None else -1 - self.window.rank

    def is_per_channel(self, value: Value) -> bool:
        """Whether `value` broadcasts against the result as one number or as one per channel."""
        result = self.ops[-1].output
        if value.shape is None or value.rank > result.rank:
            return False
        channels = result.dim(self.channel_axis)
        return all(
            dim == 1 or (axis == self.channel_axis and isinstance(dim, int) and dim == channels)
            for axis, dim in enumerate(value.shape, -value.rank)
        )


def as_vector(value: Value) -> Source:
    return value, None if value.rank == 1 else np.ravel


def _float_vector(array: Array) -> Array:
    return array.astype(FLOAT32).ravel()


PRODUCT = operation([p.CONV, p.CONV_INTEGER, p.MATMUL, p.MATMUL_INTEGER], x="x", w="w")


@rule(PRODUCT)
def _plain_product(match: Match) -> Product:
    op, x, w = match.root, match["x"], match["w"]
    integer, window = "w_zero_point" in op.operands, op.attributes.get("window")
    if x.shape is None or w.shape is None or min(x.rank, w.rank) < 2 or 0 in w.shape:
        raise NoMatchError("an operand is a vector, is empty, or has an unknown rank")
    if any(value.dtype not in (EIGHT_BIT if integer else [FLOAT32]) for value in (x, w)):
        raise NoMatchError(f"no native kernel multiplies {x.dtype} by {w.dtype}")
    if window and window.rank > MAX_SPATIAL_AXES:
        raise NoMatchError(f"the native convolution takes up to {MAX_SPATIAL_AXES} spatial axes")
    settings = Settings(
        Method.CODES if integer else Method.FLOATS,
        groups=op.attributes.get("group", 1),
        channels_last=window is None,
        signed_input=x.dtype == INT8,
        signed_weights=w.dtype == INT8,
        stacked=window is None and w.rank > 2,
    )
    sources: dict[Slot, Source] = {Slot.INPUT: (x, None), Slot.WEIGHTS: (w, None)}
    product = Product((op,), settings, sources, window)
    bias = op.operands.get("bias")
    if integer:
        x_zero, w_zero = op["x_zero_point"], op["w_zero_point"]
        per_channel = window or all(map(product.is_per_channel, filter(None, (w_zero, bias))))
        if x_zero.shape != () or not per_channel or w_zero.shape is None:
            raise NoMatchError("a zero point or the bias varies by more than the output's channel")
        sources[Slot.INPUT_ZERO_POINT] = (x_zero, None)
        sources[Slot.WEIGHT_ZERO_POINTS] = (w_zero, _float_vector)
    if bias:
        sources[Slot.INTEGER_BIAS if integer else Slot.BIAS] = (bias, np.ravel if integer else None)
    if window and settings.groups > 1 and w.dims[:2] == (settings.groups, 1):
        return _depthwise(product, op) or product
    return product


def _depthwise(product: Product, op: Op) -> Product | None:
    sources = dict(product.sources)
    if op.primitive is p.CONV_INTEGER:
        w, zero_point = op["w"].constant, op["w_zero_point"].constant
        if w is None or zero_point is None or w[0].size > _EXACT_TAPS:
            return None
        centered = w.astype(FLOAT32) - zero_point.reshape(-1, *[1] * (w.ndim - 1))
        sources[Slot.WEIGHTS] = (Value.of(centered), None)
        del sources[Slot.WEIGHT_ZERO_POINTS]
    settings = product.settings._replace(method=Method.DEPTHWISE, groups=1)
    return Product(product.ops, settings, sources, product.window)


def _stored(name: str) -> Pattern:
    return p.UNPACK(constant(f"{name} bytes")).named(name) | constant(name)


_BLOCKWISE = p.DEQUANTIZE(_stored("codes"), constant("scale"), _stored("zero point")).named("real")
LOW_BIT_PRODUCT = p.MATMUL(
    "x", (p.TRANSPOSE(_BLOCKWISE, perm=(1, 0)) | _BLOCKWISE).named("w").shared()
)


@rule(LOW_BIT_PRODUCT)
def _low_bit_product(match: Match) -> Product | None:
    """Reads the stored codes in place. Their blocks must lie along the summed axis."""
    x, weights, codes, dequantizing = match["x"], match["w"], match["codes"], match.op("real")
    if x.dtype != FLOAT32 or len(x.shape or ()) < 2 or 0 in weights.dims:
        return None  # as for any other weights
    by_row = weights is not dequantizing.output
    data = np.asarray(match.values.get("codes bytes", codes).constant)
    if weights.rank != 2 or not is_integer(codes.dtype) or data.itemsize != 1:
        raise NoMatchError(
            f"each run dequantizes the weights: no kernel reads {codes.type} in place"
        )
    bits, depth, filters = bit_width(codes.dtype), weights.size(0), weights.size(1)
    whole_words = data.shape[1] * 8 >= -(-depth * bits // 32) * 32
    if (bits < 8 and data is codes.constant) or (by_row and not whole_words):
        raise NoMatchError("each run dequantizes the weights: a row does not fill whole words")
    sizes = {axis % 2: size for axis, size in dequantizing.attributes["blocks"]}
    block = min(sizes.get(int(by_row), depth), depth)
    if block == 0 or sizes.get(int(not by_row), 1) != 1:
        raise NoMatchError("each run dequantizes the weights: their blocks span several columns")
    if (offsets := match["zero point"].constant) is None:
        offsets = run_ops([match.op("zero point")], {})

    def by_filter_and_block(parameter: Array) -> Source:
        matrix = _as_matrix(parameter, dequantizing.attributes["blocks"])
        shape = (filters, -(-depth // block))
        return Value.of(matrix), lambda m: np.broadcast_to(
            convert(m, dtype=FLOAT32) if m.dtype != FLOAT32 else m, shape if by_row else shape[::-1]
        ).transpose((0, 1) if by_row else (1, 0))

    signed = integer_range(codes.dtype)[0] < 0
    settings = Settings(Method.LOW_BITS, filters=filters, channels_last=True, signed_weights=signed)
    settings = settings._replace(bits=bits, block=block, weights_by_row=by_row)
    rounding = match.uses.made_by(x, p.ROUND_BLOCKS)
    rounded_block = rounding.attributes["block"] if rounding else 0
    whole_chunks = (depth | block | rounded_block) % _ROUNDED_CHUNK == 0
    if rounding and bits == 4 and by_row and not signed and whole_chunks:
        settings = settings._replace(method=Method.LOW_BITS_ROUNDED, rounded_block=rounded_block)
        x = rounding["x"]
    else:
        rounding = None
    sources: dict[Slot, Source] = {
        Slot.INPUT: (x, np.ascontiguousarray if rounding else None),
        Slot.WEIGHTS: (Value.of(data), np.ascontiguousarray),
        Slot.WEIGHT_SCALES: by_filter_and_block(np.asarray(match["scale"].constant)),
        Slot.WEIGHT_ZERO_POINTS: by_filter_and_block(offsets),
    }
    return Product((rounding, *match.ops) if rounding else match.ops, settings, sources)


PRODUCTS = (_low_bit_product, _plain_product)


def _as_matrix(parameter: Array, blocks: p.Blocks) -> Array:
    """A scale or zero point with its axes where the weight matrix has them."""
    if parameter.size == 1:
        return parameter.reshape(1, 1)
    matrix = parameter.reshape(len(parameter), -1)
    return matrix.T if blocks[0][0] % 2 else matrix
