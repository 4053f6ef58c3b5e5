"""Write a model in standard ONNX operators only, as a .tflite file or as TOSA."""

import argparse
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path

import numpy as np

from quantir.cli.columns import print_columns
from quantir.cli.lowering import add_functions_argument, remarks
from quantir.cli.options import (
    add_dim_argument,
    add_fusion_argument,
    add_model_arguments,
    limits_of,
)
from quantir.data.files import atomic_write
from quantir.exporter.export import FORMS, prepare
from quantir.legalizing import Selection
from quantir.lowering.edges import Edge
from quantir.lowering.lower import FUNCTIONS, IO_CHOICES, LoweredGraph, lower
from quantir.runtime.errors import InputError
from quantir.runtime.ir.graph import Graph
from quantir.runtime.ir.printer import printable
from quantir.runtime.primitives.fixed_point.rescaling import ROUNDINGS
from quantir.tflite.export import convert
from quantir.tosa.export import select
from quantir.tosa.text import as_text

_LISTED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT.onnx",
        type=Path,
        required=True,
        help="or OUT.tflite, or OUT.mlir for TOSA",
    )
    parser.add_argument(
        "--form",
        choices=FORMS,
        help="qdq (the default) suits most compilers; integer keeps results bit-identical",
    )
    parser.add_argument(
        "--io",
        choices=IO_CHOICES,
        help="for .tflite and .mlir: int8 leaves quantizing and the edges' layout to the caller",
    )
    parser.add_argument("--rounding", choices=ROUNDINGS, help="for .mlir: single is the default")
    add_functions_argument(parser, "for .tflite")
    parser.add_argument(
        "--all", action="store_true", help=f"list every node with a caveat, not {_LISTED} for each"
    )
    add_fusion_argument(parser)
    add_dim_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    suffix = arguments.output.suffix.lower()
    write = {".tflite": _write_tflite, ".mlir": _write_tosa}.get(suffix)
    if write and (arguments.form or not arguments.fuse_qdq):
        raise InputError("--form and --no-fuse-qdq only apply to ONNX files")
    if not arguments.fuse_qdq and arguments.form != "integer":
        raise InputError("--no-fuse-qdq only applies to --form integer: qdq keeps the groups")
    if arguments.io and not write:
        raise InputError("--io only applies to a file whose name ends in .tflite or .mlir")
    if arguments.rounding and suffix != ".mlir":
        raise InputError("--rounding only applies to a file whose name ends in .mlir")
    if arguments.functions and suffix != ".tflite":
        raise InputError("--functions only applies to a file whose name ends in .tflite")
    (write or _write_onnx)(arguments)
    return 0


def _lowered(arguments: argparse.Namespace, rounding: str) -> LoweredGraph:
    return lower(
        arguments.model, rounding=rounding, layout="nhwc", io=arguments.io or IO_CHOICES[0],
        functions=arguments.functions or FUNCTIONS[0], shapes=dict(arguments.dim),
        limits=limits_of(arguments),
    )  # fmt: skip


def _write_tflite(arguments: argparse.Namespace) -> None:
    converted = convert(graph := _lowered(arguments, "double"), arguments.io or IO_CHOICES[0])
    program, edges = converted.program, dict(graph.edges)
    for name, place in (program.inputs | program.outputs).items():
        codes = program.tensors[place].quantization  # which the model's own codes have too
        if codes and not codes.zero_points:
            edges[name] = Edge(codes.scales[0], codes.zero_point, edges[name].channels_last)
    _write(arguments, converted.serialize(), len(program.operators))
    _describe(arguments, graph, converted.selection, edges)


def _write_tosa(arguments: argparse.Namespace) -> None:
    selection = select(graph := _lowered(arguments, arguments.rounding or "single"))
    selection.check()
    _write(arguments, as_text(selection.graph).encode(), len(selection.graph.ops))
    _describe(arguments, graph, selection, graph.edges)


def _write(arguments: argparse.Namespace, data: bytes, operators: int) -> None:
    with atomic_write(arguments.output) as file:
        file.write(data)
    print(printable(f"Wrote {arguments.output}: {operators} operators, {len(data):,} bytes."))


def _describe(
    arguments: argparse.Namespace, graph: LoweredGraph, selection: Selection,
    edges: Mapping[str, Edge],
) -> None:  # fmt: skip
    print()
    heading = "", "name", "type", "scale", "zero point", "layout"
    print_columns(heading, _edge_rows(selection.graph, edges))
    more = {
        f"In floats, only in {selection.name}": selection.in_floats,
        f"Not checked in {selection.name}": selection.unchecked,
    }
    print(remarks(graph, None if arguments.all else _LISTED, more), end="")


def _edge_rows(graph: Graph, edges: Mapping[str, Edge]) -> Iterator[tuple[str, ...]]:
    inputs = [("input", x.name, x) for x in graph.inputs]
    outputs = [("output", *pair) for pair in zip(graph.output_names, graph.outputs, strict=True)]
    for kind, name, value in inputs + outputs:
        edge = edges[name]
        layout = "channels last" if edge.channels_last else "the model's"
        if edge.scale is None:
            yield kind, name, str(value.type), "", str(edge.zero_point or ""), layout
            continue
        if np.size(edge.scale) > max(np.shape(edge.scale), default=1):
            yield kind, name, str(value.type), "several: see lower(...).edges", "", layout
            continue
        axes, start = int(np.argmax(np.shape(edge.scale) or [1])), 0
        for (scale, zero), run in groupby(np.broadcast(edge.scale, edge.zero_point)):
            end = start + len(list(run))
            part = f"[{':, ' * axes}{start}:{end}]" if np.ndim(edge.scale) else ""
            yield kind, name + part, str(value.type), str(np.float32(scale)), str(zero), layout
            start = end


def _write_onnx(arguments: argparse.Namespace) -> None:
    form = arguments.form or "qdq"
    exported = prepare(
        arguments.model,
        form,
        arguments.fuse_qdq,
        limits_of(arguments),
        dict(arguments.dim),
    )
    data = exported.serializer.save(arguments.output)
    lines = [f"Wrote {arguments.output}: {form} form, opset {exported.serializer.opset}."]
    if data:
        lines.append(f"Its weights are in {data}, which must stay beside it.")
    if form == "integer" and not exported.caveats:
        lines.append("The standard expresses every node bit for bit.")
    for reason, origins in exported.caveats.items():
        shown = origins if arguments.all else origins[:_LISTED]
        lines += ["", f"Not identical, because {reason}", *(f"  {origin}" for origin in shown)]
        if len(shown) < len(origins):
            lines.append(f"  and {len(origins) - len(shown)} more (--all lists them)")
    print("\n".join(map(printable, lines)))
