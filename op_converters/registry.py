"""Finds the converter for an operator, and checks a node against the converter's signature."""

import importlib
import inspect
import os
import pkgutil
import sys
import threading
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Protocol, TypeAlias, TypeVar

import onnx

from quantir import op_converters
from quantir.op_converters.plugins import import_plugin, installed_plugins
from quantir.runtime.errors import InputError, ModelError, UnsupportedError, explain
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Value
from quantir.runtime.ir.types import Shape

MICROSOFT = "com.microsoft"

Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]
Results: TypeAlias = Sequence[Value | None]
"""A node's outputs in order. None stands for one that the converter does not implement."""


class Subgraph(Protocol):
    """A graph attribute. Calling it converts its nodes into `b`, and gives its outputs."""

    @property
    def input_count(self) -> int: ...

    @property
    def input_shapes(self) -> list[Shape | None]:
        """As the file declares them, which may be wrong."""

    @property
    def output_shapes(self) -> list[Shape | None]: ...

    def __call__(self, b: Builder, inputs: Sequence[Value]) -> list[Value]: ...


@dataclass(frozen=True)
class Node:
    """Passed to a converter that has a keyword parameter named `node`."""

    version: int
    """The version of the operator's schema that the model's opset selects."""
    outputs: tuple[str, ...]
    opset: int = 0
    """The model's, for the standard operators."""
    op_type: str = ""

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


@cache  # not cached_property, whose lock in Python 3.11 a fork can inherit while it is held
def _signature(converter: "Converter") -> list[tuple[inspect.Parameter, tuple[Any, ...]]]:
    """The parameters after the builder, each with its annotation as the members of a union."""
    hints = typing.get_type_hints(converter.function)
    unions = {n for n in hints if typing.get_origin(hints[n]) in (UnionType, typing.Union)}
    types = {n: typing.get_args(hint) if n in unions else (hint,) for n, hint in hints.items()}
    parameters = list(inspect.signature(converter.function).parameters.values())[1:]
    return [(parameter, types.get(parameter.name, (Any, NoneType))) for parameter in parameters]


@cache
def _attribute_types(converter: "Converter") -> dict[str, Any]:
    return {
        parameter.name: types[0]
        for parameter, types in _signature(converter)
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.name != "node"
    }


@dataclass(frozen=True, eq=False)
class Converter:
    function: Callable[..., Value | Results]
    built_in: bool = False
    file: str = ""
    """Where it was registered, which need not be where the function is."""

    @property
    def attribute_types(self) -> dict[str, Any]:
        """The Python type of each attribute that the converter implements."""
        return _attribute_types(self)

    @property
    def takes_node(self) -> bool:
        return any(parameter.name == "node" for parameter, _ in _signature(self))

    def __call__(
        self, b: Builder, inputs: Sequence[Value | None], attributes: Mapping[str, Any], node: Node
    ) -> Results:
        remaining = list(inputs)
        arguments: list[Value | None] = []
        keywords = dict(attributes)
        for parameter, types in _signature(self):
            name = parameter.name
            if parameter.kind is not parameter.KEYWORD_ONLY:
                count = len(remaining) if parameter.kind is parameter.VAR_POSITIONAL else 1
                taken, remaining = (remaining or [None])[:count], remaining[count:]
                if None in taken and NoneType not in types:
                    raise ModelError(f"the required input '{name}' is missing")
                arguments += taken
            elif name == "node":
                keywords[name] = node
            elif name not in keywords and parameter.default is parameter.empty:
                raise ModelError(f"the required attribute '{name}' is missing")
        for position, extra in enumerate(remaining, len(arguments)):
            if extra is not None:
                raise UnsupportedError(f"input {position} ({extra.label}) is not supported")
        results = self.function(b, *arguments, **keywords)
        return [results] if isinstance(results, Value) else results


_converters: dict[tuple[str, str], dict[int, Converter]] = {}
_loading = threading.RLock()
_Function = TypeVar("_Function", bound=Callable[..., Value | Results])


def converter(
    op_type: str, *, versions: Sequence[int], domain: str = ""
) -> Callable[[_Function], _Function]:
    """Register a function as the converter of exactly these schema versions of an operator.

    The function takes a `Builder`, then the inputs by position (None where one is omitted), then
    the attributes by keyword. A node with an attribute that the signature lacks is refused.
    Outside the ONNX standard, a plugin's converter takes the place of a built-in one.
    """
    # The caller decides, since a plugin may register one of our functions under another name.
    caller = sys._getframe(1)
    built_in = caller.f_globals.get("__name__", "").startswith(f"{__package__}.")
    file = caller.f_code.co_filename

    def register(function: _Function) -> _Function:
        known = _converters.setdefault((domain, op_type), {})
        new = Converter(function, built_in, file)
        taken = sorted(known.keys() & set(versions))
        if any(known[v].built_in == built_in or onnx.defs.has(op_type, domain) for v in taken):
            raise ModelError(f"versions {taken} of {op_type} already have a converter")
        known.update({v: new for v in versions if not (built_in and v in taken)})
        return function

    return register


@cache
def _modules() -> dict[tuple[str, str], list[str]]:
    """By operator, those that convert it. `make converter-index` writes the file."""
    found: dict[tuple[str, str], list[str]] = {}
    for line in Path(__file__).with_name("index.txt").read_text("utf-8").splitlines():
        module, *names = line.split()
        for domain, _, op_type in (name.rpartition("::") for name in names):
            found.setdefault((domain, op_type), []).append(module)
    return found


@cache
def _import(module: str) -> None:
    importlib.import_module(f"{op_converters.__name__}.{module}")


@cache
def _import_families() -> None:
    for module in pkgutil.walk_packages(op_converters.__path__, f"{op_converters.__name__}."):
        importlib.import_module(module.name)


def _load(plugin: str, what: str) -> None:
    """Import a plugin. One that fails leaves none of its converters behind."""
    with _loading:
        _import_families()  # first, so that a clash is laid at the plugin's door
        before = {operator: dict(versions) for operator, versions in _converters.items()}
        try:
            import_plugin(plugin)
        except Exception as error:
            for operator in _converters.keys() - before.keys():
                del _converters[operator]
            _converters.update(before)
            raise InputError(f"cannot load {what} '{plugin}': {explain(error)}") from error


def load_plugin(plugin: str | os.PathLike[str]) -> None:
    """Register the converters of a .py file or an importable module. This runs its code."""
    _load(os.fspath(plugin), "the plugin")


@cache
def _load_installed_plugins() -> None:
    for module in installed_plugins():
        _load(module, "the installed plugin")


def all_converters() -> Mapping[tuple[str, str], Mapping[int, Converter]]:
    """Converters by (domain, operator), then by schema version."""
    _import_families()
    _load_installed_plugins()
    return _converters


def converters_of(domain: str, op_type: str) -> Mapping[int, Converter]:
    """By schema version. Importing all converters would take longer than loading a small model."""
    _load_installed_plugins()
    if modules := _modules().get((domain, op_type)):
        for module in modules:
            _import(module)
    else:  # a converter may be newer than the index
        _import_families()
    return _converters.get((domain, op_type), {})
