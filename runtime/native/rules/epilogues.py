"""Finds the operations after a product that its kernel can apply to each tile as it finishes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32, INT8, INT32, Array, DType, integer_range
from quantir.runtime.ir.evaluation import run_ops
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import (
    Match,
    Pattern,
    Rule,
    apply_rules,
    constant,
    operation,
    rule,
)
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.types import shapes_conflict
from quantir.runtime.ir.uses import Uses
from quantir.runtime.native.interface import Requantization as Row
from quantir.runtime.native.interface import Slot
from quantir.runtime.native.rules.low_bit_products import LOW_BIT_PRODUCTS
from quantir.runtime.native.rules.products import DENSE_PRODUCTS, VECTOR, Product
from quantir.runtime.native.translation import rescaling
from quantir.runtime.passes.tables import (
    QUANTIZED_FUNCTION,
    all_codes,
    function_of_codes,
    may_divide_by_zero,
)
from quantir.runtime.primitives.quantized.qlinear import add_coefficients

_LONGEST = 16  # operations, so that a long run of clamps costs no more to plan than a short one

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
    entries: Callable[[], Array] | None = None
    """Gives a table in which the codes are looked up last."""

    @property
    def output(self) -> Value:
        return self.product.ops[-1].output

    def then(
        self, *ops: Op, slot: Slot | None = None, operand: Value | None = None
    ) -> "FusedProduct":
        sources = dict(self.product.sources)
        if slot is not None and operand is not None:
            sources[slot] = operand, VECTOR
        return replace(
            self, product=replace(self.product, ops=self.product.ops + ops, sources=sources)
        )

    def channel_constants(self, values: Iterable[Value]) -> list[Array] | None:
        listed = list(values)
        if not all(v.constant is not None and self.product.is_per_channel(v) for v in listed):
            return None
        return [np.asarray(value.constant).ravel() for value in listed]


_Found: TypeAlias = dict[Value, FusedProduct]
"""By their results, the products that may still be extended."""


class Fusions:
    """The fused products of a plan's graphs. Each is a product, or extends an earlier one."""

    def __init__(self) -> None:
        self._graphs: dict[Uses, dict[Op, FusedProduct]] = {}

    def ending_in(self, op: Op | None, uses: Uses) -> FusedProduct | None:
        if uses not in self._graphs:
            self._graphs[uses] = dict(_fused_products(uses))
        return self._graphs[uses].get(op) if op else None


def _fused_products(uses: Uses) -> Iterator[tuple[Op, FusedProduct]]:
    found: _Found = {}
    near: set[Value] = set()  # those results, and what follows from them element by element
    for op in uses.positions:
        fused, follows = None, not near.isdisjoint(op.inputs)
        if product := apply_rules(PRODUCTS, op, uses):
            fused = FusedProduct(product)
        elif follows:
            fused = apply_rules(_EXTENSIONS, op, uses, found)
        if fused:
            yield op, fused
            is_closed = fused.entries or Slot.WIDE_RESCALING in fused.product.sources
            if not is_closed and len(fused.product.ops) < _LONGEST:
                found[op.output] = fused
                near.add(op.output)
        elif follows and op.primitive.traits & (Trait.ELEMENTWISE | Trait.CONVERTS):
            near.update(op.outputs if op.primitive is not p.QUANTIZE else ())


_Extension: TypeAlias = Callable[[FusedProduct, Match], FusedProduct | None]
_SOURCE = operation().named("source")


def _extension(pattern: Pattern) -> Callable[[_Extension], Rule[FusedProduct]]:
    def action(extend: _Extension, found: _Found, match: Match) -> FusedProduct | None:
        if match.values.get("other") in [op.output for op in match.ops]:
            return None
        fused = found.get(match["source"])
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
    sources = {
        **extended.sources,
        Slot.RESCALING: (Value.of(np.array(np.broadcast_arrays(*map(np.ravel, rows)))), None),
    }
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
    return FusedProduct(replace(extended, settings=settings), table, other)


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
        return replace(fused.then(op), residual=other)
    return None


def _looked_up(fused: FusedProduct | None, ops: Sequence[Op]) -> FusedProduct | None:
    if fused is None or not {fused.output.dtype, ops[-1].output.dtype} <= {*EIGHT_BIT}:
        return None
    codes = fused.output
    return replace(fused.then(*ops), entries=lambda: run_ops(ops, {codes: all_codes(codes.dtype)}))


@_extension(p.TABLE(_SOURCE, constant()))
def _table(fused: FusedProduct, match: Match) -> FusedProduct | None:
    return _looked_up(fused, [match.root])


@rule(QUANTIZED_FUNCTION)
def _function(found: _Found, match: Match) -> FusedProduct | None:
    if (function := function_of_codes(match.root, match.uses, _LONGEST)) is None:
        return None
    ops, codes = function
    inner = codes, *(op.output for op in ops[:-1])
    if may_divide_by_zero(ops) or not all(match.uses.is_private(x, *ops) for x in inner):
        return None
    return _looked_up(found.get(codes), ops)


_EXTENSIONS = (_requantize, _rescale, _clamp, _quantized_add, _scale, _add, _table, _function)
