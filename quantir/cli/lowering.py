"""The flags that ask for integer-only arithmetic, and what is said about the lowered graph."""

import argparse
from collections.abc import Iterator, Mapping

from quantir.cli.options import limits_of
from quantir.importer.input_shapes import Shapes
from quantir.lowering.lower import FUNCTIONS, LAYOUTS, LoweredGraph, lower
from quantir.runtime.errors import InputError
from quantir.runtime.ir.graph import Graph, Origin
from quantir.runtime.ir.printer import printable
from quantir.runtime.primitives.fixed_point.rescaling import ROUNDINGS

_LISTED = 5


def add_lowering_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rounding",
        choices=ROUNDINGS,
        help="compute in integers only, rounding as TFLite Micro (double) or TOSA (single) does",
    )
    parser.add_argument(
        "--layout", choices=LAYOUTS, help="with --rounding: nhwc puts the channels last"
    )
    add_functions_argument(parser, "with --rounding")


def add_functions_argument(parser: argparse.ArgumentParser, when: str) -> None:
    parser.add_argument(
        "--functions",
        choices=FUNCTIONS,
        help=f"{when}: builtin has TFLite's own LOGISTIC, TANH and so on in the place of tables",
    )


def wants_lowering(arguments: argparse.Namespace) -> bool:
    for flag in ("layout", "functions"):
        if arguments.rounding is None and getattr(arguments, flag) is not None:
            raise InputError(f"--{flag} only applies to --rounding")
    if arguments.rounding is not None and not arguments.fuse_qdq:
        raise InputError("--rounding computes QDQ groups in integers, which --no-fuse-qdq forbids")
    return arguments.rounding is not None


def lowered(arguments: argparse.Namespace, source: str | Graph, shapes: Shapes) -> LoweredGraph:
    layout = arguments.layout or LAYOUTS[0]
    return lower(
        source,
        rounding=arguments.rounding,
        layout=layout,
        functions=arguments.functions or FUNCTIONS[0],
        shapes=shapes,
        limits=limits_of(arguments),
    )


def remarks(
    graph: LoweredGraph,
    listed: int | None = _LISTED,
    more: Mapping[str, Mapping[Origin, str]] | None = None,
) -> str:
    kinds = {
        "Overflow, as in the model": graph.overflows,
        "In floats": graph.floats,
        **(more or {}),
    }
    lines = (line for kind, nodes in kinds.items() for line in _by_reason(kind, nodes, listed))
    return "".join(f"{printable(line)}\n" for line in lines)


def _by_reason(kind: str, reasons: Mapping[Origin, str], listed: int | None) -> Iterator[str]:
    groups: dict[str, list[Origin]] = {}
    for origin, reason in reasons.items():
        groups.setdefault(reason, []).append(origin)
    for reason, origins in groups.items():
        yield from ("", f"{kind}: {reason}", *(f"  {origin}" for origin in origins[:listed]))
        if listed is not None and len(origins) > listed:
            yield f"  and {len(origins) - listed} more"
