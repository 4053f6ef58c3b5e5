"""Puts a drawing, its style and its script into one HTML page."""

import html
import json
from importlib.resources import files
from string import Template
from typing import Any

from quantir.runtime.ir.graph import Graph
from quantir.runtime.ir.printer import printable
from quantir.viewer.drawing import draw


def render_page(graph: Graph, title: str = "graph") -> str:
    """The HTML of a page that draws the graph. It needs no other file and no network."""
    drawing = json.dumps(_printable(draw(graph)), separators=(",", ":"))
    return Template(_read("page.html")).substitute(
        title=html.escape(printable(title)),
        style=_read("page.css"),
        script="\n".join(map(_read, ["canvas.js", "panel.js", "page.js"])),
        drawing=drawing.replace("<", "\\u003c"),  # no name may close the <script> that holds it
    )


def _read(name: str) -> str:
    return files("quantir.viewer").joinpath(name).read_text("utf-8")


def _printable(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _printable(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_printable, data))
    return printable(data) if isinstance(data, str) else data
