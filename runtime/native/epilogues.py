"""Finds the operations after a product that its kernel can apply to each tile as it finishes."""

from dataclasses import dataclass, replace

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import FLOAT32, INT8, INT32, Array, integer_range
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.types import shapes_conflict
from quantir.runtime.ir.uses import Uses
from quantir.runtime.native.products import Product, Slot, as_vector, find_product
from quantir.runtime.plan.steps import constants
from quantir.runtime.primitives.qlinear import add_coefficients

_LONGEST = 8  # requantize, two clamps, add, two clamps, and some to spare


@dataclass(frozen=True)
class FusedProduct:
    product: Product
    table: tuple[Array, ...] = ()
    """The rows of the REQUANTIZATION operand: see c/kernels/epilogue.h."""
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

    def channel_constants(self, values: tuple[Value, ...]) -> list[Array] | None:
        arrays = constants(values)
        if arrays is None or not all(map(self.product.is_per_channel, values)):
            return None
        return [array.ravel() for array in arrays]


def find_fused_product(op: Op, uses: Uses, room: int = _LONGEST) -> FusedProduct | None:
    """The product that `op` is, or ends the epilogue of."""
    if product := find_product(op, uses):
        return FusedProduct(product)
    if op.primitive not in _EXTENSIONS or room == 0:
        return None
    extend, positions = _EXTENSIONS[op.primitive]
    for position in positions:
        value = op.inputs[position]
        cast = uses.privately_made_by(value, p.CAST) if op.primitive is p.MUL else None
        if cast and cast.inputs[0].dtype != INT32:
            continue
        source = cast.inputs[0] if cast else value
        if source in uses.producers and uses.is_private(source) and op.inputs.count(value) == 1:
            fused = find_fused_product(uses.producers[source], uses, room - 1)
            if fused and (
                extended := extend(fused.then(cast) if cast else fused, op, position, uses)
            ):
                return extended
    return None


def _requantize(fused: FusedProduct, op: Op, position: int, uses: Uses) -> FusedProduct | None:
    if (parameters := fused.channel_constants(op.inputs[1:])) is None:
        return None
    a_scale, b_scale, scale, zero_point = parameters
    bounds = map(np.array, integer_range(op.output.dtype))
    return replace(fused.then(op), table=((a_scale * b_scale) / scale, zero_point, *bounds))


def _clamp(fused: FusedProduct, op: Op, position: int, uses: Uses) -> FusedProduct | None:
    if not fused.table or (bound := fused.channel_constants(op.inputs[1:])) is None:
        return None
    narrow = np.maximum if op.primitive is p.MAX else np.minimum
    *others, low, high = fused.table
    return replace(fused.then(op), table=(*others, narrow(low, bound[0]), narrow(high, bound[0])))


def _may_be_residual(fused: FusedProduct, other: Value) -> bool:
    shape = fused.output.dims
    return (
        fused.residual is None
        and other.shape is not None
        and not shapes_conflict(other.shape, shape)
        and all((dim == 1) == (size == 1) for dim, size in zip(other.shape, shape, strict=True))
    )


def _quantized_add(fused: FusedProduct, op: Op, position: int, uses: Uses) -> FusedProduct | None:
    other = op.inputs[3 - position]
    parameters = fused.channel_constants(op.inputs[1:3] + op.inputs[4:])
    if not fused.table or parameters is None or not _may_be_residual(fused, other):
        return None
    channels = fused.output.dim(fused.product.channel_axis)
    if not isinstance(channels, int) or channels == 1:  # single elements are added in another order
        return None
    a_ratio, b_ratio, offset = add_coefficients(*parameters)
    ratios = (b_ratio, a_ratio) if position else (a_ratio, b_ratio)
    extended = fused.then(op).product
    settings = extended.settings._replace(
        signed_residual=other.dtype == INT8, residual_first=position > 0
    )
    table = (*fused.table, *ratios, offset, *map(np.array, integer_range(op.output.dtype)))
    return FusedProduct(replace(extended, settings=settings), table, other, fused)


def _scale(fused: FusedProduct, op: Op, position: int, uses: Uses) -> FusedProduct | None:
    factor = op.inputs[1 - position]
    later = fused.residual or {Slot.SCALE, Slot.BIAS} & fused.product.sources.keys()
    if later or op.output.dtype != FLOAT32 or not fused.product.is_per_channel(factor):
        return None
    both = uses.made_by(factor, p.MUL)  # a dynamic input scale times the weights' scales
    if both is None or not all(map(fused.product.is_per_channel, both.inputs)):
        return fused.then(op, slot=Slot.SCALE, operand=factor)
    fused = fused.then(both, slot=Slot.SCALE, operand=both.inputs[0])
    return fused.then(op, slot=Slot.SCALE_FACTOR, operand=both.inputs[1])


def _add(fused: FusedProduct, op: Op, position: int, uses: Uses) -> FusedProduct | None:
    other = op.inputs[1 - position]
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


_EXTENSIONS = {
    p.REQUANTIZE: (_requantize, (0,)),
    p.MAX: (_clamp, (0,)),
    p.MIN: (_clamp, (0,)),
    p.QUANTIZED_ADD: (_quantized_add, (0, 3)),
    p.MUL: (_scale, (0, 1)),
    p.ADD: (_add, (0, 1)),
}
"""How each primitive joins an epilogue, and which of its operands may be the product."""
