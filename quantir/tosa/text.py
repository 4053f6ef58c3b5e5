"""Prints instructions as a function in MLIR's generic form, which every TOSA tool reads."""

import hashlib
import re
from typing import Any

import numpy as np

from quantir import ir
from quantir.legalizing import sizes
from quantir.tosa.operators import INT48, WITH_SHAPES

_SPECIAL = re.compile(rb'[^ -~]|["\\]')


def _string(text: str) -> str:
    """Whatever the text holds, it cannot end the literal or the line."""
    data = text.encode(errors="surrogatepass")
    return '"' + _SPECIAL.sub(lambda found: b"\\%02X" % found[0][0], data).decode() + '"'


def _element(dtype: np.dtype[Any]) -> str:
    return "i1" if dtype.kind == "b" else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def _tensor_element(dtype: np.dtype[Any]) -> str:
    return "i48" if dtype == INT48 else _element(dtype)


def _type(value: ir.Value, sign: str = "", *, reader: str = "") -> str:
    if value.dtype == np.int64 and reader in WITH_SHAPES:
        return f"!tosa.shape<{value.size(0)}>"
    dims = "".join(f"{size}x" for size in sizes(value))
    return f"tensor<{dims}{sign}{_tensor_element(value.dtype)}>"


def _attribute(value: Any) -> str:
    if isinstance(value, np.dtype):
        return _tensor_element(value)
    if isinstance(value, np.ndarray):
        return f"array<{_element(value.dtype)}: {', '.join(map(str, value.tolist()))}>"
    if isinstance(value, np.generic):
        return f"{value} : {_element(value.dtype)}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _edge(name: str, value: ir.Value) -> str:
    """TOSA's integers have no sign, so only IREE is told which are unsigned."""
    unsigned = f", iree.abi.encoding = {_type(value, 'u')}" * (value.dtype.kind == "u")
    return f"{_type(value)} {{ml_program.identifier = {_string(name)}{unsigned}}}"


class _Function:
    def __init__(self, graph: ir.Graph) -> None:
        self.names = {value: f"%arg{place}" for place, value in enumerate(graph.inputs)}
        self.lines: list[str] = []
        self._constants: dict[tuple[str, bytes], str] = {}
        self._edges = set(graph.inputs)

    def add(self, operator: str, operands: list[ir.Value], attributes: str, rest: str) -> str:
        names = ", ".join(self.name(x, operator) for x in operands)
        types = ", ".join(_type(x, reader=operator) for x in operands)
        result, properties = f"%{len(self.lines)}", attributes and f" <{{{attributes}}}>"
        self.lines.append(
            f'  {result} = "tosa.{operator}"({names}){properties} : ({types}) -> {rest}'
        )
        return result

    def name(self, value: ir.Value, reader: str = "") -> str:
        """A constant is written where it is first used, and equal ones only once."""
        if value not in self.names:
            array = np.asarray(value.constant, value.dtype.newbyteorder("<"))
            key = _type(value, reader=reader), hashlib.sha256(array.tobytes()).digest()
            if key not in self._constants:
                self._constants[key] = self._constant(array, key[0])
            self.names[value] = self._constants[key]
        return self.names[value]

    def result(self, value: ir.Value) -> str:
        """Arm's tools give each tensor one name, so an output cannot be another edge too."""
        if value in self._edges or value.constant is not None:
            return self.add("identity", [value], "", _type(value))
        self._edges.add(value)
        return self.name(value)

    def _constant(self, array: np.ndarray, type: str) -> str:
        if type.startswith("!tosa.shape"):
            values = f"dense<{array.tolist() or ''}> : tensor<{array.size}xindex>"
            return self.add("const_shape", [], f"values = {values}", type)
        # Versions of MLIR differ in how they pack booleans, and no dtype has 48 bits.
        listed = array.dtype in (bool, INT48)
        values = str(array.tolist()).lower() if listed else f'"0x{array.tobytes().hex()}"'
        return self.add("const", [], f"values = dense<{values}> : {type}", type)


def as_text(graph: ir.Graph) -> str:
    """`graph` holds only instructions. Each has its ONNX node's name as its location."""
    body = _Function(graph)
    for op in graph.ops:
        instruction = op.attributes["instruction"]
        attributes = ", ".join(f"{k} = {_attribute(v)}" for k, v in instruction.options.items())
        location = f" loc({_string(op.origin.name or op.origin.output)})" if op.origin else ""
        rest = _type(op.output) + location
        body.names[op.output] = body.add(instruction.operator, list(op.inputs), attributes, rest)
    inputs = ", ".join(f"{body.names[x]}: {_edge(x.name, x)}" for x in graph.inputs)
    outputs = ", ".join(map(_edge, graph.output_names, graph.outputs))
    results, types = (
        ", ".join(map(body.result, graph.outputs)),
        ", ".join(map(_type, graph.outputs)),
    )
    heading = f"func.func @main({inputs}) -> ({outputs}) {{"
    return "\n".join([heading, *body.lines, f"  return {results} : {types}", "}", ""])
