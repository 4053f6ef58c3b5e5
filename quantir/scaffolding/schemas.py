"""Operator schemas from onnx and, where it is installed, onnxruntime, in one form."""

import importlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx

from quantir.importer.attributes import plain_value
from quantir.op_converters.registry import MICROSOFT
from quantir.oracles.exact_runtime import import_onnxruntime
from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import DType

OLDEST_OPSET = 7
"""Before this, operators broadcast by other rules, and quantir does not aim to support them."""
_CPU = "CPUExecutionProvider"
_DTYPES = {
    f"tensor({onnx.TensorProto.DataType.Name(code).lower()})": dtype
    for code in sorted(onnx.helper.get_all_tensor_dtypes())
    if (dtype := onnx.helper.tensor_dtype_to_np_dtype(code)).kind not in "Oc"
}


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    optional: bool = False
    variadic: bool = False
    dtypes: tuple[DType, ...] = field(default=(), compare=False)
    """The tensor types that the schema allows, other than strings and complex numbers."""
    variable: str = field(default="", compare=False)
    """Ports with the same type variable have the same type."""


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: int
    """An `onnx.AttributeProto` type."""
    required: bool
    default: Any


@dataclass(frozen=True)
class Schema:
    """One version of an operator. Two are equal if a node of one is written as one of the other."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    attributes: tuple[Attribute, ...] = ()
    version: int = field(default=1, compare=False)
    standard: bool = field(default=False, compare=False)
    has_body: bool = field(default=False, compare=False)
    """Whether ONNX defines it in terms of other operators, so that it runs without a converter."""


def qualified_name(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def role_of(name: str) -> str:
    """What a tensor's or a port's name says that it is: "scale", "zero_point" or nothing."""
    if re.search(r"zero|(\b|_)zp", name, re.IGNORECASE):
        return "zero_point"
    return "scale" if "scale" in name.lower() else ""


@cache
def all_schemas() -> Mapping[tuple[str, str], tuple[Schema, ...]]:
    """By (domain, operator): the versions in force from `OLDEST_OPSET` on, oldest first."""
    found = _grouped(_onnxruntime_schemas(), standard=False)
    found |= _grouped(onnx.defs.get_all_schemas_with_history(), standard=True)
    current = {}
    for (domain, op_type), schemas in found.items():
        schemas.sort(key=lambda schema: schema.version)
        old = 0 if domain else sum(schema.version <= OLDEST_OPSET for schema in schemas)
        current[domain, op_type] = tuple(schemas[max(old - 1, 0) :])
    return current


def has_cpu_kernel(domain: str, op_type: str, version: int) -> bool:
    """Whether onnxruntime can run the operator. It has schemas that only a GPU implements."""
    ranges = _cpu_kernels().get((domain, op_type), ())
    return any(first <= version <= last for first, last in ranges)


@cache
def _cpu_kernels() -> Mapping[tuple[str, str], list[tuple[int, int]]]:
    """By (domain, operator): each kernel's first and last version."""
    ranges: dict[tuple[str, str], list[tuple[int, int]]] = {}
    for kernel in _from_onnxruntime("get_all_opkernel_def"):
        if kernel.provider == _CPU:
            ranges.setdefault((kernel.domain, kernel.op_name), []).append(kernel.version_range)
    return ranges


def _onnxruntime_schemas() -> list[Any]:
    schemas = _from_onnxruntime("get_all_operator_schema")
    return [schema for schema in schemas if schema.domain in ("", MICROSOFT)]


def _from_onnxruntime(listing: str) -> list[Any]:
    try:
        import_onnxruntime()
    except QuantirError:
        return []
    return list(getattr(importlib.import_module("onnxruntime.capi._pybind_state"), listing)())


def _grouped(schemas: Iterable[Any], *, standard: bool) -> dict[tuple[str, str], list[Schema]]:
    groups: dict[tuple[str, str], list[Schema]] = {}
    for schema in schemas:
        if not schema.deprecated:
            groups.setdefault((schema.domain, schema.name), []).append(_read(schema, standard))
    return groups


def _read(schema: Any, standard: bool) -> Schema:
    attributes = (_attribute(schema.attributes[name]) for name in sorted(schema.attributes))
    has_body = standard and (schema.has_function or schema.has_context_dependent_function)
    inputs, outputs = tuple(map(_port, schema.inputs)), tuple(map(_port, schema.outputs))
    return Schema(inputs, outputs, tuple(attributes), schema.since_version, standard, has_body)


def _port(parameter: Any) -> Port:
    if hasattr(parameter, "type_str"):
        variable = parameter.type_str if parameter.is_homogeneous else ""
    else:  # onnxruntime's spelling
        variable = parameter.typeStr if parameter.isHomogeneous else ""
    option, allowed = parameter.option.name, parameter.types
    dtypes = tuple(dtype for name, dtype in _DTYPES.items() if name in allowed)
    return Port(parameter.name, option == "Optional", option == "Variadic", dtypes, variable)


def _attribute(attribute: Any) -> Attribute:
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    return Attribute(
        attribute.name,
        int(attribute.type),
        attribute.required,
        plain_value(proto) if proto.name else None,
    )
