"""A snapshot of the names, signatures and flags that the manual shows, so that no change is silent.

`make interface` rewrites it. A line that changes or goes needs an upgrade step in CHANGELOG.md.
"""

import argparse
import dataclasses
import enum
import inspect
import re
from pathlib import Path

import quantir
from quantir import backend, ir, legalizing, quantizer, testing
from quantir.cli.main import build_parser
from quantir.comparison.diagnosis.causes import Diagnosis, Example
from quantir.comparison.diagnosis.saturation import SaturatingLayer, Saturation
from quantir.comparison.differences import Difference
from quantir.comparison.results import Comparison, NodeComparison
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


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def described(name, item):
    if inspect.ismodule(item) or isinstance(item, ir.Rule | ir.Primitive | tuple):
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


def everything():
    for module in (quantir, backend, quantizer, ir, legalizing, testing):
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


ROOT = Path(__file__).parents[1]
SNAPSHOT = Path(__file__).with_name("public_interface.txt")


def interface():
    """The lines whose last name stands in the manual's code."""
    pages = "".join(
        page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    )
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", pages, re.DOTALL))
    shown = set(re.findall(r"\w+", code))
    for line in everything():
        name = re.match(r"[\w.]+", line)[0].rpartition(".")[2]
        if name in shown or (name.isupper() and name.lower() in shown):
            yield line


def test_the_snapshot_is_current():
    assert list(interface()) == SNAPSHOT.read_text("utf-8").splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in interface()), "utf-8")
