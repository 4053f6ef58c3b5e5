"""Many models' coverage as one self-contained HTML page."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from quantir.coverage.placement import PlacedNode, Placement, percentage
from quantir.coverage.ranking import Next, share
from quantir.coverage.survey import Survey
from quantir.pages.markup import Markup, folded, page, read, table, text

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1000, 300, 50, 12, 255
_RADII = {"multiply-adds": 6, "models": 3.5}  # so that neither dot hides the other


def render_page(survey: Survey, target: str | None, worse: Sequence[str] | None) -> str:
    names = _short_names([*survey.importable, *survey.blocked, *survey.errors])
    whole = sum(not each.host for each in survey.placements.values())
    verdict = f"Models that can be imported: {len(survey.importable)} of {len(names)}."
    if target:
        verdict += f" Wholly on the target: {whole}."
        verdict += f" Its share of the multiply-adds: {percentage(share(survey.placements))}."
    sections = {
        "Against the baseline": worse is not None and _list(worse or ["Nothing is worse."], names),
        "What to build next": survey.next and _plot(survey, len(names)) + _next(survey, names),
        "What runs where": survey.importable and "".join(_models(survey, names)),
        "What blocks the import": survey.blockers and _blockers(survey, names),
        "Not checked": survey.errors
        and _list((f"{path}: {error}" for path, error in survey.errors.items()), names),
    }
    title = f"Coverage of {_subject(names)}" + f" on {target}" * bool(target)
    parts = [f"<h1>{text(title)}</h1>", f"<p>{text(verdict)}</p>"]
    parts += [f"<h2>{heading}</h2>\n{body}" for heading, body in sections.items() if body]
    return page(title, "\n".join(parts), read("pages/document.css", "coverage/page.css"))


def _subject(names: dict[str, str]) -> str:
    """The one model's file, or the folder of them all."""
    first, *others = map(Path, names.values())
    if any(other.parts[0] != first.parts[0] for other in others):
        return f"{len(names)} models"
    return first.parts[0] if others else first.name


def _short_names(paths: Sequence[str]) -> dict[str, str]:
    """From the folder that holds them all. A page gets passed on, and a local path should not."""
    root = Path(os.path.commonpath([Path(os.path.abspath(path)).parent for path in paths])).parent
    return {path: os.path.relpath(path, root) for path in paths}


def _list(items: Iterable[str], names: dict[str, str] | None = None) -> Markup:
    def shortened(item: str) -> str:
        if not names:
            return item
        paths = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(rf"(?<![\w./\\-])(?:{paths})(?!\w)", lambda path: names[path[0]], item)

    entries = "".join(f"<li>{text(shortened(item))}</li>" for item in items)
    return Markup(entries and f"<ul>{entries}</ul>")


def _plot(survey: Survey, models: int) -> str:
    """Two curves over the ranked list: the multiply-adds covered, and the models completed."""
    ranked, whole = survey.next, sum(not each.host for each in survey.placements.values())
    curves: dict[str, list[float | None]] = {
        "multiply-adds": [share(survey.placements), *(each.share_after for each in ranked)],
        "models": [count / models for count in (whole, *(x.complete_after for x in ranked))],
    }
    xs = [_LEFT + (_WIDTH - _LEFT - 20) * n / len(ranked) for n in range(len(ranked) + 1)]
    parts = []
    for level in range(0, 101, 25):
        parts.append(f'<line x1="{_LEFT}" x2="{xs[-1]}" y1="{(y := _y(level / 100))}" y2="{y}"/>')
        parts.append(f'<text x="{_LEFT - 24}" y="{y + 4}">{level}%</text>')
    for number in range(0, len(xs), -(-len(xs) // 30)):
        parts.append(f'<text x="{xs[number]:.1f}" y="{_BOTTOM + 18}">{number or "today"}</text>')
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 6}">entries built, in their order</text>')
    legend = ""
    for name, shares in curves.items():
        if None in shares:
            legend += f"<span>The {name} cannot all be counted.</span>"
            continue
        legend += f'<span class="{name}">&#9679; share of the {name} on the target</span>'
        parts += _curve(name, xs, [each or 0 for each in shares], ranked)
    label = 'role="img" aria-label="The share covered as the list is built"'
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {label}>{"".join(parts)}</svg>'
    return f'<p class="legend">{legend}</p>{svg}'


def _y(fraction: float) -> float:
    return round(_BOTTOM - fraction * (_BOTTOM - _TOP), 1)


def _curve(
    name: str, xs: Sequence[float], shares: Sequence[float], ranked: Sequence[Next]
) -> Iterator[str]:
    points = [(round(x, 1), _y(each)) for x, each in zip(xs, shares, strict=True)]
    yield f'<polyline class="{name}" points="{" ".join(f"{x},{y}" for x, y in points)}"/>'
    for number, (x, y) in enumerate(points):
        when = f"with {number}, {ranked[number - 1].primitive}" if number else "today"
        title = f"<title>{text(f'{percentage(shares[number])} of the {name} {when}')}</title>"
        dot = f'<circle class="{name}" cx="{x}" cy="{y}" r="{_RADII[name]}">{title}</circle>'
        yield f'<a href="#next{number}">{dot}</a>' if number else dot


def _next(survey: Survey, names: dict[str, str]) -> str:
    headings = "#", "Primitive", "Why not today", "Multiply-adds won", "Regions joined"
    rows = (
        (
            *(number, each.primitive, _list(each.reasons), each.wins, each.regions_joined),
            *(
                each.models_completed,
                folded(len(each.models), _list(map(names.__getitem__, each.models))),
            ),
            percentage(each.share_after),
        )
        for number, each in enumerate(survey.next, 1)
    )
    hint = (
        "A region is a part of a model that the target runs without the host. Regions joined and"
        " models completed hold if an entry alone is built. The last column is"
        " the target's share of the multiply-adds once it and all above it are."
    )
    ranked = table((*headings, "Models completed", "Models", "Then covered"), rows, "next")
    return f'<p class="hint">{hint}</p>{ranked}'


def _models(survey: Survey, names: dict[str, str]) -> Iterator[str]:
    for model in survey.importable:
        if placement := survey.placements.get(model):
            yield _placement(names[model], placement)
        else:
            floats = survey.floats[model]
            summary = f"{names[model]}: imported, with {sum(floats.values())} nodes in floats"
            yield folded(summary, table(("Operator", "Nodes in floats"), floats.items()))


def _placement(name: str, placement: Placement) -> str:
    covered = None if placement.host_share is None else 1 - placement.host_share
    meter = f'<meter value="{covered}"></meter> ' if placement.multiply_adds else ""
    part = "it has none" if placement.multiply_adds == 0 else percentage(covered)
    summary = (
        f"{name}: nodes on the host: {len(placement.host)}; regions: {placement.regions};"
        f" multiply-adds on the target: {part}"
    )
    rows = [
        *_placed("host", placement.host),
        *_placed("target, in floats", placement.in_floats),
        *(("target", operator, count, "") for operator, count in placement.on_target.items()),
    ]
    sizes = (f"The dimension '{each}' needs a size (--dim)." for each in placement.open_dimensions)
    nodes = table(("Runs on", "Operator", "Nodes", "Why"), rows)
    return folded(Markup(meter + text(summary)), _list([*sizes, *placement.uncounted]) + nodes)


def _placed(where: str, nodes: Sequence[PlacedNode]) -> Iterator[tuple[object, ...]]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for node in nodes:
        groups.setdefault((node.operator, *node.reasons), []).append(node.node)
    for (operator, *reasons), members in groups.items():
        yield where, operator, folded(len(members), _list(members)), _list(reasons)


def _blockers(survey: Survey, names: dict[str, str]) -> str:
    rows = (
        (x.operator or "", x.reason, _list(map(names.__getitem__, x.models)), x.command or "")
        for x in survey.blockers
    )
    hint = "A dash means that no one operator is the cause, or that no new converter would help."
    blockers = table(("Operator", "Why", "Models", "To start a converter"), rows)
    return f'<p class="hint">{hint}</p>{blockers}'
