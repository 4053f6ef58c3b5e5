"""Decides what implements a node: a converter, or a function body that is expanded in its place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import onnx

from quantir.importer.remedies import remedy
from quantir.op_converters.registry import Converter, converters_of
from quantir.runtime.errors import ModelError, UnsupportedError
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.containers import Kind
from quantir.runtime.ir.graph import Value

NEWEST_OPSET = 29
"""The converters were written against this. What a newer opset changes cannot be known."""


class NoConverterError(UnsupportedError):
    pass


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def is_internal(attribute: onnx.AttributeProto) -> bool:
    """A tool's own note on a node, which ONNX's checker and onnxruntime ignore."""
    return str(attribute.name).startswith("__")


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for entry in imports:
        domain = canonical_domain(entry.domain)
        opsets[domain] = max(entry.version, opsets.get(domain, entry.version))
    if opsets.get("", 0) > NEWEST_OPSET:
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, and quantir knows opsets up to {NEWEST_OPSET}"
        )
    return opsets


@cache
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # a TypeError for an opset that is out of range
        return None


@dataclass(frozen=True)
class Operator:
    """An operator as one model sees it."""

    domain: str
    op_type: str
    opset: int

    @staticmethod
    def of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> "Operator":
        domain = canonical_domain(node.domain)
        # Optimizers forget to import the domains that they add, and those have a single version.
        return Operator(domain, node.op_type, opsets.get(domain, 1 if domain else 0))

    @property
    def schema(self) -> onnx.defs.OpSchema | None:
        return find_schema(self.domain, self.op_type, self.opset)

    @property
    def version(self) -> int:
        """The version of the schema. For an operator that ONNX lacks, the converters tell."""
        if self.schema is not None:
            return self.schema.since_version
        registered = converters_of(self.domain, self.op_type)
        return max((version for version in registered if version <= self.opset), default=self.opset)

    def takes(self, kind: Kind, position: int) -> bool:
        """Whether an input may be such a container. A version that came before them may too."""
        schema = find_schema(self.domain, self.op_type, NEWEST_OPSET)
        if schema is None or not schema.inputs:
            return False
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        return any(name.startswith(kind) for name in formal.types)

    def converter(self) -> Converter | None:
        """None means that the operator has a function body instead."""
        registered = converters_of(self.domain, self.op_type)
        if self.version in registered:
            return registered[self.version]
        if self.schema is not None and has_function_body(self.schema):
            return None
        if registered and self.schema is None:
            return self._only_meaning(registered)
        raise NoConverterError(
            f"there is no converter for this version, only for {sorted(registered)}"
            if registered
            else f"there is no converter for this operator{remedy(self.domain, self.op_type)}"
        )

    def _only_meaning(self, registered: Mapping[int, Converter]) -> Converter:
        """With no opset imported, an operator still has a meaning if its versions all agree."""
        if self.opset:
            raise ModelError(f"the operator does not exist in opset {self.opset}")
        first, *others = registered.values()
        if first.takes_node or any(other is not first for other in others):
            raise ModelError("the model imports no ONNX opset, and this operator depends on it")
        return first

    def function_body(
        self, node: onnx.NodeProto, inputs: Sequence[Value | None]
    ) -> onnx.FunctionProto:
        """The schema's definition in terms of other operators, with its defaults filled in."""
        schema = self.schema
        if schema is None:
            raise NoConverterError("there is no converter for this operator")
        for attribute in node.attribute:
            if attribute.name not in schema.attributes and not is_internal(attribute):
                raise UnsupportedError(f"attribute '{attribute.name}' is not supported")
        if not schema.min_input <= len(inputs) <= schema.max_input:
            raise ModelError(f"the operator does not take {len(inputs)} inputs")
        if schema.has_function:  # type: ignore[attr-defined]
            opset = self._body_opset(schema.function_opset_versions)  # type: ignore[attr-defined]
            data = schema.get_function_with_opset_version(opset)  # type: ignore[attr-defined]
        else:
            data = self._body_for_types(schema, node, inputs)
        body = onnx.FunctionProto.FromString(data)
        if not body.node:
            raise UnsupportedError("the operator's definition does not cover this use")
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        body.attribute_proto.extend(default for default in defaults if default.name)
        return body

    def _body_opset(self, available: Sequence[int]) -> int:
        return max((opset for opset in available if opset <= self.opset), default=min(available))

    def _body_for_types(
        self, schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Value | None]
    ) -> bytes:
        types = [
            onnx.helper.make_tensor_type_proto(dtypes.to_onnx(value.dtype), value.shape)
            if value
            else onnx.TypeProto()
            for value in inputs
        ]
        opset = self._body_opset(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
        try:
            data: bytes = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                opset, node.SerializeToString(), [proto.SerializeToString() for proto in types]
            )
        except (
            RuntimeError,
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
        ) as error:
            raise ModelError(str(error)) from error
        return data


def has_function_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
