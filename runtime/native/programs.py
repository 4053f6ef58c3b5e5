"""Translates elementwise operations into programs for the kernel in c/kernels/elementwise.h.

A program computes in float32, which holds halves, 8-bit codes and booleans exactly.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import (
    BFLOAT16,
    BOOL,
    EIGHT_BIT,
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    Array,
    DType,
    integer_range,
)
from quantir.runtime.ir.graph import Op, Value
from quantir.runtime.native.interface import MAX_INPUTS, MAX_REGISTERS, Elements, Opcode
from quantir.runtime.primitives.quantized.quantization import spread

_ELEMENTS = {
    FLOAT32: Elements.FLOAT_ELEMENTS,
    INT32: Elements.INT32_ELEMENTS,
    FLOAT16: Elements.FLOAT16_ELEMENTS,
    BFLOAT16: Elements.BFLOAT16_ELEMENTS,
    UINT8: Elements.UINT8_ELEMENTS,
    BOOL: Elements.UINT8_ELEMENTS,
    INT8: Elements.INT8_ELEMENTS,
}
_ROUNDINGS = {FLOAT16: Opcode.TO_FLOAT16, BFLOAT16: Opcode.TO_BFLOAT16}
_SAME_NAME = {
    primitive: Opcode[primitive.name.upper()]
    for primitive in p.ELEMENTWISE
    if primitive.name.upper() in Opcode.__members__
}

Register: TypeAlias = int
"""Inputs count down from -1, and results up from 0."""


def is_translatable(op: Op) -> bool:
    primitive, first, result = op.primitive, op.inputs[0] if op.inputs else op.output, op.output
    if primitive in (p.MIN, p.MAX, p.WHERE):
        return result.dtype in (FLOAT32, *EIGHT_BIT)
    if primitive in _SAME_NAME:
        return first.dtype == FLOAT32
    if primitive is p.CAST:
        rounds_twice = first.dtype == INT32 and result.dtype != FLOAT32
        return (
            not rounds_twice and first.dtype in _ELEMENTS and result.dtype in (FLOAT32, *_ROUNDINGS)
        )
    if primitive in (p.QUANTIZE, p.DEQUANTIZE):
        blocks, (_, scale, zero_point) = op.attributes["blocks"], op.inputs
        parameters = scale, zero_point
        broadcasts = all(parameter.shape == () for parameter in parameters) or (
            all(size == 1 for _, size in blocks)
            and first.shape is not None
            and all(parameter.constant is not None for parameter in parameters)
        )
        return broadcasts and scale.dtype == FLOAT32 and zero_point.dtype in EIGHT_BIT
    if primitive is p.REQUANTIZE:
        return first.dtype == INT32 and result.dtype in EIGHT_BIT
    return primitive is p.QUANTIZED_MUL


class Program:
    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.registers: dict[Value, Register] = {}
        self._numbers: dict[str, Register] = {}
        self._instructions: list[tuple[int, ...]] = []

    def read(self, value: Value) -> Register:
        if value not in self.registers:
            self.inputs.append(value)
            self.registers[value] = -len(self.inputs)
        return self.registers[value]

    def number(self, number: float) -> Register:
        if (key := float(number).hex()) not in self._numbers:
            self._numbers[key] = self.read(Value.of(np.array(number, FLOAT32)))
        return self._numbers[key]

    def emit(self, opcode: Opcode, *operands: Register) -> Register:
        self._instructions.append((opcode, *operands, *operands[:1] * (3 - len(operands))))
        return len(self._instructions) - 1

    def fits(self) -> bool:
        count = len(self.inputs)
        return count <= MAX_INPUTS and count + len(self._instructions) < MAX_REGISTERS

    def saturate(self, x: Register, dtype: DType) -> Register:
        """Round half to even and clamp to a type's range. NaN gives the lowest code."""
        return self.emit(Opcode.SATURATE, x, *map(self.number, integer_range(dtype)))

    def codes(self, scaled: Register, zero_point: Register, dtype: DType) -> Register:
        """The twin of `round_and_saturate`."""
        return self.saturate(
            self.emit(Opcode.ADD, self.emit(Opcode.ROUND, scaled), zero_point), dtype
        )

    def cast(self, x: Register, source: DType, target: DType) -> Register:
        if source == BOOL:  # any byte but 0 is true
            x = self.emit(Opcode.WHERE, x, self.number(1), self.number(0))
        if target in _ROUNDINGS:
            return self.emit(_ROUNDINGS[target], x)
        if x == len(self._instructions) - 1 >= 0:
            return x
        return self.emit(Opcode.MUL, x, self.number(1))  # a program ends in its result

    def translate(self, op: Op) -> None:
        self.registers[op.output] = self._result(op)

    def _result(self, op: Op) -> Register:
        emit, dtype = self.emit, op.output.dtype
        if op.primitive in (p.QUANTIZE, p.DEQUANTIZE):
            x = self.read(op["x"])
            scale, zero = (self.read(_broadcastable(op, value)) for value in op.inputs[1:])
            if op.primitive is p.QUANTIZE:
                return self.codes(emit(Opcode.DIV, x, scale), zero, dtype)
            return emit(Opcode.MUL, emit(Opcode.SUB, x, zero), scale)
        operands = [self.read(value) for value in op.inputs]
        if op.primitive is p.CAST:
            return self.cast(operands[0], op["x"].dtype, dtype)
        if op.primitive is p.REQUANTIZE:
            sums, a_scale, b_scale, scale, zero = operands
            multiplier = emit(Opcode.DIV, emit(Opcode.MUL, a_scale, b_scale), scale)
            return self.codes(emit(Opcode.MUL, sums, multiplier), zero, dtype)
        if op.primitive is p.QUANTIZED_MUL:
            a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
            products = emit(Opcode.MUL, emit(Opcode.SUB, a, a_zero), emit(Opcode.SUB, b, b_zero))
            multiplier = emit(Opcode.DIV, emit(Opcode.MUL, a_scale, b_scale), scale)
            return self.saturate(
                emit(Opcode.ADD, emit(Opcode.MUL, products, multiplier), zero), dtype
            )
        return emit(_SAME_NAME[op.primitive], *operands)

    def code(self, inputs: Sequence[Value]) -> Array:
        """The program, for its inputs in this order."""
        places = [inputs.index(value) for value in self.inputs]
        words: list[int] = [_ELEMENTS[value.dtype] for value in inputs]
        for opcode, *operands in self._instructions:
            words += [opcode, *(len(inputs) + r if r >= 0 else places[-1 - r] for r in operands)]
        return np.array(words, INT32)


def _broadcastable(op: Op, parameter: Value) -> Value:
    if parameter.constant is None or parameter.shape == ():
        return parameter
    shape = [1] * op["x"].rank
    for (axis, _), size in zip(op.attributes["blocks"], parameter.constant.shape, strict=True):
        shape[axis] = size
    return Value.of(spread(parameter.constant, tuple(shape), op.attributes["blocks"]))
