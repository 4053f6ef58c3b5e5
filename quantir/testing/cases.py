"""A case of one node, and its variations in types, granularity and optional inputs."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from quantir.runtime.ir.dtypes import (
    BOOL,
    Array,
    DType,
    integer_range,
    is_float,
    is_integer,
    to_onnx,
)
from quantir.scaffolding.schemas import Port, Schema, role_of

Types: TypeAlias = Mapping[tuple[str, ...], Sequence[Any]]
"""For each group of tensors that share a type, the types that it may have."""

_OUTPUT_TYPE = ("output_dtype", "output_type", "dtype", "to")
_MOST_CROSSED = 16  # with more pairings, only the seed's own types take every form


@dataclass(frozen=True)
class Case:
    node: NodeProto
    opset: int
    schema: Schema
    operands: Mapping[str, Array]
    fed: Collection[str]
    """The operands that come at run time. The others are stored."""

    def __str__(self) -> str:
        operands = (f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.operands.items())
        return f"{self.node.op_type}({', '.join(operands)}), fed {', '.join(self.inputs)}"

    @property
    def inputs(self) -> dict[str, Array]:
        return {name: x for name, x in self.operands.items() if name in self.fed}

    @property
    def ports(self) -> dict[str, Port]:
        """By operand. A variadic port is the last, and takes all the rest."""
        ports = self.schema.inputs + self.schema.inputs[-1:] * len(self.node.input)
        return {name: port for name, port in zip(self.node.input, ports, strict=False) if name}

    @property
    def optional(self) -> list[str]:
        if any(attribute.HasField("g") for attribute in self.node.attribute):
            return []  # a loop without its optional inputs never ends
        return [name for name, port in self.ports.items() if port.optional]

    @property
    def model(self) -> ModelProto:
        declared, stored = [], []
        for name, x in self.operands.items():
            if name in self.fed:
                declared.append(helper.make_tensor_value_info(name, to_onnx(x.dtype), x.shape))
            else:
                stored.append(numpy_helper.from_array(x, name))
        results = [helper.make_empty_tensor_value_info(name) for name in self.node.output if name]
        graph = helper.make_graph([self.node], "case", declared, results, stored)
        opsets = [helper.make_opsetid(self.node.domain, self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    @property
    def type_attribute(self) -> str | None:
        """The attribute that chooses the first output's type."""
        return next((a.name for a in self.schema.attributes if a.name in _OUTPUT_TYPE), None)


def allowed_types(case: Case) -> dict[tuple[str, ...], Sequence[DType]]:
    """The schema's type variables that leave a choice. One that the case lacks keeps its name."""
    ports, choices = case.ports, list(case.schema.inputs)
    if case.type_attribute:
        ports[case.node.output[0]] = case.schema.outputs[0]
        choices.append(case.schema.outputs[0])
    groups: dict[tuple[str, ...], Sequence[DType]] = {}
    for port in choices:
        if port.variable and len(port.dtypes) > 1:
            names = tuple(name for name in ports if ports[name].variable == port.variable)
            groups[names or (port.variable,)] = port.dtypes
    return groups


def variations(seed: Case, types: Types) -> list[tuple[Case, str | None]]:
    """The seed first. A case that has a type for each group comes with the name of that pairing."""
    groups = [names for names in types if names[0] in (*seed.operands, *seed.node.output)]
    pairings = list(itertools.product(*(map(np.dtype, types[names]) for names in groups)))
    cases: list[tuple[Case, str | None]] = [(form, None) for form in (seed, *_forms(seed))]
    for pairing in pairings:
        chosen = {name: t for names, t in zip(groups, pairing, strict=True) for name in names}
        case = _retyped(seed, chosen)
        label = " ".join(map(str, pairing)) if len(groups) == len(types) else None
        if (case.node, str(case)) == (seed.node, str(seed)):
            cases[0] = seed, label
        else:
            cases.append((case, label))
            if len(pairings) <= _MOST_CROSSED:
                forms = _forms(case) if has_codes(seed.operands.values()) else _bare(case)
                cases += [(form, None) for form in forms]
    return cases


def has_codes(arrays: Iterable[Array]) -> bool:
    return any(x.itemsize == 1 and x.dtype != BOOL for x in arrays)


def _forms(seed: Case) -> Iterator[Case]:
    """The seed with all operands fed, with per-tensor parameters, and without optional inputs."""
    if seed.inputs.keys() != seed.operands.keys():
        yield replace(seed, fed=seed.operands)
    roles = {name: role_of(port.name) for name, port in seed.ports.items()}
    vectors = {n: x for n, x in seed.operands.items() if roles[n] and x.ndim == 1 and x.size > 1}
    if vectors and "zero_point" in roles.values():  # a normalization has a scale too
        scalars = {name: np.asarray(x[0]) for name, x in vectors.items()}
        yield replace(seed, operands={**seed.operands, **scalars})
    if len(seed.optional) > 1:
        yield from (_without(seed, [name]) for name in seed.optional)
    yield from _bare(seed)


def _bare(seed: Case) -> list[Case]:
    return [_without(seed, seed.optional)] if seed.optional else []


def _without(case: Case, names: Collection[str]) -> Case:
    node = NodeProto.FromString(case.node.SerializeToString())
    node.input[:] = ["" if name in names else name for name in node.input]
    while node.input and not node.input[-1]:
        del node.input[-1]
    operands = {name: x for name, x in case.operands.items() if name not in names}
    return replace(case, node=node, operands=operands)


def _retyped(case: Case, types: Mapping[str, DType]) -> Case:
    """`types` has a type for some of the operands, and perhaps for the first output."""
    node = NodeProto.FromString(case.node.SerializeToString())
    if (name := case.type_attribute) and node.output[0] in types:
        others = [each for each in case.node.attribute if each.name != name]
        node.ClearField("attribute")
        node.attribute.extend(
            [*others, helper.make_attribute(name, to_onnx(types[node.output[0]]))]
        )
    operands = {name: converted(x, types.get(name, x.dtype)) for name, x in case.operands.items()}
    return replace(case, node=node, operands=operands)


def converted(x: Array, dtype: DType) -> Array:
    """Codes keep their place in their range, so that uint8 becomes int8 less 128."""
    if dtype == x.dtype:
        return x
    real = x.astype(float)
    if is_integer(x.dtype) and x.itemsize <= 2:
        low, high = integer_range(x.dtype)
        half = (high - low + 1) / 2
        real -= low + half
        if is_integer(dtype) and dtype.itemsize <= 2:
            low, high = integer_range(dtype)
            real = low + np.floor((real / half + 1) * (high - low + 1) / 2)
        elif is_float(dtype):
            real *= min(1, float(ml_dtypes.finfo(dtype).max) / half)
    elif is_integer(dtype):
        if is_float(x.dtype) and dtype.itemsize <= 2 and x.size > 1:  # so that the top bit counts
            real *= integer_range(dtype)[1] / (np.abs(real).max() or 1)
        real = np.copysign(np.ceil(np.abs(real)), real)  # zero is no divisor and no scale
    if is_integer(dtype):
        low, high = integer_range(dtype)
        real = np.clip(real if low else np.abs(real), low, high)
    return np.asarray(real).astype(dtype)
