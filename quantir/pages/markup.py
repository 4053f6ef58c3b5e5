"""Writes HTML in which users' text stays text: all of it passes through `text`."""

import html
from collections.abc import Iterable, Sequence
from importlib.resources import files
from string import Template

from quantir.runtime.ir.printer import printable

BLANK = "\N{EN DASH}"


class Markup(str):
    """Already HTML."""


def text(value: object) -> str:
    return value if isinstance(value, Markup) else html.escape(printable(str(value)))


def folded(summary: object, body: str) -> Markup:
    return Markup(f"<details><summary>{text(summary)}</summary>{body}</details>")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], anchor: str = "") -> str:
    """With an `anchor`, the rows can be linked to: by that and their number, from 1."""
    lines = [f"<thead><tr>{''.join(f'<th>{text(each)}</th>' for each in headings)}</tr></thead>"]
    for number, row in enumerate(rows, 1):
        name = f' id="{anchor}{number}"' if anchor else ""
        cells = "".join(f"<td>{text(cell) or BLANK}</td>" for cell in row)
        lines.append(f"<tr{name}>{cells}</tr>")
    return f"<table>{''.join(lines)}</table>"


def read(*paths: str) -> str:
    """The files at these paths within quantir, one after the other."""
    return "\n".join(files("quantir").joinpath(path).read_text("utf-8") for path in paths)


def page(title: str, body: str, style: str, script: str = "") -> str:
    """One file, which the browser allows to load nothing."""
    return Template(read("pages/frame.html")).substitute(
        title=text(title),
        style=style,
        scripts="'unsafe-inline'" if script else "'none'",
        body=body + (script and f'<script type="module">\n{script}</script>\n'),
    )
