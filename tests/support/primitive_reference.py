"""Writes docs/primitives.md: `python -m tests.support.primitive_reference`.

Types come from trying each type rule, and decompositions from applying them. The attributes and
shapes for both are those of the operations in the fuzzer's corpus.
"""

import dataclasses
import enum
import inspect
import math
import re
import textwrap
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import onnx

import quantir
from quantir import ir
from quantir.ir import primitives as p
from quantir.runtime.ir import dtypes
from quantir.runtime.ir.primitive import PRIMITIVES
from quantir.runtime.primitives import containers
from tests.support import fuzz_corpus

PAGE = Path(__file__).parents[2] / "docs" / "primitives.md"

INTRODUCTION = """\
# Primitives

<!-- Generated from the primitives' records by `make primitives`. Do not edit. -->

Every operation of the IR is a primitive: `quantir.ir.primitives.ADD` and so on.
[Writing a pass](writing-a-pass.md) shows how to match them.

## The core

A back end that has these {count} runs any model, since `ir.decompose(graph, exact=False)` says all
the others in them. In a signature, `[x]` may be left off, `*x` is any number of operands, and the
attributes follow the semicolon. Elementwise operands broadcast as in numpy.
"""
HOST = "Sequences and optionals hold tensors and compute nothing. They are left to the host:"
APPROXIMATIONS = """\
These have no exact form in other primitives. With `exact=False` an approximation replaces them,
whose error in float32 is at most the share given. That is a share of the result for an elementwise
primitive, and otherwise of the largest result. `atan` and `dft` are in the core and stay, but a
back end that lacks them can ask for theirs with `b.decompose(op, exact=False)` in a rule.

A model that quantizes its activations can turn one last bit into another code, and later layers may
amplify that. [`compare`](comparing.md#an-ir-graph) judges such a graph node by node.
"""
NOTATION = """\
In a formula, `round` takes ties to even, `saturate` limits to the result's type, and `fma`
multiplies and adds with one rounding. [Arithmetic](arithmetic.md#blocks) explains `blocks`, and
[Writing a pass](writing-a-pass.md#facts) the traits and the other facts.

The types are those that each type rule accepts, found by trying them all. Operands that are listed
together have one type, and some values of an attribute may allow fewer. A decomposition lists
all that it emits for the test suite's models. One operation usually needs fewer, and symbolic sizes
may add shape arithmetic.
"""


def _element_types():
    for code in onnx.TensorProto.DataType.values():
        with suppress(quantir.QuantirError):
            yield dtypes.from_onnx(code)


TYPES = sorted(_element_types(), key=lambda t: (dtypes.is_float(t), dtypes.bit_width(t), t.name))
FAMILIES = {
    "integer": [t for t in TYPES if t.kind in "iu"],
    "narrow integer": [t for t in TYPES if dtypes.is_integer(t) and t.kind not in "iu"],
    "float": list(dtypes.FLOAT_TYPES),
    "float8 code": [t for t in TYPES if t.name.startswith("float8") and t != dtypes.FLOAT8_E8M0],
    "narrow float": [t for t in TYPES if dtypes.is_float(t) and dtypes.bit_width(t) < 8],
}


def built_in():
    found = (each for (module, _), each in PRIMITIVES.items() if module.startswith(p.__name__))
    return sorted(found, key=str)


@cache
def examples():
    found = defaultdict(list)
    for model, _ in fuzz_corpus.every_primitive():
        with suppress(quantir.UnsupportedError):
            for op in quantir.from_onnx(model).walk():
                found[op.primitive].append(op)
    return found


class _UndecidedError(Exception):
    """A type rule has asked for the type of this operand."""


class _Probe(ir.Value):
    """An operand whose type is chosen only when the rule asks for it.

    Its rank is unknown, unless it is `like` a real one.
    """

    contents = None

    def __init__(self, name, chosen, like):
        self.name, self.chosen, self.like = name, chosen, like

    shape = property(lambda self: self.like and self.like.shape)
    constant = property(lambda self: self.like and self.like.constant)

    @property
    def type(self):
        if self.name not in self.chosen:
            raise _UndecidedError(self.name)
        return ir.TensorType(self.chosen[self.name], self.shape)


def accepted_types(primitive, attributes, like=None):
    """Each choice of types that the rule accepts, with the results' types.

    A refusal rules out every choice for the operands not yet asked about, so few are tried.
    """
    names = [name + n for name in primitive.operands for n in (["", "'"] if "*" in name else [""])]
    pending = [{"dtype": each} for each in TYPES] if "dtype" in attributes else [{}]
    while pending:
        chosen = pending.pop()
        given = {key: chosen[key] if key == "dtype" else each for key, each in attributes.items()}
        try:
            probes = (_Probe(name, chosen, like and like.get(name)) for name in names)
            results = primitive.result_types(*probes, **given)
        except _UndecidedError as operand:
            pending += [{**chosen, str(operand): each} for each in TYPES]
        except (quantir.ModelError, quantir.UnsupportedError):
            pass
        else:
            yield chosen, [result.dtype for result in results]


def _listed(types):
    if len(types) == len(TYPES):
        return "any"
    whole = [name for name, family in FAMILIES.items() if types >= set(family)]
    named = {each for name in whole for each in FAMILIES[name]}
    return ", ".join([*(each.name for each in TYPES if each in types - named), *whole])


def type_lines(primitive, attributes, operands=None):
    """`operands` are for a rule that needs sizes or constants."""
    tried = (list(accepted_types(primitive, attributes, like)) for like in (None, operands))
    choices, results = zip(*next(filter(None, tried)), strict=True)
    groups = defaultdict(list)  # by their types in every choice
    for name in [*primitive.operands, *["dtype"] * ("dtype" in attributes)]:
        groups[tuple(chosen.get(name) for chosen in choices)].append(f"`{name}`")
    for column, names in groups.items():
        yield f"{', '.join(names)}: {'any' if column[0] is None else _listed(set(column))}"
    combinations = set(zip(*groups, strict=True))
    if len(combinations) < math.prod(len(set(column)) for column in groups):
        yield "Not every combination is accepted"
    made = [
        _listed(set(column)) if len(set(column)) == 1 else f"the type of {groups[column][0]}"
        for column in zip(*results, strict=True)
    ]
    yield f"Result{'s' * (len(made) > 1)}: {', '.join(made)}"


def _attributes(primitive):
    return {name: each.annotation for name, each in primitive.attributes.items()}


def _annotation(kind):
    text = re.sub(r"(\w+\.)+(?=\w)", "", inspect.formatannotation(kind))
    return "Blocks" if kind == p.Blocks else text.replace("dtype[Any]", "dtype")


def _signature(primitive):
    parameters = inspect.signature(primitive.infer).parameters
    optional = [name for name, each in parameters.items() if each.default is None]
    operands = ", ".join(f"[{name}]" if name in optional else name for name in primitive.operands)
    attributes = ", ".join(f"{k}: {_annotation(v)}" for k, v in _attributes(primitive).items())
    return f"{primitive}({'; '.join(filter(None, [operands, attributes]))})"


def _links(primitives):
    return ", ".join(f"[{each}](#{each})" for each in sorted(primitives, key=str))


def _examples_of(primitive):
    assert examples()[primitive], f"{primitive} needs a model in tests/support/fuzz_corpus.py"
    return examples()[primitive]


def _form(primitive):
    if primitive in p.CORE | p.HOST:
        return "Core" if primitive in p.CORE else "The host's"
    if primitive is p.REGION:
        return "Its body takes its place if `exact=False`"
    b = ir.Builder()
    for op in _examples_of(primitive):
        fed = tuple(ir.Value(value.type) for value in op.inputs)  # or much would be folded away
        for operands in (op.inputs, fed):
            b.decompose(dataclasses.replace(op, inputs=operands), exact=False)
    verb = "Is approximated by" if primitive.approximate else "Decomposes into"
    return f"{verb} {_links({op.primitive for op in b.ops}) or 'its first operand'}"


def _facts(primitive):
    base = [primitive.base] * (primitive.base is not primitive)
    carried = () if callable(primitive.carries) else primitive.carries
    found = {
        "Traits": ", ".join(trait.name for trait in primitive.traits),
        "Base": _links(base),
        "Carries": ", ".join(f"`{name}`" for name in carried),
        "Axes": ", ".join(f"`{name}`" for name in primitive.axes),
        "Accuracy": primitive.accuracy.name,
    }
    return ". ".join(f"{name}: {text}" for name, text in found.items() if text)


def _wrapped(text, first=""):
    """Lines never break inside code, where a leading + or * would begin a list."""
    text = re.sub(r"`[^`]*`", lambda code: code[0].replace(" ", "\0"), text)
    options = {"initial_indent": first, "subsequent_indent": " " * len(first)}
    filled = textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False, **options)
    return filled.replace("\0", " ")


def _section(primitive):
    kinds = _attributes(primitive)
    if ir.Graph in kinds.values():
        facts = ["The types follow from the nested graphs"]
    elif primitive in vars(containers).values():
        facts = ["The tensors may have any type"]
    elif kinds:
        fullest = max(_examples_of(primitive), key=lambda op: len(op.inputs))
        facts = list(type_lines(primitive, fullest.attributes, fullest.operands))
    else:
        facts = list(type_lines(primitive, {}))
    items = "\n".join(
        _wrapped(fact, "- ") for fact in [*facts, _facts(primitive), _form(primitive)]
    )
    return (
        f"### {primitive}\n\n`{_signature(primitive)}`\n\n{_wrapped(primitive.meaning)}\n\n{items}"
    )


def _table(heading, rows):
    return "\n".join([f"| {heading} |", "|---|---|", *(f"| {a} | {b} |" for a, b in rows)])


def _attribute_types():
    kinds = {kind for each in built_in() for kind in _attributes(each).values()} | {p.AutoPad}
    for kind in sorted(kinds - {ir.Graph}, key=_annotation):
        if isinstance(kind, enum.EnumType):
            yield f"`{kind.__name__}`", f"One of {', '.join(kind.__members__)}"
        elif dataclasses.is_dataclass(kind):
            yield f"`{kind.__name__}`", ", ".join(f"`{f.name}`" for f in dataclasses.fields(kind))


def _summary(primitive):
    """Its name as a link, and its operands and attributes without their types."""
    return _links(
        [primitive]
    ), f"`{re.sub(r': [^:]*?(?=, [a-z_]+:|.$)', '', _signature(primitive))}`"


def render():
    plain = {each for each in p.CORE if each in p.ELEMENTWISE and not each.attributes}
    approximated = [each for each in built_in() if each.approximate and each is not p.REGION]
    composite = set(built_in()) - p.CORE - p.HOST - {*approximated, p.REGION}
    families = ((name, ", ".join(map(str, family))) for name, family in FAMILIES.items())
    parts = [
        INTRODUCTION.format(count=len(p.CORE)).rstrip(),
        _wrapped(f"Elementwise: {_links(plain)}."),
        _table("Primitive | Signature", map(_summary, sorted(p.CORE - plain, key=str))),
        _wrapped(f"{HOST} {_links(p.HOST)}."),
        "## The others",
        _wrapped(
            f"These decompose exactly, but for the order of a float sum: {_links(composite)}."
        ),
        APPROXIMATIONS.rstrip(),
        _table("Primitive | Error", ((_links([x]), f"{x.error:.0e}") for x in approximated)),
        "A [region](#region) is what `ir.partition` hands to a back end.",
        "## Reference",
        NOTATION.rstrip(),
        _table("Family of types | Members", families),
        _table("Type of attribute | Values or fields", _attribute_types()),
        *map(_section, built_in()),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
