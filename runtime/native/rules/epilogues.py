"""Finds the operations after a product that its kernel can apply to each tile as it finishes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, INT8, INT32, Array, DType, integer_range
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import (
    Match,
    Pattern,
    Rule,
    apply_rules,
    operation,
)
from quantir.runtime.ir.types import shapes_conflict
from quantir.runtime.ir.uses import Uses
from quantir.runtime.native.interface import Requantization as Row
from quantir.runtime.native.interface import Slot
from quantir.runtime.native.rules.fixed_point import rescaling
from quantir.runtime.native.rules.low_bit_products import LOW_BIT_PRODUCTS
from quantir.runtime.native.rules.products import DENSE_PRODUCTS, Product, as_vector
from quantir.runtime.primitives.quantized.qlinear import add_coefficients

_LONGEST = 8  # requantize, two clamps, add, two clamps, and some to spare


PRODUCTS = (*LOW_BIT_PRODUCTS, *DENSE_PRODUCTS)

Table: TypeAlias = Mapping[Row, Array]
"""The rows of the REQUANTIZATION operand. Each has one number, or one for each channel."""


def requantization(multiplier: Array, zero_point: Array, dtype: DType) -> Table:
    low, high = map(np.array, integer_range(dtype))
    return {Row.MULTIPLIER: multiplier, Row.ZERO_POINT: zero_point, Row.LOW: low, Row.HIGH: high}


def requantization_table(rows: Table) -> Array:
    table = np.empty((len(rows), max(row.size for row in rows.values())), FLOAT32)
    for index, row in rows.items():
        table[index] = row
    return table


@dataclass(frozen=True)
class FusedProduct:
    product: Product
    table: Table = field(default_factory=dict)
    residual: Value | None = None
    plain: "FusedProduct | None" = None
    """The same without the residual and what follows, for one that turns out to broadcast."""

    @property
    def output(self) -> Value:
        return self.product.ops[-1].output

    def then(
        self, *ops: Op, slot: Slot | None = None, operand: Value | None = None
    ) -> "FusedProduct":
        sources = dict(self.product.sources)
        if slot is not None and operand is not None:
            sources[slot] = as_vector(operand)
        return replace(
            self, product=replace(self.product, ops=self.product.ops + ops, sources=sources)
        )

    def channel_constants(self, values: Iterable[Value]) -> list[Array] | None:
        listed = list(values)
        if not all(v.constant is not None and self.product.is_per_channel(v) for v in listed):
            return None
        return [np.asarray(value.constant).ravel() for value in listed]


def find_fused_product(op: Op, uses: Uses, room: int = _LONGEST) -> FusedProduct | None:
    """The product that `op` is, or ends the epilogue of."""
    if product := apply_rules(PRODUCTS, op, uses):
        return FusedProduct(product)
    return apply_rules(_EXTENSIONS, op, uses, room) if room else None


_Extension: TypeAlias = Callable[[FusedProduct, Match], FusedProduct | None]
_SOURCE = operation().named("source")


def _extension(pattern: Pattern) -> Callable[[_Extension], Rule[FusedProduct]]:
    def action(extend: _Extension, room: int, match: Match) -> FusedProduct | None:
        if match.values.get("other") in [op.output for op in match.ops]:
            return None
        fused = find_fused_product(match.op("source"), match.uses, room - 1)
        return fused and extend(fused, match)

    return lambda extend: Rule(pattern, partial(action, extend))


@_extension(p.REQUANTIZE(_SOURCE))
def _requantize(fused: FusedProduct, match: Match) -> FusedProduct | None:
    op = match.root
    parameters = fused.channel_constants(op.inputs[1:])
    if parameters is None or op.output.dtype not in EIGHT_BIT:
        return None
    x_scale, w_scale, scale, zero_point = parameters
    table = requantization((x_scale * w_scale) / scale, zero_point, op.output.dtype)
    return replace(fused.then(op), table=table)


@_extension(p.RESCALE(_SOURCE))
def _rescale(fused: FusedProduct, match: Match) -> FusedProduct | None:
    op = match.root
    to_codes = (op["x"].dtype, op.output.dtype) == (INT32, INT8)
    if not (to_codes and fused.channel_constants(op.inputs[1:])) or (rows := rescaling(op)) is None:
        return None
    extended = fused.then(op).product
    sources = {**extended.sources, Slot.RESCALING: (Value.of(rows), None)}
    return FusedProduct(replace(extended, sources=sources))


@_extension(operation([p.MIN, p.MAX], _SOURCE, "other"))
def _clamp(fused: FusedProduct, match: Match) -> FusedProduct | None:
    if not fused.table or (bound := fused.channel_constants([match["other"]])) is None:
        return None
    narrow = np.maximum if match.root.primitive is p.MAX else np.minimum
    last = (Row.SUM_LOW, Row.SUM_HIGH) if fused.residual else (Row.LOW, Row.HIGH)
    table = {**fused.table, **{row: narrow(fused.table[row], bound[0]) for row in last}}
    return replace(fused.then(match.root), table=table)


def _may_be_residual(fused: FusedProduct, other: Value) -> bool:
    shape = fused.output.dims
    return (
        fused.residual is None
        and other.shape is not None
        and not shapes_conflict(other.shape, shape)
        and all((dim == 1) == (size == 1) for dim, size in zip(other.shape, shape, strict=True))
    )


@_extension(p.QUANTIZED_ADD(a=_SOURCE, b="other") | p.QUANTIZED_ADD(a="other", b=_SOURCE))
def _quantized_add(fused: FusedProduct, match: Match) -> FusedProduct | None:
    op, other = match.root, match["other"]
    parameters = fused.channel_constants(v for name, v in op.operands.items() if "_" in name)
    if not fused.table or parameters is None or not _may_be_residual(fused, other):
        return None
    channels = fused.output.dim(fused.product.channel_axis)
    if not isinstance(channels, int) or channels == 1:  # single elements are added in another order
        return None
    a_ratio, b_ratio, offset = add_coefficients(*parameters)
    residual_first = other is op["a"]
    ratios = (b_ratio, a_ratio) if residual_first else (a_ratio, b_ratio)
    extended = fused.then(op).product
    settings = extended.settings._replace(
        signed_residual=other.dtype == INT8, residual_first=residual_first
    )
    rows = Row.OWN_RATIO, Row.RESIDUAL_RATIO, Row.OFFSET, Row.SUM_LOW, Row.SUM_HIGH
    numbers = *ratios, offset, *map(np.array, integer_range(op.output.dtype))
    table = {**fused.table, **dict(zip(rows, numbers, strict=True))}
    return FusedProduct(replace(extended, settings=settings), table, other, fused)


_AS_FLOATS = p.CAST(_SOURCE).where(lambda match: match["source"].dtype == INT32, "not the sums")


@_extension(p.MUL(_AS_FLOATS | _SOURCE, "other"))
def _scale(fused: FusedProduct, match: Match) -> FusedProduct | None:
    _, *casts, op = match.ops
    fused, factor = fused.then(*casts), match["other"]
    later = fused.residual or {Slot.SCALE, Slot.BIAS} & fused.product.sources.keys()
    if later or op.output.dtype != FLOAT32 or not fused.product.is_per_channel(factor):
        return None
    both = match.uses.made_by(factor, p.MUL)  # a dynamic input scale times the weights' scales
    if both is None or not all(map(fused.product.is_per_channel, both.inputs)):
        return fused.then(op, slot=Slot.SCALE, operand=factor)
    fused = fused.then(both, slot=Slot.SCALE, operand=both["a"])
    return fused.then(op, slot=Slot.SCALE_FACTOR, operand=both["b"])


@_extension(p.ADD(_SOURCE, "other"))
def _add(fused: FusedProduct, match: Match) -> FusedProduct | None:
    op, other = match.root, match["other"]
    if op.output.dtype == INT32 and Slot.INTEGER_BIAS not in fused.product.sources:
        fits = fused.product.is_per_channel(other)
        return fused.then(op, slot=Slot.INTEGER_BIAS, operand=other) if fits else None
    if op.output.dtype != FLOAT32 or fused.residual is not None:
        return None
    if Slot.BIAS not in fused.product.sources and fused.product.is_per_channel(other):
        return fused.then(op, slot=Slot.BIAS, operand=other)
    if _may_be_residual(fused, other):
        return replace(fused.then(op), residual=other, plain=fused)
    return None


_EXTENSIONS = (_requantize, _rescale, _clamp, _quantized_add, _scale, _add)
