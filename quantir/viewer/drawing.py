"""Turns a graph into the records that `page.js` draws: nodes with their places, and edges."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from quantir.runtime import primitives as p
from quantir.runtime.ir.dtypes import BOOL, INT64, is_float
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.printer import Labels, format_attributes, printable
from quantir.viewer.layout import Box, Link, Port, assign_rows, place
from quantir.viewer.tensors import Tensor, Tensors, is_parameter

CHARACTER, LINE, PADDING = 7.25, 15, 6  # in pixels, for a monospace font of 12
_LONGEST_LINE, _SHORT_LINE, _SHOWN_CONSTANTS = 72, 32, 4
LONGEST_EDGE = 40
"""In rows. A longer one could not be followed by eye, and would make the layout quadratic."""


def draw(graph: Graph, title: str = "graph") -> dict[str, Any]:
    """The first of the "graphs" is the outermost. Records refer to each other by position."""
    labels = Labels(graph)
    tensors = Tensors(labels)
    graphs: list[dict[str, Any]] = []
    _Sheet(labels, tensors, graphs).add(title, holder=None)
    return {
        "graphs": graphs,
        "tensors": [vars(tensor) for tensor in tensors.records.values()],
        "metrics": {"line": LINE, "padding": PADDING},
    }


def _value_kind(value: Value) -> str:
    if value.dtype in (INT64, BOOL):
        return "index"
    return "float" if is_float(value.dtype) else "integer"


def _op_kind(op: Op) -> str:
    """By its first operand and result: the others are often scales, shapes or indices."""
    if op.subgraphs():
        return "nested"
    kinds = {_value_kind(value) for value in (*op.inputs[:1], *op.outputs[:1])} - {"index"}
    if not kinds or op.primitive is p.SHAPE:
        return "index"
    return kinds.pop() if len(kinds) == 1 else "conversion"


def _origin(origin: Origin) -> str:
    return f"{origin.operator} {origin.name or f'that makes {origin.output}'}"


def _attributes(op: Op) -> dict[str, str]:
    attributes = format_attributes(op)
    if "window" in attributes and op.attributes.get("group", 1) > 1 and op["x"].shape:
        channels = op["x"].shape[-1 if op.attributes.get("channels_last") else 1]
        attributes["group"] += " (depthwise)" * (channels == op.attributes["group"])
    return attributes


def _fitted(lines: Iterable[str]) -> list[str]:
    texts = map(printable, lines)
    return [t if len(t) <= _LONGEST_LINE else f"{t[: _LONGEST_LINE - 1]}…" for t in texts]


def _size(lines: Sequence[str]) -> tuple[int, int]:
    return round(max(map(len, lines)) * CHARACTER) + 2 * PADDING, len(lines) * LINE + PADDING


def _edge_label(tensor: Tensor) -> Iterator[str]:
    whole = f"{tensor.label} {tensor.type}"
    yield from [whole] if len(whole) <= 1.5 * _SHORT_LINE else [tensor.label, tensor.type]
    if tensor.scale:
        yield f"scale {tensor.scale}  zero {tensor.zero_point}"
    if tensor.layout:
        yield f"along {tensor.layout}"


@dataclass(eq=False)
class _Node:
    """A rectangle of text, with the label of each result in a row below it."""

    kind: str
    lines: list[str]
    results: Sequence[Tensor] = ()
    details: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.lines = _fitted(self.lines)
        width, height = _size(self.lines)
        self.labels = [_fitted(_edge_label(tensor)) for tensor in self.results]
        widths = [_size(label)[0] for label in self.labels]
        below = max((PADDING + _size(label)[1] for label in self.labels), default=0)
        self.box = Box(max(width, sum(widths)), height + below)
        self.exits = [
            Port(self.box, end - own / 2 - sum(widths) / 2)
            for own, end in zip(widths, accumulate(widths), strict=True)
        ]
        span = max((2 * (abs(port.offset) + PADDING) for port in self.exits), default=0)
        self.size = max(width, round(span)), height

    def entries(self, count: int) -> list[Port]:
        spacing = min(self.size[0] / (count + 1), 28)
        return [Port(self.box, (number - (count - 1) / 2) * spacing) for number in range(count)]

    def record(self) -> dict[str, Any]:
        def frame(middle: float, top: float, size: tuple[int, int]) -> list[int]:
            return [round(middle - size[0] / 2), round(top), *size]

        below = self.box.y + self.size[1] + PADDING
        return {
            "kind": self.kind,
            "lines": self.lines,
            "frame": frame(self.box.x, self.box.y, self.size),
            "results": [
                {"tensor": tensor.index, "lines": lines, "frame": frame(at.x, below, _size(lines))}
                for tensor, lines, at in zip(self.results, self.labels, self.exits, strict=True)
            ],
            **self.details,
        }


class _Sheet:
    """The drawing of one graph. Each nested graph has its own."""

    def __init__(self, labels: Labels, tensors: Tensors, graphs: list[dict[str, Any]]) -> None:
        self.labels, self.tensors, self.graphs = labels, tensors, graphs
        self.index = len(graphs)
        self.nodes: list[_Node] = []
        self.links: dict[Link, Value] = {}
        self.exits: dict[Value, Port] = {}

    def add(self, title: str, holder: tuple[int, int] | None) -> int:
        graph = self.labels.graph
        record: dict[str, Any] = {"title": title, "holder": holder, "operations": len(graph.ops)}
        self.graphs.append(record)
        for number, value in enumerate(graph.inputs):
            self._add_node("terminal", [f"input {number}"], {}, [value])
        for op in graph.ops:
            self._add_op(op)
        for number, value in enumerate(graph.outputs):
            name = graph.output_names[number] if graph.output_names else number
            constant = "" if value.constant is None else f" = {self.labels[value]}"
            self._add_node("terminal", [f"output {name}{constant}"], {"value": value}, [])
        assign_rows([node.box for node in self.nodes], self.links)
        self._cut_long_edges()
        place([node.box for node in self.nodes], list(self.links))
        record["nodes"] = [node.record() for node in self.nodes]
        positions = {node.box: position for position, node in enumerate(self.nodes)}
        record["edges"] = [
            {
                "tensor": self._tensor(value).index,
                "reader": positions[link.target.box],
                "kind": _value_kind(value),
                "points": link.points,
            }
            for link, value in self.links.items()
        ]
        return self.index

    def _tensor(self, value: Value) -> Tensor:
        return self.tensors.of(value, self.labels)

    def _add_op(self, op: Op) -> None:
        holder = self.index, len(self.nodes)
        self._add_node(
            _op_kind(op),
            list(self._op_lines(op)),
            op.operands,
            op.outputs,
            origin=op.origin and _origin(op.origin),
            attributes=list(_attributes(op).items()),
            nested=[
                _Sheet(labels, self.tensors, self.graphs).add(key, holder)
                for key, labels in self.labels.nested.get(op, {}).items()
            ],
        )

    def _op_lines(self, op: Op) -> Iterator[str]:
        """Its primitive, its constants other than scales and zero points, and its ONNX node."""
        yield op.primitive.name
        constants = [
            (name, self._tensor(value))
            for name, value in op.operands.items()
            if value.constant is not None and not is_parameter(name)
        ]
        for name, tensor in constants[:_SHOWN_CONSTANTS]:
            literal = not tensor.label.startswith("$") and len(tensor.label) <= _SHORT_LINE
            yield f"{name} {tensor.label if literal else tensor.type}"
        if len(constants) > _SHOWN_CONSTANTS:
            yield "…"
        if op.origin:
            node = op.origin.name or op.origin.op_type
            yield node if len(node) <= _SHORT_LINE else f"…{node[1 - _SHORT_LINE :]}"

    def _add_node(
        self,
        kind: str,
        lines: list[str],
        operands: dict[str, Value],
        results: Sequence[Value],
        **details: Any,
    ) -> None:
        details["operands"] = [(name, self._tensor(v).index) for name, v in operands.items()]
        node = _Node(kind, lines, list(map(self._tensor, results)), details)
        read = [value for value in operands.values() if value in self.exits]
        for value, entry in zip(read, node.entries(len(read)), strict=True):
            self.links[Link(self.exits[value], entry)] = value
        self.exits.update(zip(results, node.exits, strict=True))
        self.nodes.append(node)

    def _cut_long_edges(self) -> None:
        """Such an edge starts instead at a connector above its reader, which names the value."""
        connectors: dict[tuple[Value, int], _Node] = {}
        for link, value in self.links.items():
            row = link.target.box.row - 1
            if row - link.source.box.row >= LONGEST_EDGE:
                if (value, row) not in connectors:
                    tensor = self._tensor(value)
                    node = _Node("connector", [f"↑ {tensor.label}"], (), {"tensor": tensor.index})
                    node.box.row, connectors[value, row] = row, node
                link.source = Port(connectors[value, row].box)
        self.nodes += connectors.values()
