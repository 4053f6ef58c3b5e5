"""A float ONNX model's nodes, each with the operations that the importer made of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TypeVar

import onnx

from quantir.exporter.editing import names_defined
from quantir.importer.files.loading import ModelFile, Source, read_model
from quantir.importer.operators import canonical_domain, read_opsets
from quantir.importer.ordering import names_read, sorted_nodes
from quantir.importer.pipeline import import_as_written
from quantir.quantizer.planning.upgrading import inlined, upgraded
from quantir.runtime import primitives as p
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import is_float
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.patterns import Match, Pattern
from quantir.runtime.ir.uses import Uses
from quantir.runtime.passes.folding import fold_constants

_T = TypeVar("_T")


@dataclass(eq=False)
class SourceNode:
    """Patterns say what a node does, whatever its operator. They do not reach past the node."""

    network: Network
    proto: onnx.NodeProto
    ops: list[Op]
    whole: Origin | None = None
    """The node of the user's model that it is a part of, if that was written as several."""

    @cached_property
    def key(self) -> str:
        """The first output. Unlike a node's name, it is always there and unique."""
        return next(filter(None, self.proto.output), "")

    @property
    def path(self) -> str:
        """Unique in the model, and the same if that is read again."""
        return self.network.prefix + self.key

    @property
    def label(self) -> str:
        """A name that `exclude` takes."""
        origin = self.whole or self.origin
        return origin.name or origin.output

    @cached_property
    def origin(self) -> Origin:
        proto = self.proto
        return Origin(proto.op_type, canonical_domain(proto.domain), 0, proto.name, self.key)

    @cached_property
    def uses(self) -> Uses:
        return Uses(Graph((), tuple(self.ops), ()))

    @property
    def result(self) -> Value | None:
        """Its output, if it has just one."""
        single = list(self.proto.output)[:1] == list(filter(None, self.proto.output))
        return self.network.tensors.get(self.key) if single else None

    @property
    def reads_only_sizes(self) -> bool:
        """As Shape does. If the sizes are known, it has no operations at all."""
        operands = (x for op in self.ops if op.primitive is not p.SHAPE for x in op.inputs)
        floats = any(is_float(x.dtype) and x.constant is None for x in operands)
        return not (floats or self.network.is_activation(self.key) or self in self.network.branches)

    def match(self, pattern: Pattern) -> Match | None:
        """The match that ends in its result."""
        op = self.uses.producers.get(self.result) if self.result else None
        return pattern.match(op, self.uses) if op else None

    def trace(self, pattern: Pattern) -> tuple[Value | None, list[Match]]:
        """What its result is made from by a chain of matches, and those."""
        return pattern.trace(self.result, self.uses, len(self.ops)) if self.result else (None, [])

    def name_of(self, value: Value | None) -> str | None:
        """The name by which the node can read a value, unless that is made inside it."""
        tensors = self.network.tensors
        if value is None or value in self.uses.producers:
            return None
        return next((n for n in (*self.proto.input, value.name) if tensors.get(n) is value), None)


class Network:
    """One graph of a model: the outermost, or a branch of an If."""

    def __init__(
        self,
        file: ModelFile,
        proto: onnx.GraphProto,
        graph: Graph,
        prefix: str = "",
        outer: frozenset[str] = frozenset(),
    ) -> None:
        self.file, self.proto, self.graph = file, proto, graph
        self.prefix = prefix
        """Makes its tensors' names unique in the model, since two branches may use the same."""
        visible = outer | names_defined(proto)
        self.tensors = _named(graph, visible) if prefix else graph.tensors
        self.outputs = [info.name for info in proto.output]
        ops = defaultdict(list)
        for op in graph.ops:
            ops[op.origin and op.origin.output].append(op)
        given = {info.name for info in proto.input} | {each.name for each in proto.initializer}
        self.nodes = [SourceNode(self, each, []) for each in sorted_nodes(proto.node, given, outer)]
        self.readers: dict[str, list[SourceNode]] = defaultdict(list)
        self.branches: dict[SourceNode, dict[str, Network]] = {}
        for node in self.nodes:
            node.ops = ops[node.key]
            for name in names_read(node.proto):
                self.readers[name].append(node)
            if node.origin.operator == "If" and (choice := _choice(node)):
                self.branches[node] = {
                    a.name: Network(
                        file,
                        a.g,
                        choice.attributes[a.name],
                        f"{prefix}{node.key}/{a.name}/",
                        visible,
                    )
                    for a in node.proto.attribute
                }

    @staticmethod
    def read(source: Source | ModelFile, opset: int = 0) -> Network:
        """`opset` is the oldest version of the standard that the model is allowed to keep."""
        file = read_model(source, detach=True)
        graph = import_as_written(file)  # first, since it explains what is wrong with a file
        if file.proto.functions:
            file = replace(file, proto=inlined(file.proto))
            graph = import_as_written(file)
        if read_opsets(file.proto.opset_import).get("", 0) < opset:
            file = replace(file, proto=upgraded(file, graph.tensors, opset))
            graph = import_as_written(file)
        return Network(file, file.proto.graph, fold_constants(graph))

    def upgraded(self, opset: int) -> Network:
        """Its nodes keep their paths."""
        if read_opsets(self.file.proto.opset_import).get("", 0) >= opset:
            return self
        network, wholes = Network.read(self.file, opset), {x.key: x.whole for x in self.nodes}
        for node in network.nodes:
            node.whole = wholes.get(node.key)
        return network

    def walk(self) -> Iterator[Network]:
        yield self
        for branches in self.branches.values():
            for branch in branches.values():
                yield from branch.walk()

    @cached_property
    def uses(self) -> Uses:
        return Uses(self.graph)

    def own(self, table: Mapping[str, _T]) -> Mapping[str, _T]:
        """The entries for its tensors, without its prefix."""
        if not self.prefix:
            return table
        return {x: table[self.prefix + x] for x in self.tensors if self.prefix + x in table}

    def is_activation(self, name: str) -> bool:
        """Whether a tensor holds floats that are not stored in the model."""
        value = self.tensors.get(name)
        return value is not None and value.constant is None and is_float(value.dtype)

    def only_reader(self, name: str) -> SourceNode | None:
        """The node that reads a tensor, if nothing else can see the tensor."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def select(self, patterns: Iterable[str], purpose: str) -> set[SourceNode]:
        """The nodes, in any branch, with one of these names, operators or first outputs."""
        chosen = set()
        for pattern in patterns:
            matches = {
                node
                for network in self.walk()
                for node in network.nodes
                for origin in filter(None, (node.origin, node.whole))
                for name in filter(None, (origin.name, origin.op_type, origin.output))
                if name == pattern or fnmatchcase(name, pattern)
            }
            if not matches:
                raise InputError(
                    f"cannot {purpose} '{pattern}': no node has that name, type or output"
                )
            chosen |= matches
        return chosen


def _choice(node: SourceNode) -> Op | None:
    """None if the condition is a constant: the importer has then put a branch in its place."""
    return next((op for op in node.ops if op.primitive is p.IF), None)


def _named(graph: Graph, visible: frozenset[str]) -> Mapping[str, Value]:
    """A nested graph keeps no table of tensors, but its values know their names."""
    values = (value for op in graph.ops for value in (*op.inputs, *op.outputs))
    return {value.name: value for value in values if value.name in visible}
