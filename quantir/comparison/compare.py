"""`quantir.compare`: node by node, end to end, and against saturation and the float original."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from quantir.comparison.baselines.baseline import Dump, ExactRuntime
from quantir.comparison.baselines.conventions import recast
from quantir.comparison.diagnosis.float_original import quantization_errors
from quantir.comparison.diagnosis.saturation import Saturation, diagnose
from quantir.comparison.differences import Difference, is_equal, measure
from quantir.comparison.results import Comparison, Evidence, Status
from quantir.comparison.walk.containers import with_containers
from quantir.comparison.walk.layers import judged_layers
from quantir.comparison.walk.node_checks import Checking, NodeChecker
from quantir.comparison.walk.sources import Subject, lowerings, subject_of
from quantir.data.feeds import checked_inputs
from quantir.importer.defaults import with_fed_initializers
from quantir.importer.files.loading import ModelFile, Source, read_model
from quantir.importer.pipeline import optimize
from quantir.model import Model, load
from quantir.runtime.engine import Engine
from quantir.runtime.errors import InputError
from quantir.runtime.ir.dtypes import Array
from quantir.runtime.ir.graph import Graph
from quantir.runtime.limits import Limits, enforcing
from quantir.runtime.passes.dead_code import remove_dead_code


def compare(
    source: Source | ModelFile | Graph,
    inputs: Mapping[str, ArrayLike | None],
    *,
    against: Mapping[str, ArrayLike] | None = None,
    rounding: str | None = None,
    functions: str = "tables",
    strict: bool = False,
    float_model: Source | None = None,
    save_case: str | os.PathLike[str] | None = None,
    kernels: str = "auto",
    threads: int | None = None,
    fuse_qdq: bool = True,
    limits: Limits | None = None,
    round_halves: bool = True,
) -> Comparison:
    """Compare each node with onnxruntime made exact, giving both sides the same inputs.

    An IR graph is held against the model that it came from, tensor by tensor.

    `against` takes onnxruntime's place with tensors from elsewhere, by ONNX name. With a
    `rounding`, those are held to the codes of `lower`, with its `functions`. `strict` passes only
    if every layer was judged. `float_model` adds each layer's quantization error. `save_case` names
    a new folder for the first node that differs, as a model with test data. The other options are
    those of `load`.
    """
    if rounding is not None and against is None:
        raise InputError(
            "onnxruntime rescales in float32, so a rounding can only be compared with a dump:"
            " give one with against= (--against), or leave the rounding out"
        )
    if rounding is None and functions != "tables":
        raise InputError("functions= (--functions) only applies to a rounding")
    engine = Engine(kernels, threads, limits, round_halves)
    with enforcing(engine.limits), threadpool_limits(threads, "blas"):
        if not isinstance(source, Graph) and isinstance(inputs, Mapping):
            source = with_fed_initializers(read_model(source), inputs)
        subject = subject_of(source, dumped=against is not None)
        graph = subject.given or subject.written
        names = [value.name for value in graph.inputs]
        arrays = dict(zip(names, checked_inputs(graph, inputs), strict=True))
        written = subject.written
        if isinstance(against, Mapping):
            against = with_containers(against, written)
        baseline = ExactRuntime(written) if against is None else Dump(against)
        original = None
        if float_model is not None:
            original = load(float_model, kernels=kernels, threads=threads, limits=limits), inputs

        def run(subject: Subject, save_case: str | os.PathLike[str] | None) -> Comparison:
            checking = Checking(baseline, engine, fuse_qdq, save_case)
            return _compare(subject, arrays, checking, original, strict)

        subjects = (
            [subject] if rounding is None else lowerings(subject, rounding, functions, arrays)
        )
        faults = {}
        for place, each in enumerate(subjects if subjects[1:] else ()):
            if _leaves_no_doubt(result := run(each, None)):
                return result
            faults[place] = result.counts[Status.MISMATCH]
        # A faulty chip is held to the form that it is nearest to. No other may pass it.
        nearest = min((n for n in faults if faults[n] or not n), key=faults.__getitem__, default=0)
        return run(subjects[nearest], save_case)


def _leaves_no_doubt(result: Comparison) -> bool:
    """Whether the dump has the very codes of this form, by its definitions or by its kernels."""
    moved = (node for node in result.nodes if node.difference and node.difference.steps)
    decided = not (result.first_mismatch or any(node.undecided for node in result.nodes))
    return decided and all(node.drift and not node.drift.differing for node in moved)


def _compare(
    subject: Subject,
    inputs: Mapping[str, Array],
    checking: Checking,
    original: tuple[Model, Mapping[str, ArrayLike | None]] | None,
    strict: bool,
) -> Comparison:
    """`original` is the float model, with the inputs as the user gave them."""
    written, graph, baseline = subject.written, subject.given or subject.written, checking.baseline
    checker, dumped = NodeChecker(subject, inputs, checking), isinstance(baseline, Dump)
    for name, array in inputs.items():
        checker.nans.record(f"the input '{name}'", {name: array})
    model = checker.model
    errors: dict[str, Difference] = {}
    if original is not None:
        described = written if subject.lowered else graph  # which still states the scales
        errors = quantization_errors(described, model, *original)
    notes = []
    unknown = objections = tuple[str, ...]()
    if isinstance(baseline, Dump):
        unknown = tuple(name for name in baseline.arrays if name not in checker.forms.known_names)
        objections = (_misnamed(unknown, checker.forms.tensor_names),) if unknown else ()
        notes = _notes_on_dump(baseline, checker, inputs, subject.lowered, objections)
    notes += subject.notes
    nodes = tuple(
        replace(node, quantization_error=next(filter(None, map(errors.get, node.outputs)), None))
        for node in checker.check_all()
    )
    saturation = Saturation()
    if not checker.free_run.error:
        nodes += tuple(checker.check_tapes())
    if (failure := checker.free_run.error) is not None:
        if not any(node.status is Status.MISMATCH for node in nodes):
            raise failure
        skipped = "" if dumped else ", so saturation was not examined"
        notes.append(f"The end-to-end run failed{skipped}: {failure}")
    elif not dumped:
        as_loaded = checking.fuse_qdq and subject.given is None
        fused = model.graph if as_loaded else remove_dead_code(optimize(written).graph)
        saturation = diagnose(fused, inputs)
    drift = tuple(checker.drift[name] for name in graph.output_names if name in checker.drift)
    origin = checker.nans.first_shared(graph.output_names)
    layers = judged_layers(checker.visits, written, graph.output_names)
    found = nodes, drift, saturation, tuple(notes), origin, dumped, layers, unknown
    result = Comparison(baseline.name, model.kernels, *found)
    return replace(result, objections=(*objections, *_objections(result, strict)))


def _objections(result: Comparison, strict: bool) -> Iterator[str]:
    if undecided := [node for node in result.nodes if node.undecided]:
        first = undecided[0]
        yield (
            f"the difference in {len(undecided)} of the nodes could not be judged, first in"
            f" '{first.name}': {first.format_difference(first.difference)}; {first.note}"
        )
    unjudged = [name for name, evidence in result.layers if evidence is not Evidence.JUDGED]
    if result.counts[Status.UNCHECKED] == len(result.nodes):
        yield "no node could be checked"
    elif {Evidence.JUDGED, Evidence.SUMS}.isdisjoint(evidence for _, evidence in result.layers):
        yield "no layer was judged"
    elif strict and unjudged:
        yield f"a strict comparison demands every layer, and '{unjudged[0]}' was not judged"


def _misnamed(unknown: tuple[str, ...], tensors: set[str]) -> str:
    def with_nearest(name: str) -> str:
        (nearest,) = difflib.get_close_matches(str(name), tensors, 1, cutoff=0)
        return f"{name!r} (the nearest is {nearest!r})"

    listed = ", ".join(map(with_nearest, unknown[:3])) + ", ..." * (len(unknown) > 3)
    return f"the model has no tensor for {len(unknown)} of the dump's names: {listed}"


def _notes_on_dump(
    dump: Dump,
    checker: NodeChecker,
    inputs: Mapping[str, Array],
    lowered: bool,
    objections: tuple[str, ...],
) -> list[str]:
    """Refuses a dump of another model, or of other inputs."""
    tensors = checker.forms.tensor_names
    if (tensors - inputs.keys() - checker.forms.constants).isdisjoint(dump.arrays):
        examples = ", ".join(repr(info.name) for info in checker.model.outputs[:3])
        reason = f"the dump has none of the model's tensors, such as {examples}"
        raise InputError("; ".join((reason, *objections)))
    for name in filter(dump.arrays.__contains__, inputs):
        ours, theirs = inputs[name], dump.like(name, inputs[name])
        if not (is_equal(ours, theirs) or is_equal(ours, recast(theirs, ours, transposed=True))):
            difference = measure(name, ours, theirs)
            raise InputError(f"the dump was made from another input '{name}': {difference}")
    others = [name for name in dump.arrays if name not in tensors]
    notes = list(dump.storage.notes())
    if not lowered and any(str(name).endswith(":multiplier") for name in others):
        notes.append("The dump has integer multipliers, so it may need rounding= (--rounding).")
    if gone := [name for name in others if name in checker.forms.known_names]:
        notes.append(
            f"The graph has done away with {len(gone)} of the dumped tensors, such as {gone[0]!r}."
        )
    return notes
