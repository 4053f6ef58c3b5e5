"""A node's attributes: checked against a converter's signature, and bound in function bodies."""

from collections.abc import Iterator, Mapping
from typing import Any

import onnx
from onnx import AttributeProto

from quantir.importer.declarations import read_type
from quantir.importer.operators import canonical_domain, is_internal
from quantir.op_converters.registry import Converter, Floats, Strings, Subgraph, converters_of
from quantir.runtime.errors import ModelError, UnsupportedError
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Ints, TensorType

ATTRIBUTE_KINDS: dict[Any, int] = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    Ints: AttributeProto.INTS,
    Floats: AttributeProto.FLOATS,
    Strings: AttributeProto.STRINGS,
    Value: AttributeProto.TENSOR,
    TensorType: AttributeProto.TYPE_PROTO,
    Subgraph: AttributeProto.GRAPH,
}
"""The kind of attribute that each annotation in a converter's signature stands for."""


def _dense(kind: int) -> int:
    """A converter gets a sparse tensor as it gets any other."""
    return AttributeProto.TENSOR if kind == AttributeProto.SPARSE_TENSOR else kind


def attribute_faults(node: onnx.NodeProto, converter: Converter) -> Iterator[Exception]:
    seen = set()
    for attribute in node.attribute:
        name = attribute.name
        if name in seen:
            yield ModelError(f"attribute '{name}' is given twice")
        elif name not in converter.attribute_types:
            yield UnsupportedError(f"attribute '{name}' is not supported")
        elif (found := _dense(attribute.type)) != (
            kind := ATTRIBUTE_KINDS.get(converter.attribute_types[name], found)
        ):
            expected, given = (AttributeProto.AttributeType.Name(k) for k in (kind, attribute.type))
            yield ModelError(f"attribute '{name}' must be {expected}, not {given}")
        seen.add(name)


def plain_value(attribute: AttributeProto) -> Any:
    """A type, a number, a string, or a tuple of numbers or strings."""
    if attribute.type == AttributeProto.TYPE_PROTO:
        return read_type(attribute.tp)

    def decoded(element: Any) -> Any:
        return element.decode(errors="replace") if isinstance(element, bytes) else element

    value = onnx.helper.get_attribute_value(attribute)
    return tuple(map(decoded, value)) if isinstance(value, list) else decoded(value)


def with_arguments(node: onnx.NodeProto, arguments: Mapping[str, AttributeProto]) -> onnx.NodeProto:
    """A node, its references to the caller's attributes replaced by them.

    A converter does not get to see internal attributes. A function may have one as a parameter.
    """
    if not any(a.ref_attr_name or is_internal(a) for a in node.attribute):
        return node
    converted = bool(converters_of(canonical_domain(node.domain), node.op_type))
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        source = arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None and not (converted and is_internal(attribute)):
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound
