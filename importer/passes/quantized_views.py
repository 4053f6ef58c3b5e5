"""Sees a float value as the codes that it was dequantized from."""

from dataclasses import dataclass, replace

from quantir.importer.passes.rewriting import Rewriter
from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32
from quantir.runtime.ir.graph import Op, Value


class NotFusedError(Exception):
    """A precondition of fusion fails. The text says which, for the coverage report."""


@dataclass(frozen=True)
class Layout:
    """A scale and zero point for a whole tensor, or for each index along one of its axes."""

    scale: Value
    zero_point: Value
    axis: int | None
    """Counted from the end, as broadcasting does: -1 is the last."""

    @staticmethod
    def of(op: Op, what: str) -> "Layout":
        """The layout of a quantize or dequantize operation that integer primitives can take."""
        x, scale, zero_point = op.inputs
        if zero_point.dtype not in EIGHT_BIT:
            raise NotFusedError(f"{what} has {zero_point.dtype} codes, not 8-bit integers")
        if scale.dtype != FLOAT32:
            raise NotFusedError(f"{what} has a {scale.dtype} scale, not float32")
        blocks = op.attributes["blocks"]
        if not blocks:
            return Layout(scale, zero_point, None)
        if len(blocks) > 1 or blocks[0][1] != 1:
            raise NotFusedError(f"{what} is quantized in blocks")
        if x.shape is None:
            raise NotFusedError(f"the rank of {what} is unknown")
        return Layout(scale, zero_point, blocks[0][0] % x.rank - x.rank)

    @property
    def blocks(self) -> p.Blocks:
        return () if self.axis is None else ((self.axis, 1),)

    def broadcastable(self, b: Rewriter, axis: int | None = None) -> tuple[Value, Value]:
        """The parameters, shaped to broadcast along their own axis or along `axis`."""
        ones = range(1, -(axis or self.axis or -1))
        scale, zero_point = (
            v if v.shape == () else b.unsqueeze(v, ones) for v in (self.scale, self.zero_point)
        )
        return scale, zero_point


@dataclass(frozen=True)
class Quantized:
    codes: Value
    layout: Layout

    def require_axis(self, allowed: int | None, what: str) -> None:
        if self.layout.axis not in (None, allowed):
            raise NotFusedError(f"the scales of {what} vary along an axis that is summed over")


_VIEWS = (p.TRANSPOSE, p.RESHAPE, p.SQUEEZE, p.UNSQUEEZE)
_MAX_VIEWS = 4


def dequantize_behind(b: Rewriter, value: Value, user: Op) -> tuple[Op, list[Op]] | None:
    """The DequantizeLinear node that `value` comes from, and the views that lie between.

    A dequantize inside the user's own converter is part of a fixed formula, and does not count.
    """
    views: list[Op] = []
    while len(views) < _MAX_VIEWS and (view := b.made_by(value, *_VIEWS)):
        views.insert(0, view)
        value = view.inputs[0]
    op = b.made_by(value, p.DEQUANTIZE)
    if op is None or (op.origin is not None and op.origin is user.origin):
        return None
    return op, views


def quantized(b: Rewriter, value: Value, user: Op, what: str) -> Quantized:
    """The 8-bit codes of `value`, with any views applied to them instead."""
    found = dequantize_behind(b, value, user)
    if found is None:
        raise NotFusedError(f"{what} is not quantized")
    op, views = found
    codes, layout = op.inputs[0], Layout.of(op, what)
    for view in views:
        if layout.axis is not None:
            if view.primitive is not p.TRANSPOSE:
                raise NotFusedError(f"{what} is reshaped after being dequantized per axis")
            perm = view.attributes["perm"]
            layout = replace(layout, axis=perm.index(layout.axis + len(perm)) - len(perm))
        codes = b.emit(view.primitive, codes, *view.inputs[1:], **view.attributes)
    return Quantized(codes, layout)
