"""The passes of `lower` in their order, and what it tells about their result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial

import numpy as np

from quantir.importer.files.loading import ModelFile, Source
from quantir.importer.input_shapes import Shapes
from quantir.importer.pipeline import import_as_written, import_passes
from quantir.lowering import moves, pairs, rows, signs, transposed, unfusing
from quantir.lowering.arithmetic import FixedPoint
from quantir.lowering.codes import MOST_STEPS
from quantir.lowering.edges import Edge, cut_edges
from quantir.lowering.functions import (
    cast_as_dequantize,
    cast_codes,
    clamp_wide_integers,
    compare_codes,
    compare_with_array,
)
from quantir.lowering.layout import (
    CHANNELS_FIRST,
    image_edges,
    put_channels_last,
    reshape_where_possible,
)
from quantir.lowering.overflows import saturate_rescales
from quantir.runtime import primitives as p
from quantir.runtime.errors import InputError
from quantir.runtime.ir.builder import Builder
from quantir.runtime.ir.dtypes import FLOAT32, is_float
from quantir.runtime.ir.graph import Graph, Op, Origin, Value
from quantir.runtime.ir.patterns import Match, Pattern, constant, rule
from quantir.runtime.ir.primitive import Trait
from quantir.runtime.ir.rewriting import Missed, Rewrite
from quantir.runtime.ir.uses import Uses
from quantir.runtime.ir.verifier import verify
from quantir.runtime.limits import Limits, enforcing
from quantir.runtime.passes.dead_code import remove_dead_code
from quantir.runtime.passes.driver import Pass, applying, run_passes
from quantir.runtime.passes.folding import fold_constants
from quantir.runtime.passes.qdq.halves import widen_groups
from quantir.runtime.passes.qdq.operands import EITHER_WIDTH
from quantir.runtime.passes.subexpressions import share_common_subexpressions
from quantir.runtime.primitives.fixed_point.rescaling import ROUNDINGS

LAYOUTS = ("nchw", "nhwc")
IO_CHOICES = ("original", "int8")
FUNCTIONS = ("tables", "builtin")
NO_RULE = "it is not between a dequantize and a quantize with stored scales"


@dataclass(frozen=True, eq=False, repr=False)
class LoweredGraph(Graph):
    """A graph, with a sentence for each node that did not become plain integer arithmetic."""

    floats: Mapping[Origin, str] = field(default_factory=dict)
    """Why it computes in floats."""
    overflows: Mapping[Origin, str] = field(default_factory=dict)
    """How far its sums can go, if they wrap at 32 bits in the model itself."""
    images: frozenset[str] = frozenset()
    """The inputs and outputs that are images with their channels first."""
    edges: Mapping[str, Edge] = field(default_factory=dict)
    """How each input and output differs from the model's."""


def lower(
    source: Source | ModelFile | Graph,
    *,
    rounding: str = "double",
    layout: str = "nchw",
    io: str = "original",
    functions: str = "tables",
    shapes: Shapes | None = None,
    limits: Limits | None = None,
) -> LoweredGraph:
    """The model in int8 and int16, with integer multipliers, shifts and tables for its floats.

    `rounding` is "double" as in TFLite Micro and CMSIS-NN, or "single" as in TOSA. With
    `layout="nhwc"` the channels come last. The inputs and outputs stay as the model has them, or
    with `io="int8"` are their codes, in that layout. With `functions="builtin"`, the functions that
    TFLite has operators for give those operators' codes.
    """
    check_choices(rounding, functions, layout, io)
    with enforcing(limits):
        graph = import_as_written(getattr(source, "written", None) or source, shapes)
        return lower_with(FixedPoint(rounding, functions), graph, layout, io)


def check_choices(
    rounding: str, functions: str, layout: str = LAYOUTS[0], io: str = IO_CHOICES[0]
) -> None:
    for name, value, choices in (
        ("rounding", rounding, ROUNDINGS),
        ("layout", layout, LAYOUTS),
        ("io", io, IO_CHOICES),
        ("functions", functions, FUNCTIONS),
    ):
        if value not in choices:
            raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


@np.errstate(all="ignore")
def lower_with(
    arithmetic: FixedPoint, graph: Graph, layout: str = LAYOUTS[0], io: str = IO_CHOICES[0]
) -> LoweredGraph:
    rounding = arithmetic.rounding
    reasons: dict[Origin | None, str] = {}
    unfused: dict[Origin, str] = {}
    overflowing: dict[Origin | None, str] = {}
    if any(
        op.attributes["scales"] and op.attributes["rounding"] != rounding
        for op in graph.walk()
        if op.primitive is p.RESCALE
    ):
        raise InputError(f"the graph is already lowered, and not with {rounding} rounding")
    given = {value for op in graph.ops for value in op.outputs}
    passes = _to_integers(arithmetic, given, reasons.setdefault, unfused, overflowing)
    graph = run_passes(graph, passes)
    images = graph.images if isinstance(graph, LoweredGraph) else image_edges(graph)
    turning = _to_channels_last(given) if layout == "nhwc" else []
    graph = run_passes(graph, [*turning, share_common_subexpressions, remove_dead_code])
    edges = _edges(graph)
    if io == "int8":
        turned = images if layout == "nhwc" else frozenset()
        graph, edges = cut_edges(graph, turned, edges)
        images -= turned
    verify(graph)
    return LoweredGraph(
        **{each.name: getattr(graph, each.name) for each in fields(Graph) if each.init},
        floats=_floats(graph, dict([*unfused.items(), *reasons.items()])),
        overflows={origin or Origin("graph"): text for origin, text in overflowing.items()},
        images=images,
        edges=edges,
    )


def _edges(graph: Graph) -> dict[str, Edge]:
    known = graph.edges if isinstance(graph, LoweredGraph) else {}
    names = *(value.name for value in graph.inputs), *graph.output_names
    return {name: known.get(name, Edge()) for name in names}


def _to_integers(
    arithmetic: FixedPoint,
    given: set[Value],
    missed: Missed,
    unfused: dict[Origin, str],
    overflowing: dict[Origin | None, str],
) -> list[Pass]:
    def step(*rules: Rewrite) -> list[Pass]:
        return [applying(*rules, missed=missed), remove_dead_code]

    signed = [applying(signs.make_signed), _named_inside(signs.UNSIGNED, given)]
    ties = [_round_ties_away] * (arithmetic.rounding == "double")
    return [
        *(fold_constants, widen_groups(missed), share_common_subexpressions, remove_dead_code),
        *step(transposed.as_convolution, transposed.crop_by_padding_less),
        *step(moves.assign_by_gathering, cast_as_dequantize),
        *(moves.dequantize_late, moves.quantize_early, remove_dead_code),
        *step(rows.join_normalization, clamp_wide_integers),
        *(*import_passes(unfused, MOST_STEPS), remove_dead_code),
        *step(unfusing.unfuse),
        *(*signed, remove_dead_code),
        applying(*arithmetic.rules, missed=missed),
        *signed,
        *step(
            compare_codes,
            compare_with_array,
            cast_codes,
            pairs.compare,
            _wide_layer_in_floats,
            *ties,
        ),
        saturate_rescales(overflowing),
        applying(moves.trim_window),
    ]


def _to_channels_last(given: set[Value]) -> list[Pass]:
    return [
        *(put_channels_last, _named_inside(CHANNELS_FIRST, given)),
        *(applying(signs.make_signed), _named_inside(signs.UNSIGNED, given), remove_dead_code),
        reshape_where_possible,
    ]


@rule(p.REQUANTIZE("sums"))
def _wide_layer_in_floats(b: Builder, match: Match) -> tuple[Value, ...] | None:
    """One that has no integer form. Back ends know `requantize` only for 8 bits."""
    is_wide = match["sums"].dtype.itemsize > 4 or match.root.output.dtype.itemsize > 1
    return b.decompose(match.root) if is_wide else None


@rule(p.QUANTIZE("x", constant(), constant()))
def _round_ties_away(b: Builder, match: Match) -> Value | None:
    op = match.root
    if match["x"].dtype != FLOAT32 or op.output.dtype not in EITHER_WIDTH:
        return None
    return b.emit(p.QUANTIZE_AWAY, *op.inputs, blocks=op.attributes["blocks"])


def _named_inside(wrapper: Pattern, given: set[Value]) -> Pass:
    return partial(_name_inside, wrapper, given)


def _name_inside(wrapper: Pattern, given: set[Value], graph: Graph) -> Graph:
    """Give each name but the outputs' to the value that its tensor is only another form of."""
    uses, tensors = Uses(graph), dict(graph.tensors)
    for name in tensors.keys() - graph.output_names:
        tensors[name] = inner = wrapper.trace(tensors[name], uses, 1)[0]
        if not inner.name and inner not in given:
            inner.name = name
    stored = {v.name: v for op in graph.ops for v in op.inputs if v.constant is not None}
    tensors |= {
        name: value for name, value in stored.items() if name in tensors.keys() - graph.output_names
    }
    return replace(graph, tensors=tensors)


def _floats(graph: Graph, reasons: Mapping[Origin | None, str]) -> dict[Origin, str]:
    quantizers = p.QUANTIZE, p.QUANTIZE_AWAY
    widened = {op.inputs[0] for op in graph.walk() if op.primitive in quantizers} - set(
        graph.outputs
    )
    widened -= {x for op in graph.walk() if op.primitive not in quantizers for x in op.inputs}

    def computes_in_floats(op: Op) -> bool:
        if op.primitive is p.CAST and op.output in widened:
            return not is_float(op["x"].dtype)  # QuantizeLinear widens a float16 input first
        converts = op.primitive in (*quantizers, p.DEQUANTIZE, p.SHAPE)
        values = (*op.inputs, *op.outputs)
        moves = Trait.MOVES in op.primitive.traits
        return not (converts or moves or op.subgraphs()) and any(is_float(v.dtype) for v in values)

    found = {}
    for op in filter(computes_in_floats, graph.walk()):
        found[op.origin or Origin(op.primitive.name)] = reasons.get(op.origin, NO_RULE)
    return found
