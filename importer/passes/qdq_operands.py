"""The operands of a QDQ group, in the forms that the integer primitives take."""

from dataclasses import replace

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import EIGHT_BIT, FLOAT32
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.ir.patterns import NoMatchError
from quantir.runtime.ir.quantized import LONGEST_TRACE, REARRANGEMENT, Quantized
from quantir.runtime.ir.rewriting import Rewriter


def eight_bit(op: Op, operand: str, what: str) -> Quantized:
    """The codes of a `quantize` or `dequantize`, with parameters per tensor or per axis."""
    found = Quantized.of(op, operand)
    if found.zero_point.dtype not in EIGHT_BIT:
        raise NoMatchError(f"{what} has {found.zero_point.dtype} codes, not 8-bit integers")
    if found.scale.dtype != FLOAT32:
        raise NoMatchError(f"{what} has a {found.scale.dtype} scale, not float32")
    if [size for _, size in found.blocks] not in ([], [1]):
        raise NoMatchError(f"{what} is quantized in blocks")
    if found.blocks and found.codes.shape is None:
        raise NoMatchError(f"the rank of {what} is unknown")
    return found


def dequantize_behind(b: Rewriter, value: Value) -> tuple[Op, list[Op]] | None:
    """The DequantizeLinear node that `value` comes from, and the rearrangements between."""
    source, between = REARRANGEMENT.trace(value, b.uses, LONGEST_TRACE)
    op = b.uses.made_by(source, p.DEQUANTIZE)
    return None if op is None or op.attributes.get("fixed") else (op, [m.root for m in between])


def eight_bit_codes(b: Rewriter, value: Value, what: str) -> Quantized:
    """The codes of a float value, with any rearrangements applied to them instead."""
    if (behind := dequantize_behind(b, value)) is None:
        raise NoMatchError(f"{what} is not quantized")
    found = eight_bit(behind[0], "x", what)
    for op in behind[1]:
        if found.axis is not None:
            if op.primitive is not p.TRANSPOSE:
                raise NoMatchError(f"{what} is reshaped after being dequantized per axis")
            perm = op.attributes["perm"]
            found = replace(found, blocks=((perm.index(found.axis + len(perm)), 1),))
        moved = b.emit(op.primitive, found.codes, *op.inputs[1:], **op.attributes)
        found = replace(found, codes=moved)
    return found
