"""Show which operators are supported, or what keeps models from running."""

import argparse
import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from quantir.cli.options import (
    add_dim_argument,
    add_fusion_argument,
    add_import_arguments,
    limits_of,
)
from quantir.coverage import table
from quantir.coverage.lookup import rows_named
from quantir.coverage.report import Blocker, NodeReport, Report, check
from quantir.coverage.survey import Survey, survey
from quantir.runtime.errors import InputError
from quantir.runtime.ir.printer import printable
from quantir.schemas import qualified_name

_REPORT_VERSION = 1
_SURVEY_VERSION = 1
_LISTED_NAMES = 5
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
    parser.add_argument(
        "models",
        metavar="MODEL",
        nargs="*",
        help="ONNX files or folders of them; or operators' names, such as QLinearConv",
    )
    add_import_arguments(parser)
    add_fusion_argument(parser)
    add_dim_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with no list cut short")


def execute(arguments: argparse.Namespace) -> int:
    names, as_json = arguments.models, arguments.json
    checker = partial(
        check, fuse_qdq=arguments.fuse_qdq, limits=limits_of(arguments), shapes=dict(arguments.dim)
    )
    if not names:
        if as_json:
            print(table.as_json(table.shipped_rows()), end="")
        else:
            _print_table(table.shipped_rows())
        return 0
    if all(map(_is_operator, names)):
        return _show_operators([row for name in names for row in rows_named(name)], as_json)
    if len(names) == 1 and not os.path.isdir(names[0]):
        return _show_report(checker(names[0]), names[0], as_json)
    return _show_survey(survey(names, checker), as_json)


def _is_operator(name: str) -> bool:
    """A file of that name wins."""
    plain = re.fullmatch(r"[A-Za-z](?:[\w.-]|::)*", name) and not name.lower().endswith(".onnx")
    return bool(plain) and not os.path.lexists(name)


def _show_operators(rows: Sequence[table.Row], as_json: bool) -> int:
    if as_json:
        print(table.as_json(rows), end="")
    else:
        _print_lines(_operator_lines(rows))
    imported = {row.operator for row in rows if row.status != "missing"}
    return 0 if all(row.operator in imported for row in rows) else 1


def _show_report(report: Report, model: str, as_json: bool) -> int:
    if as_json:
        print(json.dumps({"version": _REPORT_VERSION, "ok": report.ok, **asdict(report)}, indent=1))
    elif report.ok:
        _print_lines(_node_lines(report.nodes))
    else:
        _print_lines(_blocker_lines(report.blockers, model))
    return 0 if report.ok else 1


def _show_survey(result: Survey, as_json: bool) -> int:
    if as_json:
        print(json.dumps({"version": _SURVEY_VERSION, "ok": result.ok, **asdict(result)}, indent=1))
    else:
        _print_lines(_survey_lines(result))
    if result.errors:
        raise InputError(f"could not check {_named('path', result.errors)}")
    return 0 if result.ok else 1


def _print_lines(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))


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


def _named(kind: str, items: Iterable[str | None]) -> str:
    names = [f"'{item}'" for item in items]
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return f"{kind}{'s' * (len(names) > 1)} {', '.join(names[:_LISTED_NAMES])}{more}"


def _operator_lines(rows: Sequence[table.Row]) -> Iterator[str]:
    for index, row in enumerate(rows):
        yield from [""] if index else []
        yield qualified_name(row.domain, row.operator)
        _, *fields = zip((*table.COLUMNS, "Converter"), (*row.cells(), row.converter), strict=True)
        yield from (f"  {name:<10} {cell}" for name, cell in fields if cell)


def _survey_lines(result: Survey) -> Iterator[str]:
    checked = len(result.importable) + len(result.blocked)
    yield f"Models that can be imported: {len(result.importable)} of {checked}."
    if result.blockers:
        yield ""
        yield "Stops  Alone  Blocker"
    for blocker in result.blockers:
        what = f"{blocker.operator}: {blocker.reason}" if blocker.operator else blocker.reason
        yield f"{len(blocker.models):5}  {blocker.only_blocker_of:5}  {what}"
        yield f"{'':16}{_named('model', blocker.models)}"
        if blocker.command:
            yield f"{'':16}{_to_start(blocker.command, blocker.models[0])}"
    if result.errors:
        yield ""
        yield f"Not checked: {len(result.errors)}"
        yield from (f"  {path}: {error}" for path, error in result.errors.items())


def _to_start(command: str, model: str) -> str:
    return f"to start one: {command} --from {shlex.quote(model)}"


def _blocker_lines(blockers: Sequence[Blocker], model: str) -> Iterator[str]:
    yield f"The model cannot be imported: {len(blockers)} blocker{'s' * (len(blockers) > 1)}."
    groups: dict[tuple[str | None, str, str | None], list[str | None]] = {}
    for blocker in blockers:
        key = (blocker.operator, blocker.reason, blocker.command)
        groups.setdefault(key, []).append(blocker.node)
    for (operator, reason, command), nodes in groups.items():
        yield ""
        yield f"{operator}: {reason}" if operator else reason
        if operator:
            yield f"  {_named('node', nodes)}"
        if command:
            yield f"  {_to_start(command, model)}"


def _node_lines(nodes: Sequence[NodeReport]) -> Iterator[str]:
    yield f"The model can be imported. Nodes left after folding and fusing: {len(nodes)}."
    for arithmetic, heading in _HEADINGS.items():
        counts = Counter(node.operator for node in nodes if node.arithmetic == arithmetic)
        if counts:
            yield ""
            yield f"{heading}: {counts.total()}"
            yield from (f"{count:7}  {operator}" for operator, count in counts.most_common())
    remarks: dict[str, list[str]] = {}
    for node in nodes:
        for fault, reason in (
            ("is not fused with its QDQ group", node.unfused),
            ("misses a faster kernel", node.slow),
        ):
            if reason:
                remarks.setdefault(f"{node.operator} {fault}: {reason}", []).append(node.node)
    for remark, names in remarks.items():
        yield from ("", remark, f"  {_named('node', names)}")
