"""Says elementwise operations as a program, with the roundings of their definitions."""

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import BOOL, EIGHT_BIT, FLOAT32, INT32, SIXTEEN_BIT, Array
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.native.interface import Opcode
from quantir.runtime.native.programs import ELEMENTS, ROUNDINGS, Program, Register
from quantir.runtime.plan.steps import stored_parameters
from quantir.runtime.primitives.quantized.qlinear import add_coefficients
from quantir.runtime.primitives.quantized.quantization import spread

CODES = *EIGHT_BIT, *SIXTEEN_BIT
_SAME_NAME = {
    primitive: Opcode[primitive.name.upper()]
    for primitive in p.ELEMENTWISE
    if primitive.name.upper() in Opcode.__members__
}
_ON_INT32 = {
    p.ADD: Opcode.INT_ADD,
    p.SUB: Opcode.INT_SUB,
    p.MUL: Opcode.INT_MUL,
    p.DIV: Opcode.INT_DIV,
    p.MUL_HIGH: Opcode.MUL_HIGH,
    p.MIN: Opcode.INT_MIN_OF,
    p.MAX: Opcode.INT_MAX_OF,
    p.WHERE: Opcode.WHERE,
}
_CONVERSIONS = p.QUANTIZE, p.QUANTIZE_AWAY, p.DEQUANTIZE


def is_translatable(op: Op) -> bool:
    primitive, first, result = op.primitive, op.inputs[0] if op.inputs else op.output, op.output
    if primitive is p.DIV and result.dtype == INT32:  # a program cannot stop at a 0
        return op["b"].constant is not None and bool(np.all(np.asarray(op["b"].constant) > 0))
    if primitive in _ON_INT32 and result.dtype == INT32:
        return True
    if primitive in (p.MIN, p.MAX, p.WHERE):
        return result.dtype in (FLOAT32, *CODES)
    if primitive in _SAME_NAME:
        return first.dtype == FLOAT32
    if primitive is p.CAST:
        if result.dtype == INT32:
            return first.dtype in (BOOL, *CODES)
        rounds_twice = first.dtype == INT32 and result.dtype != FLOAT32
        return (
            not rounds_twice and first.dtype in ELEMENTS and result.dtype in (FLOAT32, *ROUNDINGS)
        )
    if primitive in _CONVERSIONS:
        blocks, (_, scale, zero_point) = op.attributes["blocks"], op.inputs
        parameters = scale, zero_point
        broadcasts = all(parameter.shape == () for parameter in parameters) or (
            all(size == 1 for _, size in blocks)
            and first.shape is not None
            and all(parameter.constant is not None for parameter in parameters)
        )
        return broadcasts and scale.dtype == FLOAT32 and zero_point.dtype in CODES
    if primitive is p.REQUANTIZE:
        return first.dtype == INT32 and result.dtype in EIGHT_BIT
    if primitive is p.RESCALE:
        return rescaling(op) is not None
    if primitive is p.QUANTIZED_ADD:
        stored = all(x.constant is not None for name, x in op.operands.items() if "_" in name)
        return stored and _swaps_addends(op) is not None
    return primitive is p.QUANTIZED_MUL


def rescaling(op: Op) -> list[Array] | None:
    """The rows of kernels/fixed_point.h, if the parameters are stored and suit them."""
    if op["multiplier"].dtype != INT32 or any(value.constant is None for value in op.inputs[1:]):
        return None
    x_zero, multiplier, shift, zero_point = (np.asarray(value.constant) for value in op.inputs[1:])
    left, right = np.maximum(31 - shift, 0) + op.attributes["left_shift"], np.maximum(shift - 31, 0)
    if (left > 31).any() or (op.output.dtype == INT32 and zero_point.any()):
        return None
    twice = op.attributes["rounding"] == "double"
    rows = (x_zero, left, multiplier, (twice | (right == 0)) << 30, right, twice, zero_point)
    return [np.asarray(row, INT32) for row in rows]


def _swaps_addends(op: Op) -> bool | None:
    """`swaps_addends`, if the types settle it."""
    a, b = op["a"].shape, op["b"].shape
    if a is None or b is None:
        return None
    for first, second in zip(reversed(a or (1,)), reversed(b or (1,)), strict=False):
        if not (isinstance(first, int) and isinstance(second, int)):
            return None
        if max(first, second) > 1:
            return first == 1
    return True


def quantized_sum(program: Program, op: Op, addends: dict[str, Register], swaps: bool) -> Register:
    first, second = "ba" if swaps else "ab"
    coefficients = add_coefficients(*stored_parameters(op, first, second, "y"))
    first_ratio, second_ratio, offset = (program.read(Value.of(x)) for x in coefficients)
    total = program.emit(Opcode.FMA, addends[second], second_ratio, offset)
    total = program.emit(Opcode.FMA, addends[first], first_ratio, total)
    return program.saturate(total, op.output.dtype)


def translate(program: Program, op: Op) -> Register:
    emit, dtype = program.emit, op.output.dtype
    if op.primitive in _CONVERSIONS:
        return _conversion(program, op)
    if op.primitive is p.RESCALE:
        return _rescale(program, op)
    if op.primitive is p.QUANTIZED_ADD:
        addends = {name: program.read(op[name]) for name in "ab"}
        return quantized_sum(program, op, addends, bool(_swaps_addends(op)))
    operands = [program.read(value) for value in op.inputs]
    if op.primitive is p.CAST:
        return program.cast(operands[0], op["x"].dtype, dtype)
    if op.primitive is p.REQUANTIZE:
        sums, a_scale, b_scale, scale, zero = operands
        multiplier = emit(Opcode.DIV, emit(Opcode.MUL, a_scale, b_scale), scale)
        return program.codes(
            emit(Opcode.MUL, emit(Opcode.TO_FLOATS, sums), multiplier), zero, dtype
        )
    if op.primitive is p.QUANTIZED_MUL:
        a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
        products = emit(Opcode.MUL, emit(Opcode.SUB, a, a_zero), emit(Opcode.SUB, b, b_zero))
        multiplier = emit(Opcode.DIV, emit(Opcode.MUL, a_scale, b_scale), scale)
        return program.saturate(
            emit(Opcode.ADD, emit(Opcode.MUL, products, multiplier), zero), dtype
        )
    return emit((_ON_INT32 if dtype == INT32 else _SAME_NAME)[op.primitive], *operands)


def _conversion(program: Program, op: Op) -> Register:
    emit, x = program.emit, program.read(op["x"])
    scale, zero = (program.read(_broadcastable(op, value)) for value in op.inputs[1:])
    if op.primitive is p.DEQUANTIZE:
        return emit(Opcode.SUB_MUL, x, zero, scale)
    if op.primitive is p.QUANTIZE:
        return program.saturate(emit(Opcode.QUANTIZE, x, scale, zero), op.output.dtype)
    whole = emit(Opcode.ROUND_AWAY, emit(Opcode.DIV, x, scale))
    return program.saturate(emit(Opcode.ADD, whole, zero), op.output.dtype)


def _rescale(program: Program, op: Op) -> Register:
    rows, emit, dtype = rescaling(op) or [], program.emit, op.output.dtype
    x_zero, left, multiplier, nudge, right, away = map(program.constant, rows[:6])
    x = program.cast(program.read(op["x"]), op["x"].dtype, INT32)
    if rows[0].any() or rows[1].any():
        x = emit(Opcode.LIFT, x, x_zero, left)
    y = emit(Opcode.ROUNDING_SHIFT, emit(Opcode.HIGH_PRODUCT, x, multiplier, nudge), right, away)
    if dtype == INT32:
        return y
    zero_point = program.constant(rows[6].astype(FLOAT32))
    return program.saturate(emit(Opcode.ADD, emit(Opcode.TO_FLOATS, y), zero_point), dtype)


def _broadcastable(op: Op, parameter: Value) -> Value:
    if parameter.constant is None or parameter.shape == ():
        return parameter
    shape = [1] * op["x"].rank
    for (axis, _), size in zip(op.attributes["blocks"], parameter.constant.shape, strict=True):
        shape[axis] = size
    return Value.of(spread(parameter.constant, tuple(shape), op.attributes["blocks"]))
