"""Find the first node at which quantir and onnxruntime, or your own runtime, part company."""

import argparse
import json
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

from quantir.cli.columns import print_columns
from quantir.cli.inputs import add_engine_arguments, add_input_arguments, gather_inputs
from quantir.cli.lowering import add_functions_argument
from quantir.cli.options import add_model_arguments, limits_of
from quantir.comparison.baselines.conventions import dumped_inputs
from quantir.comparison.compare import compare
from quantir.comparison.diagnosis.saturation import REMEDY, Saturation
from quantir.comparison.differences import Difference
from quantir.comparison.page import render_page
from quantir.comparison.results import Comparison, NodeComparison, Status
from quantir.data.array_files import read_arrays
from quantir.data.files import atomic_write
from quantir.importer.defaults import overridable_names
from quantir.importer.files.loading import read_model
from quantir.importer.pipeline import import_as_written
from quantir.lowering.lower import FUNCTIONS
from quantir.runtime.errors import QuantirError
from quantir.runtime.ir.printer import printable
from quantir.runtime.limits import enforcing
from quantir.runtime.primitives.fixed_point.rescaling import ROUNDINGS

_LISTED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument(
        "--against", metavar="FILE.npz", help="compare with these tensors instead of onnxruntime"
    )
    parser.add_argument(
        "--rounding", choices=ROUNDINGS, help="hold the dump to the codes of integer-only hardware"
    )
    add_functions_argument(parser, "with --rounding")
    parser.add_argument("--strict", action="store_true", help="pass only if every layer is judged")
    parser.add_argument(
        "--float",
        dest="float_model",
        metavar="MODEL",
        help="show each layer's quantization error against this float original",
    )
    parser.add_argument(
        "--save-case", metavar="FOLDER", help="write the first differing node as a model with data"
    )
    parser.add_argument("--html", metavar="FILE", help="write a page with a plot and the table")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the whole result as JSON")
    form.add_argument("--all", action="store_true", help="list every node")
    add_engine_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    with enforcing(limits := limits_of(arguments)):
        file = read_model(arguments.model)
        graph = import_as_written(file)
        against = None
        if arguments.against is not None:
            outputs = {name: graph.tensors[name].dtype for name in graph.output_names}
            against = read_arrays(arguments.against, outputs, role="output")
        stored = {name: graph.tensors[name].dtype for name in overridable_names(file)}
        inputs = gather_inputs(arguments, graph, dumped_inputs(against or {}, graph), stored)
    result = compare(
        file,
        inputs,
        against=against,
        rounding=arguments.rounding,
        functions=arguments.functions or FUNCTIONS[0],
        strict=arguments.strict,
        float_model=arguments.float_model,
        save_case=arguments.save_case,
        kernels=arguments.kernels,
        threads=arguments.threads,
        fuse_qdq=arguments.fuse_qdq,
        round_halves=arguments.round_halves,
        limits=limits,
    )
    differs = result.first_mismatch is not None
    if arguments.html is not None:
        paths = filter(None, (arguments.model, arguments.against))
        title = " against ".join(Path(os.path.abspath(path)).name for path in paths)
        with atomic_write(arguments.html) as page:
            page.write(render_page(result, title).encode())
    if arguments.json:
        print(json.dumps(result.to_json(), indent=2))
    else:
        _print_report(result, arguments.all)
        if arguments.save_case is not None:
            saved = differs and Path(arguments.save_case, "model.onnx").exists()
            _print_paragraph("Saved that node as a case." if saved else "No case was saved.")
    if not (differs or result.ok):
        raise QuantirError("; ".join(result.objections))
    return int(differs)


def _print_paragraph(text: str) -> None:
    print(textwrap.fill(printable(text), 100, break_long_words=False, break_on_hyphens=False))


def _print_report(result: Comparison, everything: bool) -> None:
    if result.dumped:
        _print_verdict(result)
        print()
    _print_tables(result, everything)
    if not result.dumped:
        _print_saturation(result.saturation, everything)
        _print_verdict(result)


def _print_verdict(result: Comparison) -> None:
    _print_paragraph(f"{result} Kernels: {result.kernels}.")
    if (first := result.first_mismatch) and first.diagnosis:
        _print_paragraph(f"Diagnosis: {first.diagnosis}")
    for note in result.notes:
        _print_paragraph(note)


def _print_tables(result: Comparison, everything: bool) -> None:
    if nodes := result.nodes if everything else _notable(result):
        _print_nodes(nodes, len(result.nodes) - len(nodes))
    if layers := [node for node in result.nodes if node.quantization_error]:
        rows = ((x.format_difference(x.quantization_error), x.operator, x.name) for x in layers)
        print_columns(("against the float model", "operator", "node"), rows)
        print()
    if result.outputs:
        _print_outputs("drift end to end", result.outputs, everything)


def _notable(result: Comparison) -> list[NodeComparison]:
    """The first mismatches, the first unchecked nodes, and the furthest of the close ones."""
    chosen: set[int] = set()
    for status in (Status.MISMATCH, Status.UNCHECKED, Status.CLOSE):
        nodes = [node for node in result.nodes if node.status is status]
        if status is Status.UNCHECKED:
            nodes.sort(key=lambda node: not node.undecided)
        if status is Status.CLOSE:
            nodes.sort(key=lambda node: -node.difference.relative if node.difference else 0)
        chosen.update(map(id, nodes[:_LISTED]))
    return [node for node in result.nodes if id(node) in chosen]


def _print_nodes(nodes: Sequence[NodeComparison], left_out: int) -> None:
    notes = dict.fromkeys(node.note for node in nodes if node.note)
    marks = {note: f"[{number}]" for number, note in enumerate(notes, 1)}
    rows = (
        (
            " ".join(filter(None, (node.status, _kind(node), marks.get(node.note)))),
            node.format_difference(node.difference),
            node.format_difference(node.drift),
            node.operator,
            node.name,
        )
        for node in nodes
    )
    print_columns(("status", "on the same inputs", "drift", "operator", "node"), rows)
    for note, mark in marks.items():
        _print_paragraph(f"{mark} {note}")
    _end_table(left_out)


def _kind(node: NodeComparison) -> str:
    return f"({node.diagnosis.kind})" if node.diagnosis else ""


def _end_table(left_out: int) -> None:
    print(f"({left_out} more with --all)\n" if left_out else "")


def _print_outputs(title: str, outputs: Sequence[Difference], everything: bool) -> None:
    listed = outputs if everything else outputs[:_LISTED]
    print_columns(("output", title), ((output.tensor, str(output)) for output in listed))
    _end_table(len(outputs) - len(listed))


def _print_saturation(saturation: Saturation, everything: bool) -> None:
    if not saturation.layers:
        return
    _print_paragraph(f"Warning: {saturation} {REMEDY}")
    print()
    ranked = sorted(saturation.layers, key=lambda layer: -layer.wrong_sums / (layer.sums or 1))
    rows = (
        (f"{x.wrong_sums} of {x.sums}", str(x.largest_error), x.operator, x.name)
        for x in (saturation.layers if everything else ranked[:_LISTED])
    )
    print_columns(("wrong sums", "largest error", "operator", "node"), rows, numeric=(0, 1))
    _end_table(0 if everything else len(ranked[_LISTED:]))
    if saturation.outputs:
        _print_outputs("error from saturation", saturation.outputs, everything)
