"""Write a model in standard ONNX operators only."""

import argparse
from pathlib import Path

from quantir.cli.options import (
    add_dim_argument,
    add_fusion_argument,
    add_model_arguments,
    limits_of,
)
from quantir.exporter.export import FORMS, prepare
from quantir.runtime.ir.printer import printable

_LISTED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", metavar="OUT.onnx", type=Path, required=True)
    parser.add_argument(
        "--form",
        choices=FORMS,
        default="qdq",
        help="qdq (the default) suits most compilers; integer keeps results bit-identical",
    )
    parser.add_argument(
        "--all", action="store_true", help=f"list every node with a caveat, not {_LISTED} for each"
    )
    add_fusion_argument(parser)
    add_dim_argument(parser)


def execute(arguments: argparse.Namespace) -> int:
    exported = prepare(
        arguments.model,
        arguments.form,
        arguments.fuse_qdq,
        limits_of(arguments),
        dict(arguments.dim),
    )
    data = exported.serializer.save(arguments.output)
    lines = [f"Wrote {arguments.output}: {arguments.form} form, opset {exported.serializer.opset}."]
    if data:
        lines.append(f"Its weights are in {data}, which must stay beside it.")
    if arguments.form == "integer" and not exported.caveats:
        lines.append("The standard expresses every node bit for bit.")
    for reason, origins in exported.caveats.items():
        shown = origins if arguments.all else origins[:_LISTED]
        lines += ["", f"Not identical, because {reason}", *(f"  {origin}" for origin in shown)]
        if len(shown) < len(origins):
            lines.append(f"  and {len(origins) - len(shown)} more (--all lists them)")
    print("\n".join(map(printable, lines)))
    return 0
