"""A layered drawing of an acyclic graph, top to bottom, after Sugiyama.

Boxes go into rows, a link that skips rows gets a waypoint in each, and sweeps move every box
towards its neighbours. The work grows with the number of rows that the links span.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

_GAP = 16
_ROW_GAP, _WIDEST_ROW_GAP = 26, 110
_SWEEPS = 3
_LEAST_REACH, _NEARBY_ROWS = 480, 12
_STIFFNESS = 8  # how much harder a waypoint is to push aside than a box: long links stay straight


@dataclass(eq=False)
class Box:
    width: float
    height: float
    row: int = 0
    x: float = 0
    """Of its middle."""
    y: float = 0
    """Of its top."""


class Port(NamedTuple):
    box: Box
    offset: float = 0
    """From the middle of the box."""

    @property
    def x(self) -> float:
        return self.box.x + self.offset


@dataclass(eq=False)
class Link:
    source: Port
    target: Port
    points: list[tuple[int, int]] = field(default_factory=list)


def assign_rows(boxes: Sequence[Box], links: Iterable[Link]) -> None:
    """Put each box just above its first reader. `boxes` lists a source before its targets."""
    targets: dict[Box, list[Box]] = {box: [] for box in boxes}
    for link in links:
        targets[link.source.box].append(link.target.box)
    for box in boxes:
        for target in targets[box]:
            target.row = max(target.row, box.row + 1)
    for box in reversed(boxes):
        box.row = min((target.row - 1 for target in targets[box]), default=box.row)


def place(boxes: Sequence[Box], links: Sequence[Link]) -> None:
    """Give the boxes, which have their rows, a position, and the links their points."""
    rows: list[list[Box]] = [[] for _ in range(max((box.row for box in boxes), default=0) + 1)]
    for box in boxes:
        rows[box.row].append(box)
    routes = _routes(links, rows)
    steps = dict.fromkeys(step for route in routes for step in pairwise(route))
    _spread(rows, steps)
    bottoms = _stack(rows, steps)
    for link, (source, *waypoints, target) in zip(links, routes, strict=True):
        points = [(source.x, source.box.y + source.box.height), (source.x, bottoms[source.box.row])]
        points += [(at.x, y) for at in waypoints for y in (at.box.y, bottoms[at.box.row])]
        link.points = _corners([*points, (target.x, target.box.y)])


def _routes(links: Iterable[Link], rows: list[list[Box]]) -> list[list[Port]]:
    """Add waypoints to the rows. The links that leave one port share theirs."""
    lanes: dict[Port, list[Port]] = {}
    routes = []
    for link in links:
        first, last = link.source.box.row, link.target.box.row
        lane = lanes.setdefault(link.source, [link.source])
        for row in range(first + len(lane), last):
            rows[row].append(Box(0, 0, row))
            lane.append(Port(rows[row][-1]))
        routes.append([*lane[: last - first], link.target])
    return routes


def _spread(rows: list[list[Box]], steps: Iterable[tuple[Port, Port]]) -> None:
    """Sweep up and down, and put each box at the mean of its neighbours in the row before."""
    above: dict[Box, list[tuple[Port, Port]]] = {box: [] for row in rows for box in row}
    below: dict[Box, list[tuple[Port, Port]]] = {box: [] for box in above}
    for upper, lower in steps:
        below[upper.box].append((upper, lower))
        above[lower.box].append((lower, upper))
    down = list(zip(rows, _reaches(rows), strict=True))
    for order, sides in [(down[::-1], below), (down, above)] * _SWEEPS + [(down[::-1], below)]:
        shift = 0.0  # a box with no neighbour on this side moves along with the others
        for row, reach in order:
            moves = {
                box: sum(other.x - own.x for own, other in sides[box]) / len(sides[box])
                for box in row
                if sides[box]
            }
            shift = sum(moves.values()) / len(moves) if moves else shift
            for box in row:
                box.x += moves.get(box, shift)
            row.sort(key=lambda box: box.x)
            _separate(row, reach)


def _reaches(rows: Sequence[Sequence[Box]]) -> Iterator[float]:
    """How far each row may extend to either side. Left free, a deep graph drifts off the screen."""
    halves = [sum(box.width + _GAP for box in row) / 2 for row in rows]
    for row in range(len(rows)):
        yield max(_LEAST_REACH, *halves[max(row - _NEARBY_ROWS, 0) : row + _NEARBY_ROWS])


def _separate(row: Sequence[Box], reach: float) -> None:
    """The least moves that end all overlaps: isotonic regression, by pooling adjacent violators."""
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + (left.width + right.width) / 2 + _GAP)
    pools: list[tuple[float, int, int]] = []  # mean, weight, number of boxes
    for box, offset in zip(row, offsets, strict=False):
        mean, weight, size = box.x - offset, 1 if box.width else _STIFFNESS, 1
        while pools and pools[-1][0] > mean:
            other_mean, other_weight, other_size = pools.pop()
            mean = (mean * weight + other_mean * other_weight) / (weight + other_weight)
            weight, size = weight + other_weight, size + other_size
        pools.append((mean, weight, size))
    means = (mean for mean, _, size in pools for _ in range(size))
    for box, offset, mean in zip(row, offsets, means, strict=False):
        least, most = row[0].width / 2 - reach, reach - offsets[-1] - row[-1].width / 2
        box.x = min(max(mean, least), most) + offset


def _stack(rows: list[list[Box]], steps: Iterable[tuple[Port, Port]]) -> list[float]:
    """Set each box's top, and give each row's bottom. Links that run far sideways get more room."""
    gaps = [float(_ROW_GAP)] * len(rows)
    for upper, lower in steps:
        wanted = min(abs(upper.x - lower.x) / 8, _WIDEST_ROW_GAP)
        gaps[upper.box.row] = max(gaps[upper.box.row], wanted)
    top, bottoms = 0.0, []
    for row, gap in zip(rows, gaps, strict=True):
        for box in row:
            box.y = top
        bottoms.append(top + max((box.height for box in row), default=0))
        top = round(bottoms[-1] + gap)
    return bottoms


def _corners(points: Iterable[tuple[float, float]]) -> list[tuple[int, int]]:
    """In whole pixels, without the points in the middle of a vertical run."""
    kept: list[tuple[int, int]] = []
    for x, y in points:
        if len(kept) > 1 and kept[-2][0] == kept[-1][0] == round(x):
            kept.pop()
        kept.append((round(x), round(y)))
    return kept
