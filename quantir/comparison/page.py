"""A comparison as one self-contained HTML page."""

import math
from collections.abc import Iterator, Sequence
from string import Template

from quantir.comparison.diagnosis.causes import Heatmap
from quantir.comparison.diagnosis.saturation import REMEDY, Saturation
from quantir.comparison.differences import Difference, format_share
from quantir.comparison.results import Comparison, NodeComparison, Status
from quantir.pages.markup import BLANK, folded, page, read, table, text

_SERIES = {
    "difference": "on the same inputs",
    "drift": "drift",
    "quantization_error": "against the float model",
}
_MEANINGS = {
    "difference": "The node's own error, when both sides are given the same inputs. This decides"
    " the status. A dash means that the other side has no result to compare.",
    "drift": "The error that has built up when each side runs on its own results. It decides"
    " nothing. A dash means that a fused kernel hides the tensor, or that one side lacks it.",
    "quantization_error": "The error of the real values against the float model's."
    " A dash means that no tensor of that model matches.",
}
_DIAGNOSES = 10
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1100, 330, 70, 12, 285
_LEAST, _MOST = -9, 1  # the plot's range, in powers of ten


def render_page(result: Comparison, title: str) -> str:
    series = [key for key in _SERIES if any(getattr(node, key) for node in result.nodes)]
    headings = ("#", "node", "operator", "status", *(_SERIES[key] for key in series))
    ranked = sorted(enumerate(result.nodes, 1), key=lambda entry: _rank(entry[1]))
    legend = {key: _SERIES[key] for key in series}
    if result.first_mismatch:
        legend[Status.MISMATCH] = "mismatch on the same inputs"
    body = Template(read("comparison/page.html")).substitute(
        title=text(title),
        verdict=text(f"{result} Kernels: {result.kernels}."),
        verdict_class="" if result.ok and not result.nan_origin else Status.MISMATCH,
        notes="".join(f"<p>{text(note)}</p>" for note in result.notes),
        legend="".join(f'<span class="{key}">&#9679; {legend[key]}</span>' for key in legend),
        plot="".join(_plot(result.nodes, series)),
        outputs=_outputs("drift end to end", result.outputs),
        diagnoses="".join(_diagnoses(result.nodes)),
        saturation=""
        if result.dumped
        else f"<h2>16-bit saturation</h2>{_saturation(result.saturation)}",
        meanings="".join(
            f"<li>{_SERIES[key].capitalize()}: {_MEANINGS[key]}</li>" for key in series
        ),
        headings="".join(f"<th><button>{heading}</button></th>" for heading in headings),
        rows="\n".join(_row(number, node, series) for number, node in ranked),
    )
    style = read("pages/document.css", "comparison/page.css")
    return page(f"{title}: quantir compare", body, style, read("comparison/page.js"))


def _rank(node: NodeComparison) -> tuple[float, ...]:
    if node.status is Status.MISMATCH:
        return (0,)
    errors = (node.quantization_error, node.difference, node.drift)
    return (1, *(-error.relative if error else 0 for error in errors))


def _row(number: int, node: NodeComparison, series: Sequence[str]) -> str:
    remarks = node.note, node.diagnosis and f"{node.diagnosis.kind}: {node.diagnosis.text}"
    note = "".join(f"<small>{text(remark)}</small>" for remark in remarks if remark)
    cells = [
        f'<td data-key="{number}">{number}</td>',
        f'<td class="name">{text(node.name)}{note}</td>',
        f'<td class="operator">{text(node.operator)}</td>',
        f'<td class="status" data-key="{list(Status).index(node.status)}">{node.status}</td>',
    ]
    for error in (getattr(node, key) for key in series):
        key = min(error.relative, 1e300) if error else -1
        tensor = node.other_tensor(error)
        where = tensor and f"<small>in {text(tensor)}</small>"
        cells.append(f'<td data-key="{key}">{text(error or BLANK)}{where}</td>')
    return f'<tr id="node{number}" class="{node.status}">{"".join(cells)}</tr>'


def _diagnoses(nodes: Sequence[NodeComparison]) -> Iterator[str]:
    """The first is open, and the next few are folded away."""
    found = [(node, node.diagnosis) for node in nodes if node.diagnosis]
    yield "<h2>Diagnosis</h2>" * bool(found)
    for place, (node, diagnosis) in enumerate(found[:_DIAGNOSES]):
        yield f"<details{' open' * (place == 0)}><summary><strong>{diagnosis.kind}</strong> in"
        yield f" {text(node.name)}: {text(node.format_difference(node.difference))}</summary>"
        yield f'<p>{text(diagnosis.text)}</p><div class="where">'
        yield from map(_heatmap, diagnosis.heatmaps)
        if examples := [(list(x.index), x.expected, x.found) for x in diagnosis.examples]:
            yield table(("element", "expected", "found"), examples)
        yield "</div></details>"
    if left_out := len(found[_DIAGNOSES:]):
        yield f'<p class="hint">The table of nodes has {left_out} more.</p>'


def _heatmap(heatmap: Heatmap) -> str:
    """Even one wrong element colours its cell. A cell that stands out has the full colour."""
    rows, most = heatmap.shares, max(map(max, heatmap.shares))
    even = heatmap.as_bad == math.prod(heatmap.sizes)
    cells = "".join(
        f'<rect x="{x}" y="{y}" width="1" height="1"'
        f' opacity="{0.3 + 0.7 * (share if even else share / most):.2f}">'
        f"<title>{_indices(heatmap, y, x)}: {format_share(share)} wrong</title></rect>"
        for y, row in enumerate(rows)
        for x, share in enumerate(row)
        if share
    )
    ways = zip(heatmap.axes, heatmap.sizes, ("down", "across")[-len(heatmap.axes) :], strict=True)
    lines = [f"axis {axis} {way} (0 to {size - 1})" for axis, size, way in ways]
    others = f" and {heatmap.as_bad - 1} more" * (heatmap.as_bad > 1)
    where = "everywhere" if even else f"at {list(heatmap.worst)}{others}"
    lines.append(f"{format_share(most)} wrong {where}")
    if max(heatmap.spans) > 1:
        lines.append(f"a cell shows the worst of {' by '.join(map(str, heatmap.spans))}")
    return (
        f'<figure class="{"plane" if heatmap.axes[1:] else "strip"}"><svg role="img"'
        f' aria-label="Wrong elements" viewBox="0 0 {len(rows[0])} {len(rows)}"'
        f' preserveAspectRatio="none">{cells}</svg>'
        f"<figcaption>{'<br>'.join(lines)}</figcaption></figure>"
    )


def _indices(heatmap: Heatmap, *cell: int) -> str:
    """Those that a cell covers."""
    ranges = []
    for at, span, size in zip(
        cell[-len(heatmap.axes) :], heatmap.spans, heatmap.sizes, strict=True
    ):
        first, last = at * span, min((at + 1) * span, size) - 1
        ranges.append(f"{first} to {last}" if first < last else str(first))
    return f"[{', '.join(ranges)}]"


def _outputs(title: str, outputs: Sequence[Difference]) -> str:
    listed = table(("output", title), ((output.tensor, output) for output in outputs))
    if len(outputs) > 8:
        return folded(f"{len(outputs)} outputs", listed)
    return listed if outputs else ""


def _saturation(saturation: Saturation) -> str:
    if not saturation.layers:
        return f"<p>{text(saturation)}</p>"
    layers = table(
        ("node", "operator", "wrong sums", "largest error"),
        (
            (layer.name, layer.operator, f"{layer.wrong_sums} of {layer.sums}", layer.largest_error)
            for layer in sorted(saturation.layers, key=lambda x: -x.wrong_sums / (x.sums or 1))
        ),
    )
    return (
        f"<p>{text(saturation)} {text(REMEDY)}</p>"
        f"{_outputs('error from saturation', saturation.outputs)}"
        f"{folded('The layers', layers)}"
    )


def _height(relative: float) -> float:
    """A logarithmic scale, with a line of its own for zero at the bottom."""
    power = min(max(math.log10(relative), _LEAST), _MOST) if relative else _LEAST - 1
    return _TOP + (_BOTTOM - _TOP) * (_MOST - power) / (_MOST - _LEAST + 1)


def _plot(nodes: Sequence[NodeComparison], series: Sequence[str]) -> Iterator[str]:
    def across(number: int) -> float:
        return _LEFT + (_WIDTH - _LEFT - 10) * (number - 0.5) / len(nodes)

    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" aria-label="Error by node">'
    for level in (0.0, *(10.0**power for power in range(_LEAST + 1, _MOST + 1, 2))):
        y, label = _height(level), f"{level:.0e}".replace("e-0", "e-") if level < 1 else "1"
        yield f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4:.1f}" text-anchor="end">'
        yield f"{label if level else 'identical'}</text>"
    for number in range(1, len(nodes) + 1, len(nodes) // 12 + 1):
        yield f'<text x="{across(number):.1f}" y="{_BOTTOM + 22}" text-anchor="middle">'
        yield f"{number}</text>"
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">node, in order</text>'
    for key in reversed(series):
        # Those beneath are larger, so that equal errors do not hide each other.
        radius = (3.5 if len(nodes) < 300 else 2) * (1 + series.index(key) / 2)
        for number, node in enumerate(nodes, 1):
            if (error := getattr(node, key)) is None:
                continue
            title = f"{node.name}: {node.format_difference(error)}"
            failed = key == "difference" and node.status is Status.MISMATCH
            yield (
                f'<a href="#node{number}" tabindex="-1">'
                f'<circle class="{node.status if failed else key}" r="{6 if failed else radius}"'
                f' cx="{across(number):.1f}" cy="{_height(error.relative):.1f}">'
                f"<title>{text(title)}</title></circle></a>"
            )
    yield "</svg>"
