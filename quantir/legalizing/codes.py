"""Products of any codes, for a back end that multiplies only int8."""

import numpy as np

from quantir import ir
from quantir.ir import primitives as p
from quantir.legalizing.operands import is_uniform, require, sizes
from quantir.runtime.ir.dtypes import INT8, INT32, INT64, UINT8


@ir.rule(ir.operation([p.CONV_INTEGER, p.MATMUL_INTEGER]))
def with_plain_codes(b: ir.Builder, match: ir.Match) -> ir.Value | None:
    """A product is linear, so any other codes or zero points make several with plain int8."""
    op = match.root
    if op.output.dtype == INT64:
        return None
    name = next(
        (n for n in "xw" if op[n].dtype != INT8 or not is_uniform(op[f"{n}_zero_point"])), ""
    )
    if not name:
        return None
    codes, zero_point = op[name], op[f"{name}_zero_point"]

    def product(codes: ir.Value, zero_point: ir.Value) -> ir.Value:
        operands = op.operands | {name: codes, f"{name}_zero_point": zero_point}
        return b.emit(op.primitive, *list(operands.values())[:4], **op.attributes)

    wide = [b.cast(each, INT32) for each in (codes, zero_point)]
    if codes.dtype == UINT8:
        sums = product(*(b.cast(b.sub(each, 128), INT8) for each in wide))
    elif codes.dtype != INT8:
        lows = [b.binary(p.AND, each, 255) for each in wide]
        byte = np.dtype(f"{codes.dtype.kind}1")
        highs = [b.div(b.sub(each, low), 256) for each, low in zip(wide, lows, strict=True)]
        sums = b.mul(product(*(b.cast(each, byte) for each in highs)), 256)
        sums = b.add(sums, product(*(b.cast(each, UINT8) for each in lows)))
    else:
        shape, zero = sizes(codes), b.like(0, codes)
        if op.primitive is p.MATMUL_INTEGER:
            summed = -1 if name == "x" else -2
            require(sizes(zero_point, 2)[summed] == 1, "a zero point varies within a sum")
            shape = (1, shape[-1]) if name == "x" else (shape[-2], 1)
        ones = b.broadcast(b.like(1, codes), shape)
        sums = b.sub(product(codes, zero), b.mul(product(ones, zero), wide[1]))
    return b.add(sums, op.operands.get("bias"))
