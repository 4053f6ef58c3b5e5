"""A graph as text: one line per operation, with its type and the ONNX node it came from."""

from collections.abc import Iterator
from enum import Enum
from itertools import count

from quantir.runtime.ir.dtypes import is_float
from quantir.runtime.ir.graph import Graph, Value

_MAX_INLINE = 6


def printable(text: str) -> str:
    """Escape control characters: names come from the model and must not steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def format_graph(graph: Graph) -> str:
    lines = _Printer(count()).lines(graph, f"graph {graph.metadata.graph_name}")
    return "\n".join(map(printable, lines))


class _Printer:
    def __init__(self, numbers: Iterator[int]) -> None:
        self.numbers = numbers
        self.names: dict[Value, str] = {}

    def lines(self, graph: Graph, title: str) -> Iterator[str]:
        yield f"{title}({', '.join(map(self.declare, graph.inputs))}) {{"
        for op in graph.ops:
            subgraphs = op.subgraphs()
            arguments = [self.refer(value) for value in op.inputs]
            arguments += [
                f"{key}={value.name.lower() if isinstance(value, Enum) else value}"
                for key, value in op.attributes.items()
                if key not in subgraphs and value != ()
            ]
            results = ", ".join(map(self.declare, op.outputs))
            comment = f"  # {op.origin.op_type} {op.origin.name}".rstrip() if op.origin else ""
            yield f"  {results} = {op.primitive.name}({', '.join(arguments)}){comment}"
            for key, subgraph in subgraphs.items():
                yield from (f"    {line}" for line in _Printer(self.numbers).lines(subgraph, key))
        yield f"  return {', '.join(map(self.refer, graph.outputs))}"
        yield "}"

    def declare(self, value: Value) -> str:
        self.names[value] = f"%{value.name or next(self.numbers)}"
        return f"{self.names[value]}: {value.type}"

    def refer(self, value: Value) -> str:
        array = value.constant
        if array is None or value in self.names:
            return self.names.get(value, f"%{value.name}")
        if array.size > _MAX_INLINE or array.ndim > 1:
            return f"${value.name or 'constant'}: {value.type}"
        style = ".6g" if is_float(array.dtype) else ""
        text = ", ".join(format(element, style) for element in array.ravel().tolist())
        return f"{array.dtype}({f'[{text}]' if array.ndim else text})"
