"""Finds the codes behind a float operand, in the form that the integer primitives take.

Producers spell `(codes - zero_point) * scale` in many ways. None is matched as such: each operation
on the way is applied to the codes, the scale or the zero point instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import (
    EIGHT_BIT,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    SIXTEEN_BIT,
    Array,
    DType,
    bit_width,
    integer_range,
    is_integer,
)
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import NoMatchError, operation
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.rewriting import Rewriter
from quantir.runtime.passes.qdq.moves import collapsed, moved, on_codes
from quantir.runtime.passes.qdq.quantized import LONGEST_TRACE, Quantized
from quantir.runtime.passes.qdq.requantizing import is_ordinary_scale
from quantir.runtime.passes.qdq.stored import GRID_ERROR, on_grid, stored_array
from quantir.runtime.primitives.casting import convert
from quantir.runtime.primitives.images.channels_last import channel_axis

# Not every producer quantizes again after a MaxPool or a Slice, since they keep the levels.
_ON_CODES = operation(Trait.KEEPS_CODES, "x")
_LONGEST = 12
EITHER_WIDTH = (*EIGHT_BIT, *SIXTEEN_BIT)
"""The codes of integer-only hardware. Elsewhere only those of 8 bits are fused."""


def plain_codes(op: Op, operand: str, what: str, dtypes: Sequence[DType] = EIGHT_BIT) -> Quantized:
    """The codes of a `quantize` or `dequantize`, with parameters per tensor or per axis."""
    found = Quantized.of(op, operand)
    if found.zero_point.dtype not in dtypes:
        wanted = "8-bit" if dtypes == EIGHT_BIT else "8-bit or 16-bit"
        raise NoMatchError(f"{what} has {found.zero_point.dtype} codes, not {wanted} integers")
    if found.scale.dtype != FLOAT32:
        raise NoMatchError(f"{what} has a {found.scale.dtype} scale, not float32")
    if [size for _, size in found.blocks] not in ([], [1]):
        raise NoMatchError(f"{what} is quantized in blocks")
    if found.blocks and found.codes.shape is None:
        raise NoMatchError(f"the rank of {what} is unknown")
    return found


def selects_codes(op: Op, source: Quantized) -> bool:
    """Whether `op` may select from the codes instead, and leave their parameters as they are."""
    channels = 1 - len(op.output.shape or ()) if channel_axis(op) == 1 else -1
    pooled_channels = op.primitive is p.MAX_POOL and source.axis == channels
    return (source.axis is None or pooled_channels) and is_ordinary_scale(source.scale)


def dequantize_behind(b: Rewriter, value: Value) -> tuple[Op, list[Op]] | None:
    """The DequantizeLinear node that `value` comes from, and the operations between."""
    source, between = _ON_CODES.trace(value, b.uses, LONGEST_TRACE)
    op = b.uses.made_by(source, p.DEQUANTIZE)
    return None if op is None or op.attributes["fixed"] else (op, [m.root for m in between])


def has_codes(b: Rewriter, value: Value) -> bool:
    """A quick look along one path."""
    for _ in range(_LONGEST):
        if (op := b.uses.producers.get(value)) is None:
            return False
        if _is_source(op):
            return True
        if (place := _place(op)) is None:
            return False
        value = op.inputs[place]
    return False


def codes_behind(
    b: Rewriter,
    value: Value,
    what: str,
    dtypes: Sequence[DType] = EIGHT_BIT,
    *,
    axis: int | None = None,
) -> Quantized:
    """The codes of a float value. `axis` is the one along which a weight's scales may vary."""
    try:
        found = _as_written(b, value, what, dtypes)
        if axis is None or found.axis in (None, axis):
            return found
        return _from_numbers(b, value, axis) or found
    except NoMatchError:
        derived = _derived(b, value, dtypes)
        if axis is not None and not (derived and derived.axis in (None, axis)):
            derived = _from_numbers(b, value, axis) or derived
        if derived is None:
            raise
        return derived


def _as_written(b: Rewriter, value: Value, what: str, dtypes: Sequence[DType]) -> Quantized:
    """A `dequantize` and some selections. Only here may the parameters come at run time."""
    if (behind := dequantize_behind(b, value)) is None:
        raise NoMatchError(f"{what} is not quantized")
    found = plain_codes(behind[0], "x", what, dtypes)
    if found.scale.constant is None and stored_array(found.scale, b.uses) is not None:
        raise NoMatchError(f"the scale of {what} is not a plain constant")
    for op in behind[1]:
        if Trait.REARRANGES not in op.primitive.traits:
            if not selects_codes(op, found):
                raise NoMatchError(f"the scale of {what} is not one positive constant")
        elif found.axis is not None:
            if op.primitive is not p.TRANSPOSE:
                raise NoMatchError(f"{what} is reshaped after being dequantized per axis")
            perm = op.attributes["perm"]
            found = replace(found, blocks=((perm.index(found.axis + len(perm)), 1),))
        found = replace(found, codes=on_codes(b, op, found.codes))
    return found


def _from_numbers(b: Rewriter, value: Value, axis: int) -> Quantized | None:
    numbers = stored_array(value, b.uses) if value.dtype == FLOAT32 else None
    if numbers is None or numbers.ndim < -axis or (found := on_grid(numbers, axis)) is None:
        return None
    codes, scale, zero_point = map(Value.of, found)
    return Quantized(codes, scale, zero_point, ((axis % codes.rank, 1),) * scale.rank)


@dataclass(frozen=True)
class _Affine:
    """`(codes - zero_point) * scale`, with float64 parameters that broadcast against the codes."""

    codes: Value
    scale: Array
    zero_point: Array


def _is_source(op: Op) -> bool:
    if op.primitive is not p.CAST:
        return op.primitive is p.DEQUANTIZE and not op.attributes["fixed"]
    codes, wide = op["x"].dtype, op.output.dtype
    return is_integer(codes) and bit_width(codes) <= 8 and wide.itemsize > 1


def _place(op: Op) -> int | None:
    """Of the operand that has the codes, if the operation can be applied to those."""
    if op.primitive in (p.ADD, p.SUB, p.MUL, p.DIV):
        place = int(op["a"].constant is not None and op.primitive is not p.DIV)
        return None if op.inputs[1 - place].constant is None else place
    return 0 if op.primitive in (p.CAST, p.NEG) or 0 in op.carried else None


def _derived(b: Rewriter, value: Value, dtypes: Sequence[DType]) -> Quantized | None:
    x = _affine(b, value, _LONGEST) if has_codes(b, value) else None
    return _as_quantized(x) if x and x.codes.dtype in dtypes else None


def _affine(b: Rewriter, value: Value, depth: int) -> _Affine | None:
    # Narrower floats would round, and unsigned integers wrap below 0.
    is_exact = value.dtype in (FLOAT32, FLOAT64) or value.dtype in (INT32, INT64)
    if (op := b.uses.producers.get(value)) is None or not depth or not is_exact:
        return None
    if _is_source(op):
        return _source(b, op)
    if op.primitive is p.CONCAT:
        return _joined(b, op, [_affine(b, part, min(depth - 1, 2)) for part in op.inputs])
    if (place := _place(op)) is None or (x := _affine(b, op.inputs[place], depth - 1)) is None:
        return None
    return _moved(b, op, x) if op.carried else _after_arithmetic(op, place, x)


def _source(b: Rewriter, op: Op) -> _Affine | None:
    codes, parameters = op["x"], [np.ones(()), np.zeros(())]
    blocks = op.attributes.get("blocks", ())
    if not is_integer(codes.dtype) or [size for _, size in blocks] not in ([], [1]):
        return None
    for place, parameter in enumerate(op.inputs[1:]):
        numbers = stored_array(parameter, b.uses)
        if numbers is None or (numbers.ndim and codes.shape is None):
            return None
        after = [1] * (codes.rank - 1 - blocks[0][0] % codes.rank) if numbers.ndim else []
        parameters[place] = convert(numbers, dtype=FLOAT64).reshape((*numbers.shape, *after))
    return _Affine(
        _folded(b, b.cast(codes, INT8)) if bit_width(codes.dtype) < 8 else codes, *parameters
    )


def _folded(b: Rewriter, codes: Value) -> Value:
    stored = None if codes.constant is not None else stored_array(codes, b.uses)
    return codes if stored is None else Value.of(stored)


def _after_arithmetic(op: Op, place: int, x: _Affine) -> _Affine | None:
    dtype, primitive = op.output.dtype, op.primitive
    if op.output.shape is None or op.output.shape != op.inputs[place].shape:
        return None
    if primitive is p.CAST:
        return None if is_integer(dtype) else x
    if primitive is p.NEG:
        return replace(x, scale=-x.scale)
    other = np.asarray(collapsed(np.asarray(op.inputs[1 - place].constant)), FLOAT64)
    if primitive in (p.MUL, p.DIV):
        return None if is_integer(dtype) else replace(x, scale=primitive.compute(x.scale, other))
    sign = -1 if primitive is p.SUB else 1
    scale, offset = (x.scale * sign, other) if place else (x.scale, other * sign)
    return _Affine(x.codes, scale, x.zero_point - offset / scale)


def _moved(b: Rewriter, op: Op, x: _Affine) -> _Affine | None:
    chooses = Trait.MOVES not in op.primitive.traits  # by order, which a negative scale reverses
    scale, zero_point = moved(x.scale, op), moved(x.zero_point, op)
    if scale is None or zero_point is None or (chooses and not scale > 0):
        return None
    operands = [x.codes, *op.inputs[1:]]
    for place in op.carried[1:]:  # zeros may be mixed in
        fill = op.inputs[place]
        if fill.shape != () or fill.scalar() != 0 or not _is_code(zero_point, x.codes):
            return None
        operands[place] = b.like(round(float(zero_point)), x.codes)
    return _Affine(_folded(b, on_codes(b, op, *operands)), scale, zero_point)


def _joined(b: Rewriter, op: Op, parts: list[_Affine | None]) -> _Affine | None:
    """Parts that all have one scale and one zero point."""
    found = list(filter(None, parts))
    kinds = {(x.codes.dtype, *x.scale.flat, *x.zero_point.flat) for x in found}
    if len(found) < len(parts) or len(kinds) > 1 or len(kinds.pop()) > 3:
        return None
    return replace(found[0], codes=_folded(b, on_codes(b, op, *(x.codes for x in found))))


def _is_code(number: Array | float, codes: Value) -> bool:
    low, high = integer_range(codes.dtype)
    nearest = np.clip(np.rint(number), low, high)
    return bool(np.all(np.abs(number - nearest) <= GRID_ERROR * np.abs(nearest)))


def _as_quantized(x: _Affine) -> Quantized | None:
    codes, scale, zero_point = x.codes, collapsed(x.scale), collapsed(x.zero_point)
    axes = {axis for v in (scale, zero_point) for axis in range(-v.ndim, 0) if v.shape[axis] != 1}
    if len(axes) > 1 or not _is_code(zero_point, codes):
        return None
    with np.errstate(over="ignore"):
        scales, zero_points = (
            Value.of(v.astype(dtype).reshape(-1 if v.size != 1 else ()))
            for v, dtype in ((scale, FLOAT32), (np.rint(zero_point), codes.dtype))
        )
    blocks = tuple((axis % codes.rank, 1) for axis in axes)
    return Quantized(codes, scales, zero_points, blocks) if is_ordinary_scale(scales) else None
