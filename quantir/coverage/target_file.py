"""Reads a target file, in TOML or as a mapping. docs/targets.md has the format."""

import os
import tomllib
import typing
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from difflib import get_close_matches
from enum import EnumType
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from quantir.coverage.constraints import (
    DEPTHWISE,
    RESULT,
    STORED,
    Constraint,
    Range,
    spelled,
)
from quantir.coverage.granularity import GRANULARITIES
from quantir.coverage.primitive_list import LAYOUT, PrimitiveList
from quantir.lowering.lower import LAYOUTS
from quantir.op_converters.registry import all_converters
from quantir.runtime import primitives as p
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import DType
from quantir.runtime.ir.graph import Graph
from quantir.runtime.ir.primitive import PRIMITIVES, Primitive, Trait
from quantir.runtime.ir.types import Ints
from quantir.runtime.primitives.fixed_point.rescaling import ROUNDINGS

_DTYPES = map(onnx.helper.tensor_dtype_to_np_dtype, onnx.helper.get_all_tensor_dtypes())
_TYPES = sorted(dtype.name for dtype in _DTYPES if dtype.kind not in "Oc")
_SIZES = {"rank": int, "shape": Ints, "elements": int}
_BY_OPERAND: dict[str, Any] = {"types": _TYPES, **_SIZES, "scales": GRANULARITIES, "values": Any}
"""What each of these keys allows: a type, or a list of choices."""
_FILE_KEYS = {
    1: ("version", "primitives"),
    2: ("version", "primitives", "rounding", "layout", "tensors"),
}
_ENTRY_KEYS = {1: ("types", "attributes"), 2: (*_BY_OPERAND, "attributes", "stored")}
_RANGE_KEYS = [each.name for each in fields(Range)]
_SCALARS = {
    bool: ((bool,), "true or false"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    str: ((str,), "a string"),
}
_CHOICES: dict[Primitive, dict[str, Any]] = {p.RESCALE: {"rounding": ROUNDINGS}}
"""For attributes whose type is a plain string."""
_LISTED_CHOICES = 30


@dataclass(frozen=True)
class TargetFile:
    primitives: PrimitiveList
    rounding: str | None
    layout: str
    version: int


def read_file(path: str | os.PathLike[str]) -> TargetFile:
    try:
        content = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"target '{path}' is not TOML in UTF-8: {error}") from error
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        hint = "" if Path(path).suffix else ". The built-in ones are relax, tflite and tosa"
        raise InputError(f"cannot read target '{path}': {reason}{hint}") from error
    return read_mapping(content, f"target '{path}'")


def read_mapping(content: Mapping[str, Any], where: str = "the target") -> TargetFile:
    version = content.get("version", max(_FILE_KEYS))
    if type(version) is not int or version not in _FILE_KEYS:
        raise InputError(f"{where} has version {version!r}; expected the number 1 or 2")
    _keys(content, _FILE_KEYS, version, where)
    for key, line in (("version", "version = 2"), ("primitives", "[primitives]")):
        if key not in content:
            raise InputError(f"{where} lacks the key '{key}': a file has the line '{line}'")
    rounding, layout = content.get("rounding"), content.get("layout", LAYOUTS[0])
    if rounding is not None:
        _choice(rounding, ROUNDINGS, "rounding", where)
    _choice(layout, LAYOUTS, "layout", where)
    at = f"{where}, at tensors"
    sizes = _table(content.get("tensors", {}), _SIZES, "key", at)
    sizes = {key: _allowed(given, _SIZES[key], f"{at}.{key}") for key, given in sizes.items()}
    taken: dict[Primitive, list[list[Constraint]]] = {}
    open_kernels: dict[Primitive, list[Constraint]] = {}
    for name, primitive, given, at in _entries(content["primitives"], version, where):
        entry = _keys(given, _ENTRY_KEYS, version, at)
        constraints = list(_constraints(primitive, entry, version, at))
        if version == 1 and any(_has_range(each.allowed) for each in constraints):
            raise InputError(f"{at}: a range needs version = 2")
        if LAYOUT in primitive.attributes and all(each.name != LAYOUT for each in constraints):
            is_last = layout == "nhwc" or name.endswith("_nhwc")
            constraints.append(Constraint("attributes", LAYOUT, [is_last]))
        for key, allowed in sizes.items():
            constraints += _on_what_flows(primitive, key, allowed)
        if name.endswith("_any_kernel"):
            _table(entry.get("attributes", {}), ["group"], "attribute", f"{at}.attributes")
            open_kernels[primitive] = [each for each in constraints if each.name != LAYOUT]
        else:
            taken.setdefault(primitive, []).append(constraints)
    if rounding and p.REQUANTIZE in taken and p.RESCALE not in taken:
        raise InputError(f"{where}: with a rounding, a layer ends in rescale, not in requantize")
    return TargetFile(PrimitiveList(taken, open_kernels), rounding, layout, version)


def _entries(given: Any, version: int, where: str) -> Iterator[tuple[str, Primitive, object, str]]:
    """Each alternative with its name in the file, its primitive, and its place for messages."""
    all_converters()  # loads the installed plugins, which may bring primitives
    known = {each.name: each for each in reversed(PRIMITIVES.values())}  # ours win over a plugin's
    if version == 1:  # which tells a layout and an open kernel by the name
        known |= {f"{n}_nhwc": each for n, each in known.items() if LAYOUT in each.attributes}
        known |= {f"{name}_any_kernel": known[name] for name in ("conv", "conv_integer")}
    if isinstance(given, list | tuple):
        given = {_choice(name, known, "primitive", where): {} for name in given}
    for name, entry in _table(given, known, "primitive", where).items():
        at = f"{where}, at primitives.{name}"
        if entry and isinstance(entry, list | tuple) and version > 1:
            for number, each in enumerate(entry, 1):
                yield name, known[name], each, f"{at} (entry {number})"
        else:
            yield name, known[name], entry, at


def _constraints(
    primitive: Primitive, entry: Mapping[str, Any], version: int, where: str
) -> Iterator[Constraint]:
    operands = [name.lstrip("*") for name in primitive.operands]
    codes = ["x", "w", RESULT] if primitive is p.REQUANTIZE else _codes(primitive)
    names = {"values": operands, "scales": codes}
    plain = {"types": _data(primitive), "scales": codes, "values": []}
    for key in filter(entry.__contains__, _BY_OPERAND):
        given, at = entry[key], f"{where}.{key}"
        if key == "scales" and not codes:
            raise InputError(f"{at}: it applies to no operand, since {primitive} takes no codes")
        if not isinstance(given, Mapping) or (given and given.keys() <= set(_RANGE_KEYS)):
            if key in _SIZES:
                yield from _on_what_flows(primitive, key, _allowed(given, _SIZES[key], at))
                continue
            if not (meant := plain[key]):
                raise InputError(f"{at}: it applies to no operand; name one, as in {key}.x")
            given = dict.fromkeys(meant, given)
        if key in _SIZES and not given.keys() <= {*operands, RESULT}:
            _table(given, [*operands, RESULT, *_RANGE_KEYS], "operand", at)  # for the better hint
        for name, each in _table(given, names.get(key, [*operands, RESULT]), "operand", at).items():
            yield Constraint(key, name, _allowed(each, _BY_OPERAND[key], at))
    for name in (
        _allowed(entry["stored"], operands, f"{where}.stored") if entry.get("stored") else ()
    ):
        yield Constraint("stored", name, [STORED])
    kinds, at = _attribute_types(primitive) if "attributes" in entry else {}, f"{where}.attributes"
    if version > 1:
        kinds |= _CHOICES.get(primitive, {})
    for name, given in _table(entry.get("attributes", {}), kinds, "attribute", at).items():
        words = [DEPTHWISE] * (name == "group")
        yield Constraint("attributes", name, _allowed(given, kinds[name], f"{at}.{name}", words))


def _codes(primitive: Primitive) -> list[str]:
    operands = primitive.operands
    return [name for name in (*operands, RESULT) if f"{name}_zero_point" in operands]


def _data(primitive: Primitive) -> list[str]:
    """What a plain list of types is about: not scales, sizes or indices."""
    if codes := _codes(primitive):
        return codes
    data = [name.lstrip("*") for name in primitive.operands if name != "condition"]
    if Trait.CONVERTS in primitive.traits:
        return [*data[:1], RESULT]
    return data if Trait.ELEMENTWISE in primitive.traits else data[:1]


def _on_what_flows(primitive: Primitive, key: str, allowed: list[Any]) -> Iterator[Constraint]:
    """A plain limit of size is about the data, the result, and the other operands if computed."""
    data = [name for name in dict.fromkeys([*_data(primitive), RESULT]) if name != "w"]
    yield from (Constraint(key, name, allowed) for name in data)
    for name in (each.lstrip("*") for each in primitive.operands):
        is_parameter = name in primitive.axes or name.endswith(("scale", "zero_point", "shape"))
        if name not in data and not is_parameter:
            yield Constraint(key, name, allowed, spares_stored=True)


def _attribute_types(primitive: Primitive) -> dict[str, Any]:
    """The annotation of each, if a rule has one. A record stands for its fields."""
    kinds: dict[str, Any] = {"dtype": DType} if primitive in (p.SEQUENCE, p.OPTIONAL) else {}
    for name, parameter in primitive.attributes.items():
        if (kind := parameter.annotation) is not Graph:
            kinds |= typing.get_type_hints(kind) if is_dataclass(kind) else {name: kind}
    return kinds


def _allowed(given: object, kind: Any, where: str, words: Collection[str] = ()) -> list[Any]:
    """One value, or a list of them. `words` may stand in the place of a number."""
    values: list[Any] = spelled(given if isinstance(given, list | tuple) else [given])
    if not values:
        raise InputError(f"{where}: an empty list allows nothing; leave it out to allow anything")
    return [_value(x, words if words and isinstance(x, str) else kind, where) for x in values]


def _value(given: Any, kind: Any, where: str) -> Any:
    origin = typing.get_origin(kind)
    if isinstance(kind, EnumType | list | tuple):
        return _choice(given, spelled(list(kind)), "type" if kind is _TYPES else "value", where)
    if origin is np.dtype:
        return _choice(given, _TYPES, "type", where)
    if isinstance(given, Mapping) and kind not in (bool, str):
        return _range(given, where)
    if origin is tuple and not isinstance(given, list):
        raise InputError(
            f"{where}: each value is itself a list, as in [[1, 1], [3, 3]], or a range"
        )
    if origin is tuple or (kind is Any and isinstance(given, list)):
        return [_value(each, (*typing.get_args(kind), float)[0], where) for each in given]
    types, expected = _SCALARS.get(float if kind is Any else kind, ((type(given),), ""))
    if type(given) not in types:
        raise InputError(f"{where}: {given!r} is not {expected}")
    return given


def _range(given: Mapping[str, Any], where: str) -> Range:
    for key, number in _table(given, _RANGE_KEYS, "key", where).items():
        if type(number) not in (int, float) or (key == "multiple_of" and not number > 0):
            raise InputError(f"{where}: {key} cannot be {number!r}")
    if not given.get("min", -np.inf) <= given.get("max", np.inf):
        raise InputError(f"{where}: the range allows nothing")
    return Range(**given)


def _has_range(value: object) -> bool:
    return any(map(_has_range, value)) if isinstance(value, list) else isinstance(value, Range)


def _keys(
    given: object, by_version: Mapping[int, Collection[str]], version: int, where: str
) -> Mapping[str, Any]:
    table = _table(given, by_version[max(by_version)], "key", where)
    if newer := table.keys() - by_version[version]:
        raise InputError(f"{where}: the key '{min(newer)}' needs version = 2")
    return table


def _table(given: object, keys: Collection[str], what: str, where: str) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"{where}: expected a table of {what}s, such as {{}}, not {given!r}")
    for key in given:
        _choice(key, keys, what, where)
    return given


def _choice(given: object, choices: Collection[str], what: str, where: str) -> str:
    if isinstance(given, str) and given in choices:
        return given
    cutoff = 0.7 if what == "primitive" else 0.6  # among so many, something is always near
    if close := get_close_matches(str(given).lower(), choices, cutoff=cutoff):
        hint = f"did you mean {' or '.join(close)}?"
    elif what == "primitive":
        hint = "primitives are not ONNX's operators, and 'quantir show MODEL' prints a model's"
    elif len(choices) > _LISTED_CHOICES:
        hint = "'quantir show MODEL' prints those of a model"
    else:
        hint = f"expected {', '.join(choices) or 'none'}"
    raise InputError(f"{where}: unknown {what} {given!r}: {hint}")
