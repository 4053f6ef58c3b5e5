"""Puts a drawing, its style and its script into one HTML page."""

import json
from string import Template
from typing import Any

from quantir.pages.markup import page, read, text
from quantir.runtime.ir.graph import Graph
from quantir.runtime.ir.printer import printable
from quantir.viewer.drawing import draw


def render_page(graph: Graph, title: str = "graph") -> str:
    """The HTML of a page that draws the graph. It needs no other file and no network."""
    drawing = json.dumps(_printable(draw(graph, title)), separators=(",", ":"))
    body = Template(read("viewer/page.html")).substitute(
        title=text(title),
        drawing=drawing.replace("<", "\\u003c"),  # no name may close the <script> that holds it
    )
    script = read("viewer/canvas.js", "viewer/panel.js", "viewer/page.js")
    return page(f"{title}: quantir show", body, read("viewer/page.css"), script)


def _printable(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _printable(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_printable, data))
    return printable(data) if isinstance(data, str) else data
