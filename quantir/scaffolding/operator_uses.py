"""What a model's nodes tell about an operator: a schema, and examples for a test."""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx

from quantir.importer.declarations import declared_type
from quantir.importer.files.loading import Source, read_model
from quantir.importer.operators import Operator, canonical_domain, is_internal, read_opsets
from quantir.importer.ordering import subgraphs
from quantir.runtime.errors import InputError, QuantirError
from quantir.runtime.ir.types import TensorType
from quantir.scaffolding.schemas import Attribute, Port, Schema, qualified_name


@dataclass(frozen=True)
class Use:
    """One node."""

    operator: Operator
    node: onnx.NodeProto
    types: tuple[TensorType | None, ...]
    """Of its inputs, where the file or ONNX's shape inference gives them."""
    stored: tuple[onnx.TensorProto | None, ...] = ()
    """Its inputs' initializers in the main graph. A large one has no data."""

    @property
    def attributes(self) -> dict[str, onnx.AttributeProto]:
        return {str(a.name): a for a in self.node.attribute if not is_internal(a)}


def find_uses(source: Source, op_type: str, domain: str | None) -> list[Use]:
    """The operator's nodes, subgraphs and functions included. With no `domain`, in any one."""
    model = read_model(source, detach=True).proto
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)
    opsets = read_opsets(model.opset_import)
    uses = list(_uses(model.graph.node, opsets, ChainMap(_declared(model.graph))))
    for function in model.functions:
        uses += _uses(function.node, opsets | read_opsets(function.opset_import), ChainMap())
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    uses = [
        replace(use, stored=tuple(map(stored.get, use.node.input)))
        for use in uses
        if op_type in (use.node.op_type, qualified_name(use.operator.domain, use.node.op_type))
        and (domain is None or use.operator.domain == canonical_domain(domain))
    ]
    found = sorted({(str(use.operator.domain), use.operator.op_type) for use in uses})
    if not found:
        raise InputError(f"the model has no node of {qualified_name(domain or '', op_type)}")
    if len(found) > 1:
        domains = " and ".join(f"'{domain or 'ai.onnx'}'" for domain, _ in found)
        raise InputError(f"the model has {op_type} in the domains {domains}: pass --domain")
    if found[0] in {(canonical_domain(f.domain), f.name) for f in model.functions}:
        raise InputError(f"the model defines {op_type} as a function, so it needs no converter")
    return uses


def schema_of(uses: Sequence[Use]) -> Schema:
    """What every node has is required, and what only some have is optional."""
    kinds: dict[str, int] = {}
    for name, attribute in (item for use in uses for item in use.attributes.items()):
        if kinds.setdefault(name, attribute.type) != attribute.type:
            raise InputError(f"the nodes give the attribute '{name}' values of different types")
    attributes = (
        Attribute(name, kinds[name], all(_always_has(use, name) for use in uses), None)
        for name in sorted(kinds)
    )
    inputs = _named(_ports("x", [use.node.input for use in uses]), uses)
    outputs = _ports("y", [use.node.output for use in uses])
    version = max(min(use.operator.opset for use in uses), 1)
    return Schema(inputs, outputs, tuple(attributes), version)


def _always_has(use: Use, name: str) -> bool:
    """In a function's body, an attribute may refer to one that the caller leaves out."""
    return name in use.attributes and not use.attributes[name].ref_attr_name


def _ports(prefix: str, lists: Sequence[Sequence[str]]) -> tuple[Port, ...]:
    return tuple(
        Port(f"{prefix}{i}", optional=not all(i < len(names) and names[i] for names in lists))
        for i in range(max(map(len, lists)))
    )


def _named(ports: Sequence[Port], uses: Sequence[Use]) -> tuple[Port, ...]:
    """After the model's tensors, where all nodes end theirs in one plain word, such as `weight`."""
    words = []
    for at, port in enumerate(ports):
        given = (name for use in uses for name in use.node.input[at : at + 1] if name)
        ends = {re.split("[./:]", str(name))[-1] for name in given}
        word = ends.pop() if len(ends) == 1 else ""
        words.append(word if re.fullmatch("[A-Za-z][A-Za-z_]*", word) else port.name)
    pairs = zip(ports, words, strict=True)
    return tuple(replace(port, name=x) if words.count(x) == 1 else port for port, x in pairs)


def _declared(graph: onnx.GraphProto) -> dict[str, onnx.ValueInfoProto]:
    stored = (
        onnx.helper.make_tensor_value_info(str(tensor.name), tensor.data_type, tensor.dims)
        for tensor in graph.initializer
    )
    return {info.name: info for info in (*graph.value_info, *graph.output, *graph.input, *stored)}


def _uses(
    nodes: Iterable[onnx.NodeProto],
    opsets: Mapping[str, int],
    declared: ChainMap[str, onnx.ValueInfoProto],
) -> Iterator[Use]:
    for node in nodes:
        types = tuple(_tensor_type(declared.get(name)) for name in node.input)
        yield Use(Operator.of(node, opsets), node, types)
        for graph in subgraphs(node):
            yield from _uses(graph.node, opsets, declared.new_child(_declared(graph)))


def _tensor_type(info: onnx.ValueInfoProto | None) -> TensorType | None:
    try:
        return None if info is None else declared_type(info)
    except QuantirError:
        return None
