"""Collects the nodes and stored tensors of the quantized graph, and makes a valid model of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from quantir import __version__
from quantir.importer.operators import canonical_domain, read_opsets
from quantir.importer.ordering import names_read
from quantir.importer.tensors import TensorReader
from quantir.op_converters.registry import MICROSOFT
from quantir.quantizer.network import Network, declaration, embed_external_data, graphs_within
from quantir.runtime.errors import UnsupportedError
from quantir.runtime.ir.dtypes import Array

_KEPT_FIELDS = ("doc_string", "domain", "model_version")


class Assembly:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._nodes: list[onnx.NodeProto] = []
        self._stored: list[onnx.TensorProto] = []
        self._taken: set[str] = set()
        for graph in graphs_within(network.file.proto.graph):
            self._taken.update(info.name for info in graph.input)
            self._taken.update(tensor.name for tensor in graph.initializer)
            self._taken.update(name for node in graph.node for name in node.output)

    def fresh(self, wish: str) -> str:
        name, number = wish, 1
        while name in self._taken:
            number += 1
            name = f"{wish}_{number}"
        self._taken.add(name)
        return name

    def store(self, wish: str, array: Array) -> str:
        self._stored.append(numpy_helper.from_array(np.asarray(array), self.fresh(wish)))
        return self._stored[-1].name

    def add(
        self,
        operator: str,
        inputs: Sequence[str],
        output: str,
        like: onnx.NodeProto | None = None,
        **attributes: Any,
    ) -> str:
        """Add a node, which takes the name and attributes of the one that it is `like`."""
        domain, _, op_type = operator.rpartition(".")
        node = helper.make_node(op_type, inputs, [output], domain=domain or None, **attributes)
        if like is not None:
            node.name = like.name
            if not attributes:
                node.attribute.extend(like.attribute)
        self._nodes.append(node)
        return output

    def keep(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)

    def model(self) -> onnx.ModelProto:
        network, source = self._network, self._network.file.proto
        nodes, used = _needed(self._nodes, network.graph.output_names)
        model = onnx.ModelProto(producer_name="quantir", producer_version=__version__)
        for field in filter(source.HasField, _KEPT_FIELDS):
            setattr(model, field, getattr(source, field))
        model.metadata_props.extend(source.metadata_props)
        graph = model.graph
        graph.name, graph.doc_string = source.graph.name or "graph", source.graph.doc_string
        graph.node.extend(nodes)
        _make_names_unique(graph.node)
        stored = (*source.graph.initializer, *self._stored)
        graph.initializer.extend(tensor for tensor in stored if tensor.name in used)
        inputs = {value.name for value in network.graph.inputs}
        graph.input.extend(info for info in source.graph.input if info.name in inputs)
        graph.output.extend(
            info
            if info.type.tensor_type.HasField("shape")
            else declaration(info.name, network.tensors[info.name])
            for info in source.graph.output
        )
        embed_external_data(graph, TensorReader(network.file.path))
        if (
            sum(len(tensor.raw_data) for tensor in graph.initializer)
            >= onnx.checker.MAXIMUM_PROTOBUF
        ):
            raise UnsupportedError("the quantized model would be larger than one ONNX file, 2 GB")
        _import_opsets(model, source)
        return model


def _needed(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    kept, used = [], set(outputs)
    for node in reversed(nodes):
        if not used.isdisjoint(node.output):
            kept.append(node)
            used.update(names_read(node))
    return kept[::-1], used


def _make_names_unique(nodes: Iterable[onnx.NodeProto]) -> None:
    """onnxruntime refuses two nodes of one name."""
    seen = set()
    for node in nodes:
        if node.name in seen:
            node.ClearField("name")
        seen.add(node.name)


def _import_opsets(model: onnx.ModelProto, source: onnx.ModelProto) -> None:
    versions = {MICROSOFT: 1, **read_opsets(source.opset_import)}
    nodes = [node for graph in graphs_within(model.graph) for node in graph.node]
    for node in nodes:
        if node.domain:
            node.domain = canonical_domain(node.domain)
    for domain in sorted({node.domain for node in nodes} | {""}):
        model.opset_import.append(helper.make_opsetid(domain, versions.get(domain, 1)))
    model.ir_version = helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
