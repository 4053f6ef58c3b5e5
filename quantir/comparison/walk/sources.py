"""The ONNX model whose nodes are gone through, and the user's graph if that is what was given."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

import onnx.inliner

from quantir.comparison.walk.integer_only import is_lowered, notes_on
from quantir.exporter.export import export
from quantir.importer.files.loading import ModelFile, Source, read_model
from quantir.importer.input_shapes import Shapes
from quantir.importer.pipeline import import_as_written
from quantir.importer.snapshot import Snapshot
from quantir.lowering.arithmetic import FixedPoint
from quantir.lowering.lower import LoweredGraph, check_choices, lower_with
from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph
from quantir.runtime.ir.patterns import NoMatchError

_EXPORTED = (
    "The graph is not that of an ONNX model, so onnxruntime ran its export. That checks how it is"
    " computed, but not the passes that made it."
)


@dataclass(frozen=True)
class Subject:
    file: ModelFile
    written: Graph
    """The file's graph before any pass."""
    given: Graph | None = None
    """The graph that the verdict is about, if that is not the model itself."""
    notes: tuple[str, ...] = ()
    lowered: bool = False
    """Whether `given` is, so that its codes are the only right ones."""


class _OnHost(FixedPoint):
    """Leaves normalizations and the other forms in int32 in floats, as many chips do."""

    def from_fixed_point(self, *operands: object, **named: object) -> NoReturn:
        raise NoMatchError("the dump has the codes of float arithmetic")


def lowerings(
    subject: Subject, rounding: str, functions: str, inputs: Mapping[str, Array]
) -> list[Subject]:
    """Where open sizes keep a layer in floats, the form with a chip's fixed sizes comes first.

    Those with the forms in int32 left to a host come last.
    """
    source = subject.given or subject.written
    check_choices(rounding, functions)
    shapes = {name: x.shape for name, x in inputs.items()}
    graphs: list[LoweredGraph] = []
    for kind in FixedPoint, _OnHost:
        forms = [lower_with(kind(rounding, functions), source)]
        if forms[0].floats:
            fixed = lower_with(kind(rounding, functions), import_as_written(source, shapes))
            forms = [fixed] * (len(fixed.floats) < len(forms[0].floats)) + forms
        graphs += [x for x in forms if all(x.floats.keys() != y.floats.keys() for y in graphs)]
    return [
        replace(
            subject, given=graph, notes=(*subject.notes, *notes_on(graph, rounding)), lowered=True
        )
        for graph in graphs
    ]


def subject_of(source: Source | ModelFile | Graph, dumped: bool) -> Subject:
    if not isinstance(source, Graph):
        return _imported(read_model(source))
    graph = import_as_written(source)
    if isinstance(graph.source, Snapshot):
        model = _imported(graph.source.restore(), graph.source.shapes)
        # A dump may have any of the outputs, so each needs a node at which it is compared.
        complete = not dumped or model.written.tensors.keys() >= set(graph.output_names)
        if complete and _inputs(model.written) == _inputs(graph):
            return replace(model, given=graph, lowered=is_lowered(graph))
    try:
        file = read_model(export(graph, form="integer", fuse_qdq=False))
    except QuantirError as error:
        raise type(error)(f"a graph of no ONNX model is compared by its export: {error}") from error
    notes = () if dumped else (_EXPORTED,)
    return replace(_imported(file), given=graph, notes=notes, lowered=is_lowered(graph))


def _inputs(graph: Graph) -> dict[str, object]:
    return {value.name: value.dtype for value in graph.inputs}


def _imported(file: ModelFile, shapes: Shapes | None = None) -> Subject:
    """Local functions are inlined, so that their nodes are checked one by one too."""
    graph = import_as_written(file, shapes)  # first, since only this bounds the expansion
    if not file.proto.functions:
        return Subject(file, graph)
    try:
        inlined = replace(file, proto=onnx.inliner.inline_local_functions(file.proto))
    except (RuntimeError, onnx.checker.ValidationError):
        return Subject(file, graph)
    return Subject(inlined, import_as_written(inlined, shapes))
