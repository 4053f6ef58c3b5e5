"""Pins the names, signatures and flags that stay supported.

No line of public_interface.txt may change or go. What gains a keyword, a field or a choice gets a
new line beside the old one.
"""

import argparse
import dataclasses
import enum
import inspect
import re
from pathlib import Path

import pytest

import quantir
from quantir import backend, ir, quantizer
from quantir.cli.main import build_parser
from quantir.comparison.diagnosis import Diagnosis, Example
from quantir.comparison.differences import Difference
from quantir.comparison.results import Comparison, NodeComparison
from quantir.comparison.saturation import SaturatingLayer, Saturation
from quantir.coverage.placement import PlacedNode, Placement
from quantir.coverage.report import Blocker, NodeReport, Report
from quantir.op_converters import registry
from quantir.runtime import primitives
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.graph import Graph, Op, Value
from quantir.runtime.ir.primitive import Primitive
from quantir.runtime.ir.types import TensorType
from quantir.session import ModelMetadata, NodeArg

RESULTS = [
    Blocker, Comparison, Diagnosis, Difference, Example, ModelMetadata, NodeArg, NodeComparison,
    NodeReport, PlacedNode, Placement, Report, SaturatingLayer, Saturation,
]  # fmt: skip
FOR_CONVERTERS = [
    Builder,
    Graph,
    Op,
    Primitive,
    TensorType,
    Value,
    registry.Node,
    registry.converter,
]


INTERNAL = (
    "quantir.ir.Pattern:",
    "Builder.record",
    *(f"quantir.ir.Uses.{name}" for name in ("add", "remove", "redirect")),
)


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def described(name, item):
    if inspect.ismodule(item):
        yield name
    elif not inspect.isclass(item):
        yield name + signature(item)
    elif issubclass(item, enum.Enum):
        yield f"{name}: {', '.join(item.__members__)}"
    elif issubclass(item, Exception):
        yield f"{name} < {item.__base__.__name__}"
    else:
        if dataclasses.is_dataclass(item):
            yield f"{name}: {', '.join(field.name for field in dataclasses.fields(item))}"
        elif item is not quantir.Model:  # only `load` makes one
            yield name + signature(item)
        for key, member in vars(item).items():
            if not key.startswith("_") and inspect.isfunction(getattr(member, "__func__", member)):
                yield f"{name}.{key}{signature(getattr(item, key))}"
            elif not key.startswith("_") and hasattr(member, "fget") | hasattr(member, "attrname"):
                yield f"{name}.{key}"


def interface():
    return (line for line in everything() if not line.startswith(INTERNAL))


def everything():
    for module in (quantir, backend, quantizer, ir):
        for name in module.__all__:
            if (item := getattr(module, name)) in FOR_CONVERTERS:  # described below
                yield f"{module.__name__}.{name}"
            else:
                yield from described(f"{module.__name__}.{name}", item)
    for item in RESULTS + FOR_CONVERTERS:
        yield from described(item.__name__, item)
    yield from (f"primitives.{name}" for name in sorted(vars(primitives)) if name[0].isupper())
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        for action in command._actions[1:]:
            choices = f" {{{','.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"quantir {name} {' '.join(action.option_strings) or action.metavar}{choices}"


PINNED = Path(__file__).with_name("public_interface.txt").read_text("utf-8").splitlines()


def parts(line):
    """What a line describes, the items that count by position, and the others."""
    head, items = re.fullmatch(r"(.*?)(?:(?:\(|: | \{)(.*?)[)}]?)?", line).groups("")
    ordered, _, keywords = items.partition("*, ")
    return head, re.findall(r"[^, ]+", ordered), set(re.findall(r"[^, ]+", keywords))


def still_holds(pinned, line):
    (head, ordered, keywords), (its_head, its_ordered, its_keywords) = parts(pinned), parts(line)
    added = {*its_ordered[len(ordered) :], *its_keywords} - keywords
    optional = "(" not in line or all("=" in item for item in added)
    kept = ordered == its_ordered[: len(ordered)] and keywords <= its_keywords
    return head == its_head and kept and optional


def test_the_whole_interface_is_pinned():
    assert [line for line in interface() if line not in PINNED] == []


def test_every_pinned_line_still_holds():
    lines = list(interface())
    outdated = [old for old in PINNED if old not in lines]
    assert [old for old in outdated if not any(still_holds(old, new) for new in lines)] == []


@pytest.mark.parametrize(
    ("line", "holds"),
    [
        ("f(a, b=1, *, c=2, d=3)", True),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=1, *, c=3)", False),
        ("f(b=1, a, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_only_optional_additions_keep_a_line(line, holds):
    assert still_holds("f(a, b=1, *, c=2)", line) == holds
