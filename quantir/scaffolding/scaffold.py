"""Fills the templates of a new converter and of its test from the operator's schema or nodes."""

import json
import keyword
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto

from quantir.importer.attributes import plain_value
from quantir.importer.files.loading import Source
from quantir.op_converters.plugins import ENTRY_POINT_GROUP
from quantir.op_converters.registry import all_converters
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import EIGHT_BIT
from quantir.scaffolding.operator_uses import Use, find_uses, schema_of
from quantir.scaffolding.samples import Sample
from quantir.scaffolding.schemas import (
    Attribute,
    Port,
    Schema,
    all_schemas,
    has_cpu_kernel,
    qualified_name,
)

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
_QUANTIZED = re.compile(r"^Q[A-Z]|[Qq]uant|Integer|NBits|Bnb4|FpQ4|Float8|BFP|[Pp]ack(ed)?$")
_MOST_CASES = 8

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


class _Examples(NamedTuple):
    """What a test starts from."""

    attributes: list[dict[str, Any]]
    inputs: dict[str, Sample]
    outputs: int
    node_inputs: str = "list(inputs)"


@dataclass(frozen=True)
class Scaffold:
    domain: str
    op_type: str
    schemas: Sequence[Schema]
    """The versions that lack a converter, oldest first."""
    uses: Sequence[Use] = ()
    """A model's nodes. They give the test its cases, and stand in for a schema that is unknown."""

    @staticmethod
    def of(op_type: str, domain: str | None, model: Source | None = None) -> "Scaffold":
        """With no `domain`: the model's, or the default one unless only another has the name."""
        uses = [] if model is None else find_uses(model, op_type, domain)
        if uses:
            domain, op_type = str(uses[0].operator.domain), uses[0].operator.op_type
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
        schemas = all_schemas().get(key) or [schema_of(uses) if uses else _GENERIC]
        if uses:  # so that the signature is that of the model's version
            schemas = [s for s in schemas if s.version <= uses[0].operator.opset] or schemas
        schemas = [schema for schema in schemas if schema.version not in taken]
        if not schemas:
            module = next(iter(taken.values())).function.__module__
            raise InputError(f"{qualified_name(*key)} already has a converter, in {module}")
        return Scaffold(*key, schemas, uses)

    @property
    def name(self) -> str:
        name = _snake_case(self.op_type)
        return f"{name}_op" if keyword.iskeyword(name) or name in _RESERVED else name

    @property
    def schema(self) -> Schema:
        return self.schemas[-1]

    @property
    def has_schema(self) -> bool:
        return (self.domain, self.op_type) in all_schemas()

    @property
    def subpackage(self) -> str:
        if _QUANTIZED.search(self.op_type):
            return "quantized"
        return "standard" if self.schema.standard else "contrib"

    @property
    def oracle(self) -> str:
        if self.schema.standard:
            return "onnx.reference"
        runs = self.has_schema and has_cpu_kernel(self.domain, self.op_type, self.schema.version)
        return "onnxruntime" if runs else "numpy"

    @property
    def left_out(self) -> list[str]:
        """The attributes that a signature cannot express."""
        return [a.name for a in self.schema.attributes if not _is_expressible(a)]

    @property
    def _attributes(self) -> list[Attribute]:
        return list(filter(_is_expressible, self.schema.attributes))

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
        oracle_import, oracle_body = _ORACLES[self.oracle]
        cases, samples, outputs, names = self._from_nodes() if self.uses else self._from_schema()
        imports = ["import numpy as np"] if samples else []
        imports += ["import pytest", "from onnx import helper"]
        imports += [oracle_import] if oracle_import else []
        imports += [""]
        imports += [f"import {plugin}  # noqa: F401 (registers the converter)"] if plugin else []
        imports += ["from quantir.testing import verify"]
        operator = _literal(qualified_name(self.domain, self.op_type))
        arrays = [f"{_literal(name)}: {sample}" for name, sample in samples.items()]
        entries = ([f"{_literal(k)}: {_literal(v)}" for k, v in case.items()] for case in cases)
        dicts = list(dict.fromkeys(f"        {_dict(case, 8)}," for case in entries))
        generator = "    rng = np.random.default_rng(0)\n" if arrays else ""
        return _filled(
            "test_converter.py",
            imports="\n".join(imports),
            op_type=self.op_type,
            domain=self.domain,
            version=self.schema.version,
            names=names,
            outputs=", ".join(f'"y{index}"' for index in range(outputs)),
            operator=operator,
            oracle=self.oracle,
            oracle_body=oracle_body,
            options="".join(f"        {line}\n" for line in self._options(samples)),
            attributes="\n".join(dicts[:_MOST_CASES]),
            function=self.name,
            inputs=f"{generator}    inputs = {_dict(arrays, 4)}",
        )

    def _options(self, samples: dict[str, Sample]) -> Iterator[str]:
        """What a model tells about its inputs, and what `verify` cannot read from a schema."""
        if self.uses:
            yield f"fed={json.dumps([name for name, x in samples.items() if x.stored is None])},"
        groups = [tuple(n for n, x in samples.items() if x.dtype == each) for each in EIGHT_BIT]
        if any(groups) and not self.has_schema:
            yield "types={  # for the inputs that share a type, the types that the operator takes"
            yield from (f"    {_literal(names)}: [np.int8, np.uint8]," for names in groups if names)
            yield "},"

    def _from_schema(self) -> _Examples:
        required = {a.name: _KINDS[a.kind][1] for a in self._attributes if a.required}
        samples = {port.name: Sample(port) for port in _up_to_last_needed(self.schema.inputs)}
        return _Examples([required], samples, len(_up_to_last_needed(self.schema.outputs)) or 1)

    def _from_nodes(self) -> _Examples:
        """The node with the most inputs, and the attributes of all that have inputs like it."""
        fullest = max(self.uses, key=lambda use: sum(map(bool, use.node.input)))
        cases = [_plain_attributes(use) for use in self.uses if use.types == fullest.types]
        ports = [port for port in self.schema.inputs if not port.variadic]
        ports += [Port(f"x{index}") for index in range(len(ports), len(fullest.types))]
        given = list(zip(ports, fullest.node.input, fullest.types, fullest.stored, strict=False))
        samples = {
            port.name: Sample(port, typed, data) for port, name, typed, data in given if name
        }
        examples = _Examples(cases, samples, len(fullest.node.output))
        names = json.dumps([port.name if name else "" for port, name, *_ in given])
        return examples if len(samples) == len(given) else examples._replace(node_inputs=names)


def plugin_project(module: str) -> str:
    return _filled("pyproject.toml", module=module, group=ENTRY_POINT_GROUP)


def _filled(template: str, **fields: object) -> str:
    text = files("quantir.op_converters").joinpath(f"{template}.template").read_text("utf-8")
    return Template(text).substitute(fields)


def _snake_case(name: str) -> str:
    return re.sub(r"\W+|(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def _is_expressible(attribute: Attribute) -> bool:
    name = attribute.name
    free = not (keyword.iskeyword(name) or name in _RESERVED)
    return attribute.kind in _KINDS and name.isascii() and name.isidentifier() and free


def _plain_attributes(use: Use) -> dict[str, Any]:
    """Those that `make_node` takes as literals: no tensor, graph or empty list."""
    values = {
        name: plain_value(attribute)
        for name, attribute in use.attributes.items()
        if _KINDS.get(attribute.type, ("", None))[1] is not None and not attribute.ref_attr_name
    }
    return {name: value for name, value in values.items() if value != ()}


def _literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):  # the shortest digits that give the same float32
        return repr(float(str(np.float32(value)))).replace("e+", "e")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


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
