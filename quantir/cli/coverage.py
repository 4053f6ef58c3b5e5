"""Show which operators are supported, or what keeps a model from running."""

import argparse
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from quantir.cli.options import add_fusion_argument, add_model_arguments, limits_of
from quantir.coverage import table
from quantir.coverage.report import Blocker, NodeReport, check
from quantir.runtime.ir.printer import printable

_REPORT_VERSION = 1
_LISTED_NODES = 5
_PIPED_WIDTH = 200
_UNBROKEN = ("Operator", "Status", "Cases")
_COLOURS = {"verified": "green", "partial": "yellow", "untested": "magenta", "missing": "red"}
_HEADINGS = {
    "integer": "In integers",
    "mixed": "In integers and floats",
    "float": "In floats",
    "conversion": "Converting between types",
    "movement": "Moving data",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, optional=True)
    add_fusion_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every node listed")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.model is None:
        if arguments.json:
            print(table.as_json(table.shipped_rows()), end="")
        else:
            _print_table(table.shipped_rows())
        return 0
    report = check(arguments.model, fuse_qdq=arguments.fuse_qdq, limits=limits_of(arguments))
    if arguments.json:
        print(json.dumps({"version": _REPORT_VERSION, "ok": report.ok, **asdict(report)}, indent=1))
    else:
        lines = _node_lines(report.nodes) if report.ok else _blocker_lines(report.blockers)
        print("\n".join(map(printable, lines)))
    return 0 if report.ok else 1


def _print_table(rows: Sequence[table.Row]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    for group, members in table.grouped(rows).items():
        shown = Table(
            *(Column(name, overflow="fold", no_wrap=name in _UNBROKEN) for name in table.COLUMNS),
            title=f"{group}: {table.tally(members)}",
            title_justify="left",
            title_style="bold",
            box=box.SIMPLE_HEAD,
            collapse_padding=True,
        )
        for row in members:
            shown.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row.cells()))
        console.print(shown)


def _named(nodes: Iterable[str | None]) -> str:
    names = [f"'{node}'" for node in nodes]
    more = f" and {len(names) - _LISTED_NODES} more" if len(names) > _LISTED_NODES else ""
    return f"{'node' if len(names) == 1 else 'nodes'} {', '.join(names[:_LISTED_NODES])}{more}"


def _blocker_lines(blockers: Sequence[Blocker]) -> Iterator[str]:
    yield f"The model cannot be imported: {len(blockers)} blocker{'s' * (len(blockers) > 1)}."
    groups: dict[tuple[str | None, str, str | None], list[str | None]] = {}
    for blocker in blockers:
        key = (blocker.operator, blocker.reason, blocker.command)
        groups.setdefault(key, []).append(blocker.node)
    for (operator, reason, command), nodes in groups.items():
        yield ""
        yield f"{operator}: {reason}" if operator else reason
        if operator:
            yield f"  {_named(nodes)}"
        if command:
            yield f"  to start one: {command}"


def _node_lines(nodes: Sequence[NodeReport]) -> Iterator[str]:
    yield f"The model can be imported. Nodes left after folding and fusing: {len(nodes)}."
    for arithmetic, heading in _HEADINGS.items():
        counts = Counter(node.operator for node in nodes if node.arithmetic == arithmetic)
        if counts:
            yield ""
            yield f"{heading}: {counts.total()}"
            yield from (f"{count:7}  {operator}" for operator, count in counts.most_common())
    unfused: dict[tuple[str, str], list[str]] = {}
    for node in nodes:
        if node.unfused:
            unfused.setdefault((node.operator, node.unfused), []).append(node.node)
    for (operator, reason), names in unfused.items():
        yield ""
        yield f"{operator} is not fused with its QDQ group: {reason}"
        yield f"  {_named(names)}"
