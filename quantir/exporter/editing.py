"""Writes a model as its source has it, node for node, except where the caller writes others."""

from __future__ import annotations

import hashlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from quantir.exporter.fences import Fences
from quantir.exporter.node_writer import Job, NodeWriter
from quantir.exporter.nodes import Body, OnnxNode
from quantir.exporter.serializing import Serializer
from quantir.importer.files.loading import ModelFile
from quantir.importer.files.tensors import TensorReader
from quantir.importer.operators import canonical_domain, read_opsets
from quantir.importer.ordering import names_read, subgraphs
from quantir.op_converters.registry import MICROSOFT
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.dtypes import BOOL, UINT8, Array
from quantir.runtime.ir.graph import Graph, Origin, Value
from quantir.runtime.ir.patterns import Rule
from quantir.runtime.ir.types import TensorType

_UNKNOWN = TensorType(BOOL, None)  # of a tensor that only copied nodes handle
_WORTH_SHARING = 1 << 10  # bytes


@dataclass
class _Edit:
    """What the editors of a model's graphs share."""

    file: ModelFile
    reader: TensorReader
    job: Job
    fixed: dict[Value, str] = field(default_factory=dict)
    """The values that stand for the source's tensors."""
    weights: dict[object, Value] = field(default_factory=dict)


class Editor(NodeWriter):
    """The `Writer` of one graph. It copies nodes too, and knows the source's tensors by name."""

    def __init__(
        self,
        edit: _Edit,
        source: onnx.GraphProto,
        tensors: Mapping[str, Value],
        outer: Editor | None = None,
    ) -> None:
        super().__init__(edit.job, Graph((), (), ()))
        self._edit, self._source, self._tensors = edit, source, tensors
        self._values: ChainMap[str, Value] = outer._values.new_child() if outer else ChainMap()
        for tensor in source.initializer:
            self.define(tensor.name, self._stand_in(tensor.name) if outer else self._stored(tensor))
        for info in source.input:
            if info.name not in self._values.maps[0]:
                self.inputs.append(self._stand_in(info.name))
                self.define(info.name, self.inputs[-1])

    @staticmethod
    def of(file: ModelFile, graph: Graph, rules: Sequence[Rule[Value]] = ()) -> Editor:
        """`graph` is the file as imported, for its types."""
        job = Job(read_opsets(file.proto.opset_import).get("", 1), True, rules)
        edit = _Edit(file, TensorReader(file.path, file.detached), job)
        return Editor(edit, file.proto.graph, graph.tensors)

    def branch(self, source: onnx.GraphProto, tensors: Mapping[str, Value]) -> Editor:
        return Editor(self._edit, source, tensors, self)

    def tensor(self, name: str) -> Value:
        return self._values[name]

    def define(self, name: str, value: Value) -> None:
        """Make a new value the source's tensor `name`, for the nodes that are copied after this."""
        self._values[name] = value
        self._edit.fixed[value] = name

    def weight(self, name: str, array: Array) -> Value:
        """A constant. Equal ones are stored once, as when two branches or two uses share one."""
        if array.nbytes < _WORTH_SHARING:
            return Value.of(array, name)
        array = np.ascontiguousarray(array)
        key = array.dtype, array.shape, hashlib.blake2b(array.view(UINT8).data).digest()
        return self._edit.weights.setdefault(key, Value.of(array, name))

    def keep(
        self,
        node: onnx.NodeProto,
        bodies: Mapping[str, Body] | None = None,
        operands: Mapping[str, Value] | None = None,
    ) -> None:
        """Copy a node and its outputs' names: as it is, or with edited subgraphs or inputs."""
        types = [self._stand_in(name).type for name in node.output]
        outputs = self.copy(node, operands or {}, types, bodies)
        for name, value in zip(node.output, outputs, strict=True):
            self.define(name, value)

    def copy(
        self,
        node: onnx.NodeProto,
        operands: Mapping[str, Value],
        types: Sequence[TensorType],
        bodies: Mapping[str, Body] | None = None,
    ) -> tuple[Value, ...]:
        """Copy a node with `operands` in the place of the inputs of those names."""
        inputs = tuple(operands.get(n) or self.tensor(n) if n else None for n in node.input)
        outer = [] if bodies else [n for n in names_read(node) if n not in node.input]
        outputs = tuple(map(Value, types))
        self._nodes.append(
            OnnxNode(
                node.op_type, inputs, outputs, bodies or {}, self.opset, self.origin,
                canonical_domain(node.domain), node, tuple(map(self.tensor, outer)),
            )
        )  # fmt: skip
        return outputs

    def contrib(
        self, op_type: str, *inputs: Value | None, result: TensorType, **attributes: Any
    ) -> Value:
        """A node of one of ONNX Runtime's own operators."""
        while inputs[-1] is None:
            inputs = inputs[:-1]
        node = OnnxNode(op_type, inputs, (Value(result),), attributes, 0, self.origin, MICROSOFT)
        self._nodes.append(node)
        return node.outputs[0]

    def edited(self) -> Body:
        """The graph so far, without what its outputs do not need."""
        outputs = [self.tensor(info.name) for info in self._source.output]
        return replace(Body.pruned(self.inputs, self._nodes, outputs), source=self._source)

    def serializer(self, graph: Graph) -> Serializer:
        body = self.edited()
        if late := next((node for node in body.walk() if node.opset > self.opset), None):
            raise UnsupportedError(f"{late.origin} would need {late.op_type}-{late.opset}")
        return _EditSerializer(graph, Fences(body).into(body), self._edit)

    def _stored(self, tensor: onnx.TensorProto) -> Value:
        array = self._tensors[tensor.name].constant  # None if its elements are packed
        return Value.of(self._edit.reader.array(tensor) if array is None else array)

    def _stand_in(self, name: str) -> Value:
        return Value(self._tensors[name].type if name in self._tensors else _UNKNOWN, name)


class _EditSerializer(Serializer):
    """Keeps the source's own declarations, names and attributes."""

    def __init__(self, graph: Graph, body: Body, edit: _Edit) -> None:
        self._edit = edit
        # A new name must not hide one of a subgraph that is copied whole.
        hidden = {
            Value(_UNKNOWN): name
            for inner in graphs_within(edit.file.proto.graph)
            for name in names_defined(inner)
        }
        super().__init__(graph, body, edit.job.opset, {}, hidden | edit.fixed)

    def _declare_outputs(self, graph: onnx.GraphProto) -> None:
        super()._declare_outputs(graph)
        for output, info in zip(graph.output, self._edit.file.proto.graph.output, strict=True):
            if info.type.tensor_type.HasField("shape"):
                output.CopyFrom(info)

    def _opsets(self, graph: onnx.GraphProto) -> list[onnx.OperatorSetIdProto]:
        versions = read_opsets(self._edit.file.proto.opset_import)
        nodes = (node for inner in graphs_within(graph) for node in inner.node)
        domains = sorted({"", *(canonical_domain(node.domain) for node in nodes)})
        return [helper.make_opsetid(domain, versions.get(domain, 1)) for domain in domains]

    def _graph(self, body: Body, name: str) -> onnx.GraphProto:
        source = body.source or onnx.GraphProto()
        nodes, seen = [self._node(node) for node in body.nodes], set()
        for node in nodes:
            if node.name in seen:  # which onnxruntime refuses
                node.ClearField("name")
            seen.add(node.name)
        fed = {value.name for value in body.inputs}
        inputs = [info for info in source.input if info.name in fed]
        graph = helper.make_graph(nodes, source.name or name, inputs, source.output)
        if body is not self.body:  # the outermost graph's are among the weights
            read = {name for node in nodes for name in names_read(node)}
            read.update(info.name for info in source.output)
            graph.initializer.extend(each for each in source.initializer if each.name in read)
        embed_external_data(graph, self._edit.reader)
        return graph

    def _node(self, node: OnnxNode) -> onnx.NodeProto:
        proto = super()._node(node)
        if node.source:
            kept = (each for each in node.source.attribute if each.name not in node.attributes)
            proto.attribute.extend(kept)
            proto.metadata_props.extend(node.source.metadata_props)
            proto.ClearField("name")
            for text in filter(node.source.HasField, ("name", "doc_string")):
                setattr(proto, text, getattr(node.source, text))
        return proto


def origins_of(serializer: Serializer) -> Iterator[tuple[str, Origin | None]]:
    """Each tensor of an edited model, in subgraphs too, with the node that it was written for."""
    for node in serializer.body.walk():
        yield from ((serializer.names[value], node.origin) for value in node.outputs)
        for graph in subgraphs(node.source) if node.source and not node.bodies() else ():
            for inner in graphs_within(graph):
                yield from ((name, node.origin) for name in names_defined(inner))


def graphs_within(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from graphs_within(subgraph)


def names_defined(graph: onnx.GraphProto) -> set[str]:
    given = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    return given | {name for node in graph.node for name in node.output if name}


def embed_external_data(graph: onnx.GraphProto, reader: TensorReader) -> None:
    for inner in graphs_within(graph):
        in_attributes = (a.t for node in inner.node for a in node.attribute if a.HasField("t"))
        for tensor in (*inner.initializer, *in_attributes):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = reader.stored_bytes(tensor).tobytes()
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
