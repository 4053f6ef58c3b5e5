"""Finds matrix products and convolutions that the kernel in c/kernels/product.h can compute."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.budget import may_prepare
from quantir.runtime.ir.dtypes import (
    BFLOAT16,
    EIGHT_BIT,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    Array,
)
from quantir.runtime.ir.evaluation import run_ops
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import Match, NoMatchError, Pattern, constant, operation, rule
from quantir.runtime.native.calls import Calls
from quantir.runtime.native.interface import (
    EXACT_TAPS,
    MAX_SPATIAL_AXES,
    Method,
    Settings,
    Slot,
    WideRow,
)
from quantir.runtime.native.programs import cast
from quantir.runtime.native.views import View


class Form(NamedTuple):
    """Brings an operand into the kernel's form."""

    of_array: Callable[[Array], Array]
    of_view: Callable[[Calls, View], View] | None = None
    """For one that comes at run time. Without it the step cannot be part of a tape."""


Source: TypeAlias = tuple[Value, Form | None]


def float_vector(array: Array) -> Array:
    return array.astype(FLOAT32).ravel()


VECTOR = Form(np.ravel, Calls.flat)
CONTIGUOUS = Form(np.ascontiguousarray, Calls.contiguous)
FLOAT_VECTOR = Form(float_vector, lambda calls, x: calls.flat(cast(calls, x, FLOAT32)))


@dataclass(frozen=True)
class Product:
    ops: tuple[Op, ...]
    settings: Settings
    sources: Mapping[Slot, Source] = field(default_factory=dict)
    window: p.Window | None = None
    """None for a matrix product."""
    in_place: bool = False
    """Whether the kernel reads the weights as they are stored. Otherwise they are packed."""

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


def either_way_round(matrix: Pattern) -> Pattern:
    """The weights "w" of a product, which other products may read too."""
    return (p.TRANSPOSE(matrix, perm=(1, 0)) | matrix).named("w").shared()


@rule(operation([p.CONV, p.CONV_INTEGER, p.MATMUL, p.MATMUL_INTEGER], x="x", w="w"))
def _plain_product(match: Match) -> Product:
    op, x, w = match.root, match["x"], match["w"]
    if any(
        value.dtype not in (EIGHT_BIT if "w_zero_point" in op.operands else [FLOAT32])
        for value in (x, w)
    ):
        raise NoMatchError(f"no native kernel multiplies {x.dtype} by {w.dtype}")
    return _product(op)


def _product(op: Op) -> Product:
    x, w = op["x"], op["w"]
    integer, window = "w_zero_point" in op.operands, op.attributes.get("window")
    if x.shape is None or w.shape is None or min(x.rank, w.rank) < 2 or 0 in w.shape:
        raise NoMatchError("an operand is a vector, is empty, or has an unknown rank")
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
        sources[Slot.WEIGHT_ZERO_POINTS] = (w_zero, FLOAT_VECTOR)
    if bias:
        sources[Slot.INTEGER_BIAS if integer else Slot.BIAS] = (bias, VECTOR if integer else None)
    if window and settings.groups > 1 and w.dims[:2] == (settings.groups, 1):
        return _depthwise(product, op) or product
    return product


def _depthwise(product: Product, op: Op) -> Product | None:
    sources = dict(product.sources)
    if op.primitive is p.CONV_INTEGER:
        w, zero_point = op["w"].constant, op["w_zero_point"].constant
        if w is None or zero_point is None or w[0].size > EXACT_TAPS:
            return None
        centered = w.astype(FLOAT32) - zero_point.reshape(-1, *[1] * (w.ndim - 1))
        sources[Slot.WEIGHTS] = (Value.of(centered), None)
        del sources[Slot.WEIGHT_ZERO_POINTS]
    settings = product.settings._replace(method=Method.DEPTHWISE, groups=1)
    return Product(product.ops, settings, sources, product.window)


_WIDE_SUMS = operation([p.CONV_INTEGER, p.MATMUL_INTEGER], w=constant(), bias=constant()).named(
    "sums"
)


@rule(p.RESCALE(_WIDE_SUMS, 0, *[constant()] * 3))
def _wide_product(match: Match) -> Product | None:
    """Of int16 codes without a zero point. Only its rescale sees the sums of 48 bits."""
    op, rescale = match.op("sums"), match.root
    types = op["x"].dtype, op["w"].dtype.itemsize, op.output.dtype, rescale.output.dtype.kind
    if types != (INT16, 1, INT64, "i") or op["x_zero_point"].scalar() != 0:
        return None
    product, parameters = _product(op), rescale.inputs[2:]
    filters = op.output.dim(product.channel_axis)
    if product.settings.stacked or not all(map(product.is_per_channel, parameters)):
        return None
    table = np.empty((len(WideRow), int(filters or 0)), INT64)
    for row, value in zip(WideRow, (op["bias"], *parameters), strict=True):
        table[row] = np.ravel(np.asarray(value.constant))
    sources = {**product.sources, Slot.WIDE_RESCALING: (Value.of(table), None)}
    del sources[Slot.INPUT_ZERO_POINT], sources[Slot.INTEGER_BIAS]
    method = Method.WIDE_CODES
    if product.settings.method is Method.DEPTHWISE:
        centered = np.asarray(sources[Slot.WEIGHTS][0].constant).astype(INT32)
        method, sources[Slot.WEIGHTS] = Method.WIDE_DEPTHWISE, (Value.of(centered), None)
    settings = product.settings._replace(method=method)
    return replace(product, ops=match.ops, settings=settings, sources=sources)


_NARROW_METHODS = {FLOAT16: Method.FLOAT16S, BFLOAT16: Method.BFLOAT16S}
_TURNED = Form(np.transpose, lambda calls, w: w.transpose((1, 0)))
_AS_FLOAT32 = Form(lambda w: w.astype(FLOAT32), lambda calls, w: cast(calls, w, FLOAT32))


@rule(operation([p.CONV, p.MATMUL], x="x", w=either_way_round(p.CAST("narrow").named("wide"))))
def _narrow_product(match: Match) -> Product | None:
    """Weights of 16 bits stay so in memory, and the kernel widens them."""
    narrow = match["narrow"]
    if narrow.dtype not in _NARROW_METHODS or match["w"].dtype != FLOAT32:
        return None
    if (product := _plain_product.action(match)) is None or product.settings.stacked:
        return None
    prepare: Form | None
    method, prepare = product.settings.method, _AS_FLOAT32  # a depthwise filter is tiny
    if method is Method.FLOATS:
        method = _NARROW_METHODS[narrow.dtype]
        prepare = None if match["w"] is match["wide"] else _TURNED
    return replace(
        product,
        ops=match.ops,
        settings=product.settings._replace(method=method),
        sources={**product.sources, Slot.WEIGHTS: (narrow, prepare)},
    )


@rule(p.CONV("x", p.DEQUANTIZE(constant("codes"), constant(), constant()).named("w").shared()))
def _dequantized_filters(match: Match) -> Product | None:
    """They are dequantized once, as they are packed. A matrix is read as it is stored instead."""
    codes, dequantize = np.asarray(match["codes"].constant), match.op("w")
    if (product := _plain_product.action(match)) is None or not may_prepare(4 * codes.nbytes):
        return None
    weights = match["codes"], Form(lambda _: run_ops([dequantize], {}))
    return replace(product, ops=match.ops, sources={**product.sources, Slot.WEIGHTS: weights})


DENSE_PRODUCTS = (_narrow_product, _dequantized_filters, _plain_product, _wide_product)
