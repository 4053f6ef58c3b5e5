"""Lists a file's tensors and operators, and gives each tensor of codes its one quantization.

In the IR a scale belongs to the operation that needs it. In TFLite it belongs to the tensor, and
all the codes of an operator that only moves them must have the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from quantir import ir
from quantir.legalizing import sizes
from quantir.tflite.instructions import (
    INT8,
    INT16,
    UINT8,
    Array,
    Instruction,
    Quantization,
    indices,
)
from quantir.tflite.kernels import KERNELS

_CODES = np.int8, np.uint8, np.int16
_IN_PLACE = "ADD", "SUB", "MUL", "DIV", "SOFTMAX"
_PLAIN = Quantization((1.0,))  # for codes that nothing gives a meaning


@dataclass(frozen=True)
class Tensor:
    name: str
    type: ir.TensorType
    quantization: Quantization | None
    constant: Array | None


@dataclass(frozen=True)
class Operator:
    instruction: Instruction
    inputs: Sequence[int]
    output: int


@dataclass
class Program:
    """What a file holds. A tensor is referred to by its place in `tensors`."""

    tensors: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    inputs: dict[str, int] = field(default_factory=dict)
    outputs: dict[str, int] = field(default_factory=dict)

    def add(self, value: ir.Value, quantization: Quantization | None, name: str = "") -> int:
        self.tensors.append(Tensor(name, value.type, quantization, value.constant))
        return len(self.tensors) - 1

    def relabelled(self, place: int, quantization: Quantization | None, name: str = "") -> int:
        """A copy of the same codes, with another meaning or name."""
        value = ir.Value(self.tensors[place].type)
        operands, how = [place], Instruction("CAST", value.type, version=3)
        # Vela refuses a file in which a RESHAPE changes the meaning.
        if quantization == self.tensors[place].quantization or value.dtype not in (INT8, INT16):
            operands.append(self.add(indices(sizes(value)), None))
            how = Instruction("RESHAPE", value.type)
        copy = self.add(value, quantization, name)
        self.operators.append(Operator(how, operands, copy))
        return copy

    def sliced(self, place: int) -> int:
        """A copy in a buffer of its own."""
        value = ir.Value(self.tensors[place].type)
        bounds = (self.add(indices(each), None) for each in ([0] * value.rank, sizes(value)))
        copy = self.add(value, self.tensors[place].quantization)
        version = KERNELS["SLICE"].versions[value.dtype.name]
        whole = Instruction("SLICE", value.type, version=version)
        self.operators.append(Operator(whole, (place, *bounds), copy))
        return copy


class _Families:
    """Codes that are moves of one another, in disjoint sets. Each set has one quantization."""

    def __init__(self, graph: ir.Graph, edges: Sequence[Quantization | None]) -> None:
        self._parents: dict[ir.Value, ir.Value] = {}
        for op in graph.ops:
            for value in (shared := self.sharing(op))[1:]:
                if (root := self._root(value)) is not (first := self._root(shared[0])):
                    self._parents[root] = first
        self._found: dict[ir.Value, Quantization] = {}
        stated = [pair for op in graph.ops for pair in _stated(op)]
        for value, each in (*zip((*graph.inputs, *graph.outputs), edges, strict=True), *stated):
            if each and not each.zero_points and value.constant is None and value.dtype in _CODES:
                self._found.setdefault(self._root(value), _offset(each, value, -128))

    @staticmethod
    def sharing(op: ir.Op) -> list[ir.Value]:
        return [
            value
            for value, stated in _stated(op)
            if not stated and value.dtype in _CODES and value.constant is None
        ]

    def _root(self, value: ir.Value) -> ir.Value:
        while value in self._parents:
            parent = self._parents[value]
            self._parents[value], value = self._parents.get(parent, parent), parent
        return value

    def of(self, value: ir.Value, member: ir.Value | None = None) -> Quantization | None:
        """For `value`, as a `member` of the family has it."""
        if value.dtype not in _CODES:
            return None
        return _offset(self._found.get(self._root(member or value), _PLAIN), value, 128)


def _offset(quantization: Quantization, value: ir.Value, by: int) -> Quantization:
    """A family's zero point is that of its int8 members."""
    return replace(quantization, zero_point=quantization.zero_point + by * (value.dtype == UINT8))


def _stated(op: ir.Op) -> list[tuple[ir.Value, Quantization | None]]:
    stated = op.attributes["instruction"].quantization
    return list(zip((*op.inputs, op.output), stated, strict=True))


def arrange(graph: ir.Graph, edges: Sequence[Quantization | None]) -> Program:
    """`edges` has what is known of the quantization of each input, and then of each output."""
    families, program = _Families(graph, edges), Program()
    places: dict[ir.Value, int] = {}
    taken = {*graph.output_names, *(value.name for value in graph.inputs)}
    names = dict(zip(graph.outputs[::-1], graph.output_names[::-1], strict=True))

    def read(value: ir.Value, wanted: Quantization | None) -> int:
        if value.constant is not None:
            return program.add(value, wanted)
        place = places[value]
        fits = wanted in (None, program.tensors[place].quantization)
        return place if fits else program.relabelled(place, wanted)

    for value, edge in zip(graph.inputs, edges, strict=False):
        place = program.add(value, edge or families.of(value), value.name)
        places[value] = program.inputs[value.name] = place
    for op in graph.ops:
        shared = families.sharing(op)
        *operands, (y, made) = (
            (value, stated or families.of(value, shared[0] if shared else None))
            for value, stated in _stated(op)
        )
        inputs = [read(*operand) for operand in operands]
        places[y] = program.add(y, made, names.get(y, "" if y.name in taken else y.name))
        program.operators.append(Operator(op.attributes["instruction"], inputs, places[y]))
        taken.add(y.name)
    ends = zip(graph.output_names, graph.outputs, edges[len(graph.inputs) :], strict=True)
    for name, value, edge in ends:
        place = read(value, edge or families.of(value))
        if program.tensors[place].name != name or place in program.inputs.values():
            place = program.relabelled(place, program.tensors[place].quantization, name)
        program.outputs[name] = place
    _copy_what_is_overwritten(program)
    return program


def _copy_what_is_overwritten(program: Program) -> None:
    """LiteRT reshapes without a copy, and may then compute in a buffer that is still to be read."""
    operators, buffers, last_reads = program.operators, dict[int, int](), dict[int, int]()
    for time, each in enumerate(operators):
        last_reads |= {buffers.get(place, place): time for place in each.inputs}
        if each.instruction.operator == "RESHAPE":
            buffers[each.output] = buffers.get(each.inputs[0], each.inputs[0])
    last_reads |= {buffers.get(place, place): len(operators) for place in program.outputs.values()}
    program.operators = []
    for time, each in enumerate(operators):
        inputs, result = list(each.inputs), program.tensors[each.output]
        for n, place in enumerate(inputs if each.instruction.operator in _IN_PLACE else ()):
            fits = program.tensors[place].type == result.type and result.type.shape
            if fits and place in buffers and last_reads[buffers[place]] > time:
                inputs[n] = program.sliced(place)
        program.operators.append(replace(each, inputs=inputs))
