"""Makes unsigned codes signed, by taking 128 or 32,768 from them and their zero points."""

import numpy as np

from quantir.lowering.codes import carry
from quantir.runtime import primitives as p
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import INT8, INT16, INT32, UINT8, UINT16, DType
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.patterns import Match, Pattern, operation, rule
from quantir.runtime.ir.rewriting import Rewriter

_ZEROS = {INT8: 0, UINT8: 128, INT16: 0, UINT16: 32768}
_SIGNED = {UINT8: INT8, UINT16: INT16}


def _changed(x: Pattern | str, *types: tuple[DType, DType]) -> Pattern:
    def zero(dtype: DType) -> Pattern:
        return Pattern(test=lambda v: (v.dtype, v.shape, v.scalar()) == (dtype, (), _ZEROS[dtype]))

    narrow, wide = (
        p.RESCALE(x, zero(old), 2**30, 30, zero(new), scales=None) for old, new in types
    )
    return narrow | wide


UNSIGNED = _changed("x", (INT8, UINT8), (INT16, UINT16))
"""The unsigned form of the codes x, which remains only where the model gives it out."""
SIGNED = _changed("x", *_SIGNED.items())
_THERE_AND_BACK = _changed(UNSIGNED.shared(), *_SIGNED.items())


def converted(b: Builder, x: Value, dtype: DType) -> Value:
    if x.constant is not None:
        sign = np.array(max(_ZEROS[x.dtype], _ZEROS[dtype])).astype(x.dtype)
        return Value.of((x.constant ^ sign).view(dtype), x.name)
    one = b.constant(2**30, INT32), b.constant(30, INT32)
    source, target = (b.constant(_ZEROS[each], each) for each in (x.dtype, dtype))
    return b.emit(p.RESCALE, x, source, *one, target, rounding="single", left_shift=0, scales=None)


def signed(b: Rewriter, x: Value) -> Value:
    if x.dtype not in _SIGNED:
        return x
    op = b.uses.producers.get(x)
    found = op and UNSIGNED.match(op, b.uses)
    return found["x"] if found else converted(b, x, _SIGNED[x.dtype])


@rule(operation())
def make_signed(b: Rewriter, match: Match) -> Value | None:
    op, operands = match.root, match.root.operands
    if op.primitive is p.SHAPE and (traced := UNSIGNED.trace(op["x"], b.uses, 1))[1]:
        return b.shape(traced[0])
    if found := _THERE_AND_BACK.match(op, b.uses):
        return found["x"]
    if op.carried and op.output.dtype in _SIGNED:
        return converted(b, carry(b, op, lambda x: signed(b, x)), op.output.dtype)
    if op.primitive is p.ARG_EXTREME and op["x"].dtype in _SIGNED:
        return b.emit(op.primitive, signed(b, op["x"]), **op.attributes)
    zero_points = {name: value for name, value in operands.items() if name.endswith("_zero_point")}
    if (
        op.primitive is p.RESCALE
        or not any(value.dtype in _SIGNED for value in zero_points.values())
        or any(value.constant is None for value in zero_points.values())
    ):
        return None
    codes = {*zero_points, *(name.removesuffix("_zero_point") for name in zero_points)}
    inputs = (signed(b, value) if name in codes else value for name, value in operands.items())
    y = b.emit(op.primitive, *inputs, **op.attributes)
    return y if y.dtype == op.output.dtype else converted(b, y, op.output.dtype)
