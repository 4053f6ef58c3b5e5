"""What is told about a mismatch beyond its size."""

from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from quantir.runtime.ir.dtypes import Array

_STRIP, _PLANE = 512, 64  # cells along an axis, at most


class Symptom(StrEnum):
    OFFSET = "offset"
    ROUNDING = "rounding"
    LAYOUT = "layout"
    CHANNEL = "channel"
    BORDER = "border"
    WRAPAROUND = "wraparound"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Example:
    index: tuple[int, ...]
    expected: float
    found: float

    def __str__(self) -> str:
        found, expected = (
            f"{x:.7g}" if isinstance(x, float) else x for x in (self.found, self.expected)
        )
        return f"{list(self.index)} is {found}, not {expected}"


@dataclass(frozen=True)
class Heatmap:
    """Where the wrong elements lie along one or two axes."""

    axes: tuple[int, ...]
    sizes: tuple[int, ...]
    shares: tuple[tuple[float, ...], ...]
    """Rows of cells. Each has the share of wrong elements at its worst index, never an average."""
    spans: tuple[int, ...]
    """How many indices a cell covers along each axis."""
    worst: tuple[int, ...]
    """The first index with the largest share."""
    as_bad: int
    """How many indices have that share."""

    @staticmethod
    def of(wrong: Array, *axes: int) -> "Heatmap":
        cells = shares = wrong.mean(tuple(axis for axis in range(wrong.ndim) if axis not in axes))
        spans = tuple(-(-size // (_PLANE if axes[1:] else _STRIP)) for size in shares.shape)
        for axis, (size, span) in enumerate(zip(shares.shape, spans, strict=True)):
            cells = np.maximum.reduceat(cells, np.arange(0, size, span), axis)
        rows = tuple(map(tuple, np.atleast_2d(cells).tolist()))
        worst = np.argwhere(shares == shares.max())
        return Heatmap(axes, shares.shape, rows, spans, tuple(worst[0].tolist()), len(worst))


@dataclass(frozen=True)
class Diagnosis:
    kind: Symptom
    text: str
    examples: tuple[Example, ...] = ()
    accumulator_agrees: bool | None = None
    """None if the layer has no accumulator in the dump."""
    roundings: tuple[str, ...] = ()
    """The known roundings that give what was found."""
    heatmaps: tuple[Heatmap, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        examples = "; ".join(map(str, self.examples))
        return f"{self.kind}: {self.text}" + (examples and f" For example, {examples}.")
