"""Programs of elementwise operations, for the interpreter in c/kernels/programs.h.

A register holds an int32 as it is, and all else as a float32: halves, codes and booleans are exact.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantir.runtime.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    UINT8,
    UINT16,
    Array,
    DType,
    integer_range,
)
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import TensorType
from quantir.runtime.native.calls import Calls
from quantir.runtime.native.interface import (
    MAX_INPUTS,
    MAX_NUMBERS,
    MAX_REGISTERS,
    Elements,
    Opcode,
)
from quantir.runtime.native.views import View

ELEMENTS = {
    FLOAT32: Elements.WORDS,
    INT32: Elements.WORDS,
    FLOAT16: Elements.HALF_FLOATS,
    BFLOAT16: Elements.BRAIN_FLOATS,
    UINT16: Elements.UINT16S,
    INT16: Elements.INT16S,
    UINT8: Elements.UINT8S,
    BOOL: Elements.UINT8S,
    INT8: Elements.INT8S,
}
ROUNDINGS = {FLOAT16: Opcode.TO_FLOAT16, BFLOAT16: Opcode.TO_BFLOAT16}
_PAIRS = {
    (first, second): Opcode[name]
    for first in Opcode
    for second in Opcode
    if (name := f"{first.name}_{second.name}") in Opcode.__members__
}


class Register:
    """A number, an input or a result. `Program.code` gives it its place."""


class _Instruction(NamedTuple):
    opcode: Opcode
    operands: tuple[Register, ...]


class Program:
    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.registers: dict[Value, Register] = {}
        self._numbers: dict[int, Register] = {}
        self._instructions: dict[Register, _Instruction] = {}

    def read(self, value: Value) -> Register:
        if value not in self.registers:
            if value.constant is not None and value.shape == ():
                return self.number(value.constant.item(), value.dtype)
            self.inputs.append(value)
            self.registers[value] = Register()
        return self.registers[value]

    def input(self, dtype: DType) -> Register:
        """One that no value of the graph stands for."""
        return self.read(Value(TensorType(dtype, None)))

    def constant(self, array: Array) -> Register:
        """Whose axes decide nothing about the result's."""
        is_uniform = array.size and (array == array.flat[0]).all()
        return self.number(array.flat[0], array.dtype) if is_uniform else self.read(Value.of(array))

    def number(self, number: float, dtype: DType = FLOAT32) -> Register:
        bits = int(number) if dtype == INT32 else int(np.float32(number).view(INT32))
        return self._numbers.setdefault(bits, Register())

    def emit(self, opcode: Opcode, *operands: Register) -> Register:
        self._instructions[result := Register()] = _Instruction(opcode, operands)
        return result

    def fits(self) -> bool:
        inputs, numbers = len(self.inputs), len(self._numbers) + 1  # `code` may add a 0
        within = inputs + numbers + len(self._instructions) < MAX_REGISTERS
        return within and inputs <= MAX_INPUTS and numbers <= MAX_NUMBERS

    def saturate(self, x: Register, dtype: DType) -> Register:
        """Round half to even and clamp to a type's range. NaN gives the lowest code."""
        return self.emit(Opcode.SATURATE, x, *map(self.number, integer_range(dtype)))

    def codes(self, scaled: Register, zero_point: Register, dtype: DType) -> Register:
        """The twin of `round_and_saturate`."""
        rounded = self.emit(Opcode.ROUND, scaled)
        return self.saturate(self.emit(Opcode.ADD, rounded, zero_point), dtype)

    def cast(self, x: Register, source: DType, target: DType) -> Register:
        if source == BOOL:  # any byte but 0 is true
            x = self.emit(Opcode.WHERE, x, self.number(1), self.number(0))
        if (source == INT32) != (target == INT32):
            x = self.emit(Opcode.TO_FLOATS if source == INT32 else Opcode.TO_INTS, x)
        return self.emit(ROUNDINGS[target], x) if target in ROUNDINGS else x

    def code(self, inputs: Sequence[Value], result: Register, dtype: DType) -> Array:
        """For its inputs in this order."""
        if result is not next(reversed(self._instructions), None):  # it must end in its result
            self.emit(Opcode.INT_ADD, result, self.number(0))
        instructions = _paired(self._instructions)
        given = [*self._numbers.values(), *map(self.registers.__getitem__, inputs)]
        places = {register: place for place, register in enumerate(given)}
        words = [len(self._numbers), len(inputs), *self._numbers, ELEMENTS[dtype]]
        words += [ELEMENTS[value.dtype] for value in inputs]
        last = {x: made for made, each in instructions.items() for x in each.operands}
        count, free = len(given), list[int]()
        for made, (opcode, operands) in instructions.items():
            places[made] = free.pop() if free else count
            count += places[made] == count
            words += [opcode, places[made], *(places[x] for x in (operands * 3)[:3])]
            free += {places[x] for x in operands if x in instructions and last[x] is made}
        return np.array(words, INT32)


def _paired(instructions: dict[Register, _Instruction]) -> dict[Register, _Instruction]:
    """Two operations that one instruction does make one pass over the registers less."""
    reads = Counter(x for each in instructions.values() for x in each.operands)
    paired: dict[Register, _Instruction] = {}
    for made, each in instructions.items():
        paired[made] = each
        commutes = each.opcode in (Opcode.ADD, Opcode.MUL)
        for x, *other in (each.operands, each.operands[::-1])[: 1 + commutes]:
            if reads[x] == 1 and x in paired and (paired[x].opcode, each.opcode) in _PAIRS:
                first = paired.pop(x)
                operands = (*(first.operands * 2)[:2], *other)
                paired[made] = _Instruction(_PAIRS[first.opcode, each.opcode], operands)
                break
    return paired


class Chain:
    """A finished program. It takes the inputs that are not constant, as `arguments` has them."""

    def __init__(
        self, program: Program, result: Register, dtype: DType, arguments: Sequence[Value] = ()
    ) -> None:
        self.constants = [value for value in program.inputs if value.constant is not None]
        arguments = arguments or [value for value in program.inputs if value.constant is None]
        self.code, self.dtype = program.code([*arguments, *self.constants], result, dtype), dtype

    def __call__(self, calls: Calls, *given: View, is_result: bool = True) -> View:
        """The first argument that has the result's shape decides its order in memory."""
        constants = [np.asarray(value.constant) for value in self.constants]
        shapes = {x.shape for x in given} | {x.shape for x in constants}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else given[0].shape
        order = next((x.order for x in given if x.shape == shape), ())
        y = (calls.result if is_result else calls.empty)(shape, self.dtype, order)
        calls("elementwise", self.code, y, *given, *constants)
        return y


_CASTS: dict[tuple[DType, DType], Chain] = {}


def cast(calls: Calls, x: View, dtype: DType) -> View:
    """To float32, or from that to the halves, or to integers if the numbers are codes."""
    if x.dtype == dtype:
        return x
    if (x.dtype, dtype) not in _CASTS:
        program = Program()
        converted = program.cast(program.input(x.dtype), x.dtype, dtype)
        _CASTS[x.dtype, dtype] = Chain(program, converted, dtype)
    return _CASTS[x.dtype, dtype](calls, x, is_result=False)
