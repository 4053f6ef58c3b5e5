"""A float ONNX model, with what the importer knows about each of its tensors."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper

from quantir.importer.loading import ModelFile, Source, read_model
from quantir.importer.operators import canonical_domain, read_opsets
from quantir.importer.ordering import names_read, sorted_nodes, subgraphs
from quantir.importer.passes.constant_folding import fold_constants
from quantir.importer.pipeline import import_as_written
from quantir.importer.tensors import TensorReader
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.containers import type_proto
from quantir.runtime.ir.dtypes import Array, is_float
from quantir.runtime.ir.graph import Value


class Network:
    """`opset` is the oldest version of the standard that the model is allowed to keep."""

    def __init__(self, source: Source, opset: int = 0) -> None:
        self.file = read_model(source)
        graph = import_as_written(self.file)  # first, since it explains what is wrong with a file
        if self.file.proto.functions:
            self.file = ModelFile(_inlined(self.file.proto), self.file.path)
            graph = import_as_written(self.file)
        if read_opsets(self.file.proto.opset_import).get("", opset) < opset:
            self.file = ModelFile(_upgraded(self.file, dict(graph.tensors), opset), self.file.path)
            graph = import_as_written(self.file)
        self.graph = fold_constants(graph)
        self.tensors = self.graph.tensors
        self.nodes = _sorted(self.file.proto.graph)
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in names_read(node):
                self.readers[name].append(node)

    def constant(self, name: str) -> Array | None:
        return self.tensors[name].constant

    def is_activation(self, name: str) -> bool:
        """Whether a tensor holds floats that are not stored in the model."""
        value = self.tensors.get(name)
        return value is not None and value.constant is None and is_float(value.dtype)

    def only_reader(self, name: str) -> onnx.NodeProto | None:
        """The node that reads a tensor, if nothing else can see the tensor."""
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.graph.output_names else None


def operator(node: onnx.NodeProto) -> str:
    """The operator's name, with its domain unless it is a standard one."""
    domain = canonical_domain(node.domain)
    return f"{domain}.{node.op_type}" if domain else node.op_type


def key(node: onnx.NodeProto) -> str:
    """The first output. Unlike a node's name, it is always there and unique."""
    return next(filter(None, node.output), "")


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name)
    return next(found, default)


def declaration(name: str, value: Value) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, type_proto(value.type))


def graphs_within(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from graphs_within(subgraph)


def embed_external_data(graph: onnx.GraphProto, reader: TensorReader) -> None:
    for inner in graphs_within(graph):
        in_attributes = (a.t for node in inner.node for a in node.attribute if a.HasField("t"))
        for tensor in (*inner.initializer, *in_attributes):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.raw_data = reader.stored_bytes(tensor).tobytes()
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")


def _sorted(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    given = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    return sorted_nodes(graph.node, given)


def _inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(proto)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise UnsupportedError(f"cannot inline the model's functions: {error}") from error


def _upgraded(file: ModelFile, tensors: dict[str, Value], opset: int) -> onnx.ModelProto:
    """ONNX's converter wants a tidy model, and writes simpler nodes where it knows the ranks."""
    tidy = onnx.ModelProto()
    tidy.CopyFrom(file.proto)
    graph = tidy.graph
    nodes = _sorted(file.proto.graph)
    for field in ("node", "value_info", "output"):
        graph.ClearField(field)
    graph.node.extend(nodes)
    graph.value_info.extend(declaration(n, tensors[n]) for n in map(key, nodes) if n in tensors)
    graph.output.extend(declaration(o.name, tensors[o.name]) for o in file.proto.graph.output)
    tidy.ir_version = max(tidy.ir_version, 7)  # before 4, initializers had to be inputs as well
    embed_external_data(graph, TensorReader(file.path))
    try:
        upgraded = onnx.version_converter.convert_version(tidy, opset)
    except (RuntimeError, ValueError, onnx.version_converter.ConvertError) as error:
        raise UnsupportedError(f"cannot upgrade the model to opset {opset}: {error}") from error
    upgraded.graph.ClearField("output")
    upgraded.graph.output.extend(file.proto.graph.output)
    return upgraded
