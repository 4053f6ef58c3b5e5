"""Fills the templates of a new converter and of its test from the operator's schema."""

import json
import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
from onnx import AttributeProto

from quantir.op_converters.plugins import ENTRY_POINT_GROUP
from quantir.op_converters.registry import all_converters
from quantir.runtime.errors import InputError
from quantir.schemas import Attribute, Port, Schema, all_schemas, qualified_name

# For each kind of attribute: its annotation, and a value for the test to start from.
_KINDS: dict[int, tuple[str, Any]] = {
    AttributeProto.INT: ("int", 1),
    AttributeProto.FLOAT: ("float", 1.0),
    AttributeProto.STRING: ("str", ""),
    AttributeProto.INTS: ("Ints", (1,)),
    AttributeProto.FLOATS: ("Floats", (1.0,)),
    AttributeProto.STRINGS: ("Strings", ("",)),
    AttributeProto.TENSOR: ("Value", None),
    AttributeProto.GRAPH: ("Subgraph", None),
}
_RESERVED = {"b", "node", "l", "converter"}
_GENERIC = Schema((Port("x"),), (Port("y"),))

# For each oracle: what the test imports, and the body of its `expected_outputs`.
_ORACLES = {
    "onnx.reference": (
        "from onnx.reference import ReferenceEvaluator",
        "    return ReferenceEvaluator(model).run(None, inputs)",
    ),
    "onnxruntime": (
        "from onnxruntime import InferenceSession",
        "    return InferenceSession(model.SerializeToString()).run(None, inputs)",
    ),
    "numpy": ("", '    raise NotImplementedError("compute the list of outputs with numpy")'),
}


@dataclass(frozen=True)
class Scaffold:
    domain: str
    op_type: str
    schemas: Sequence[Schema]
    """The versions that lack a converter, oldest first."""

    @staticmethod
    def of(op_type: str, domain: str | None) -> "Scaffold":
        """With no `domain`, the default one, unless only another has such an operator."""
        if not re.fullmatch(r"[A-Za-z][\w.:-]*", op_type, re.ASCII):
            raise InputError(f"'{op_type}' is not the name of an operator")
        if not re.fullmatch(r"[\w.:-]*", domain or "", re.ASCII):
            raise InputError(f"'{domain}' is not the name of a domain")
        known = [*all_schemas(), *all_converters()]
        if domain is None:
            named = (key for key in known if op_type in (key[1], qualified_name(*key)))
            domain, op_type = min(named, default=("", op_type))
        key = ("" if domain == "ai.onnx" else domain, op_type)
        taken = all_converters().get(key, {})
        schemas = [s for s in all_schemas().get(key, [_GENERIC]) if s.version not in taken]
        if not schemas:
            module = next(iter(taken.values())).function.__module__
            raise InputError(f"{qualified_name(*key)} already has a converter, in {module}")
        return Scaffold(*key, schemas)

    @property
    def name(self) -> str:
        name = _snake_case(self.op_type)
        return f"{name}_op" if keyword.iskeyword(name) or name in _RESERVED else name

    @property
    def schema(self) -> Schema:
        return self.schemas[-1]

    @property
    def has_schema(self) -> bool:
        return self.schema is not _GENERIC

    @property
    def _attributes(self) -> list[Attribute]:
        """Those that a signature can express."""
        return [
            a
            for a in self.schema.attributes
            if a.kind in _KINDS
            and a.name.isidentifier()
            and not (keyword.iskeyword(a.name) or a.name in _RESERVED)
        ]

    def converter(self) -> str:
        parameters = ["b: Builder", *self._input_parameters()]
        if self._attributes and not any(port.variadic for port in self.schema.inputs):
            parameters.append("*")
        parameters += map(_attribute_parameter, self._attributes)
        outputs = self.schema.outputs
        result = "Value" if len(outputs) == 1 and not outputs[0].variadic else "Results"
        used = {result, *(_KINDS[attribute.kind][0] for attribute in self._attributes)}
        from_registry = [*sorted(used & {"Floats", "Results", "Strings", "Subgraph"}), "converter"]
        imports = [
            f"from quantir.op_converters.registry import {', '.join(from_registry)}",
            "from quantir.runtime.errors import UnsupportedError",
            "from quantir.runtime.ir.builder import Builder",
        ]
        if self.schema.inputs or "Value" in used:
            imports.append("from quantir.runtime.ir.graph import Value")
        if "Ints" in used:
            imports.append("from quantir.runtime.ir.types import Ints")
        versions = tuple(schema.version for schema in self.schemas if schema == self.schema)
        others = [schema.version for schema in self.schemas if schema != self.schema]
        registration = [_literal(self.op_type), f"versions={versions}"]
        registration += [f"domain={_literal(self.domain)}"] if self.domain else []
        return _filled(
            "converter.py",
            op_type=self.op_type,
            imports="\n".join(imports),
            note=f"# Left out, since their signatures differ: versions {others}.\n"
            if others
            else "",
            registration=", ".join(registration),
            function=self.name,
            parameters="\n".join(f"    {parameter}," for parameter in parameters),
            result=result,
            outputs="the output" if result == "Value" else "the outputs in order",
        )

    def _input_parameters(self) -> list[str]:
        ports = [port for port in self.schema.inputs if not port.variadic]
        taken = _RESERVED | {attribute.name for attribute in self._attributes}
        parameters: list[str] = []
        for index, port in enumerate(self.schema.inputs):
            name = _snake_case(port.name)
            while name in taken or keyword.iskeyword(name):
                name = f"input_{name}"
            taken.add(name)
            if port.variadic:
                return [*parameters, "/", f"*{name}: Value"]
            default = " = None" if all(later.optional for later in ports[index:]) else ""
            parameters.append(f"{name}: Value{' | None' if port.optional else ''}{default}")
        return [*parameters, "/"]

    def test(self, plugin: str | None) -> str:
        """`plugin` names the converter's module if that is not part of quantir."""
        oracle = "onnx.reference" if self.schema.standard else "onnxruntime"
        oracle = oracle if self.has_schema else "numpy"
        oracle_import, oracle_body = _ORACLES[oracle]
        imports = ["import numpy as np", "import pytest", "from onnx import helper"]
        imports += [oracle_import] if oracle_import else []
        imports += ["", "import quantir"]
        imports += [f"import {plugin}  # noqa: F401 (registers the converter)"] if plugin else []
        operator = _literal(qualified_name(self.domain, self.op_type))
        required = [
            f"{_literal(a.name)}: {_literal(_KINDS[a.kind][1])}"
            for a in self._attributes
            if a.required
        ]
        arrays = [
            f"{_literal(p.name)}: {_sample(p)}" for p in _up_to_last_needed(self.schema.inputs)
        ]
        outputs = _up_to_last_needed(self.schema.outputs) or self.schema.outputs[:1]
        generator = "    rng = np.random.default_rng(0)\n" if arrays else ""
        return _filled(
            "test_converter.py",
            imports="\n".join(imports),
            op_type=self.op_type,
            domain=self.domain,
            version=self.schema.version,
            outputs=", ".join(f'"y{index}"' for index in range(len(outputs))),
            oracle=oracle_body,
            marker="" if plugin else f'@pytest.mark.covers({operator}, oracle="{oracle}")\n',
            attributes=f"        {_dict(required, 8)},",
            function=self.name,
            inputs=f"{generator}    inputs = {_dict(arrays, 4)}",
        )


def plugin_project(module: str) -> str:
    return _filled("pyproject.toml", module=module, group=ENTRY_POINT_GROUP)


def _filled(template: str, **fields: object) -> str:
    text = files("quantir.op_converters").joinpath(f"{template}.template").read_text("utf-8")
    return Template(text).substitute(fields)


def _snake_case(name: str) -> str:
    return re.sub(r"\W+|(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):  # the shortest digits that give the same float32
        return repr(float(str(np.float32(value)))).replace("e+", "e")
    return json.dumps(value) if isinstance(value, str) else repr(value)


def _dict(entries: Sequence[str], indent: int) -> str:
    lines = "".join(f"\n{' ' * indent}    {entry}," for entry in entries)
    return f"{{{lines}\n{' ' * indent}}}" if entries else "{}"


def _attribute_parameter(attribute: Attribute) -> str:
    declared = f"{attribute.name}: {_KINDS[attribute.kind][0]}"
    if attribute.required:
        return declared
    if attribute.default is None:
        return f"{declared} | None = None"
    return f"{declared} = {_literal(attribute.default)}"


def _up_to_last_needed(ports: Sequence[Port]) -> Sequence[Port]:
    return ports[: max((i + 1 for i, port in enumerate(ports) if not port.optional), default=0)]


def _sample(port: Port) -> str:
    if "tensor(float)" not in port.types:
        for dtype in ("int64", "int32", "uint8", "int8", "bool"):
            if f"tensor({dtype})" in port.types:
                return f"rng.integers(0, 2, (3, 4), np.{dtype})"
    return "rng.standard_normal((3, 4), np.float32)"
