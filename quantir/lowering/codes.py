"""What the lowering's passes ask of codes, and of the operations that only carry them."""

from collections.abc import Callable

from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.passes.qdq.moves import on_codes
from quantir.runtime.passes.qdq.operands import EITHER_WIDTH, plain_codes
from quantir.runtime.passes.qdq.quantized import Quantized
from quantir.runtime.passes.qdq.requantizing import is_ordinary_scale, scale_of, stored

MOST_STEPS = 2
"""How far the codes of a lowered layer may be from ONNX's."""


def fixed_codes(op: Op, operand: str, what: str) -> Quantized:
    """The 8-bit or 16-bit codes of a `quantize` or `dequantize` with stored parameters."""
    found = plain_codes(op, operand, what, EITHER_WIDTH)
    scale_of(found.scale)
    stored(found.zero_point, "a zero point")
    return found


def is_per_tensor(codes: Quantized) -> bool:
    return codes.scale.shape == codes.zero_point.shape == () and is_ordinary_scale(codes.scale)


def carry(b: Builder, op: Op, convert: Callable[[Value], Value]) -> Value:
    """The operation again, with its carried operands converted by a function that keeps order."""
    places = op.carried
    operands = [convert(v) if place in places else v for place, v in enumerate(op.inputs)]
    origin, b.origin = b.origin, op.origin
    result = on_codes(b, op, *operands)
    b.origin = origin
    return result
