"""What a comparison found."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from quantir.comparison.diagnosis import Diagnosis
from quantir.comparison.differences import Difference
from quantir.comparison.saturation import Saturation

FORMAT_VERSION = 1


class Status(StrEnum):
    """From best to worst."""

    IDENTICAL = "identical"
    CLOSE = "close"
    UNCHECKED = "unchecked"
    MISMATCH = "mismatch"


@dataclass(frozen=True)
class NodeComparison:
    name: str
    """The node's name, or else that of its first output."""
    operator: str
    outputs: tuple[str, ...]
    status: Status
    difference: Difference | None = None
    """With the same inputs on both sides, for the output that fares worst."""
    note: str = ""
    drift: Difference | None = None
    """With each side on its own results. None where a fused kernel never makes the tensor."""
    quantization_error: Difference | None = None
    """Against the float original, in real values."""
    diagnosis: Diagnosis | None = None
    """For a mismatch: what kind of fault it looks like."""


@dataclass(frozen=True)
class Comparison:
    baseline: str
    kernels: str
    nodes: tuple[NodeComparison, ...] = field(repr=False)
    """In the order in which they run. A subgraph's come before their holder. Constants are data."""
    outputs: tuple[Difference, ...]
    """The drift of the model's outputs."""
    saturation: Saturation = field(repr=False)
    notes: tuple[str, ...] = ()
    nan_origin: str = ""
    """If an output holds NaN on both sides: the node or the input at which that began."""
    dumped: bool = False
    """Whether the baseline is a dump. Then `saturation` is not examined, and stays empty."""

    @property
    def ok(self) -> bool:
        """Whether some node was checked, and none differs."""
        return self.first_mismatch is None and self.counts[Status.UNCHECKED] < len(self.nodes)

    @property
    def first_mismatch(self) -> NodeComparison | None:
        return next((node for node in self.nodes if node.status is Status.MISMATCH), None)

    @property
    def counts(self) -> dict[Status, int]:
        counts = Counter(node.status for node in self.nodes)
        return {status: counts[status] for status in Status}

    def __str__(self) -> str:
        if first := self.first_mismatch:
            verdict = f"The first node that differs is '{first.name}' ({first.operator}): "
            verdict += "; ".join(filter(None, (str(first.difference), first.note)))
        elif not self.ok:
            verdict = "No node could be checked"
        else:
            verdict = "No node differs beyond its bound"
        if undecided := [n for n in self.nodes if n.status is Status.UNCHECKED and n.difference]:
            verdict += f". The difference in {len(undecided)} could not be judged, first in"
            verdict += f" '{undecided[0].name}': {undecided[0].difference}"
        if self.nan_origin:
            verdict += f". The outputs hold NaN on both sides, which began at {self.nan_origin}"
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        return f"{verdict}. {len(self.nodes)} nodes against {self.baseline}: {counts}."

    def to_json(self) -> dict[str, Any]:
        """Plain data. JSON has no infinity, so an unbounded error is null."""
        first = self.first_mismatch
        return {
            "version": FORMAT_VERSION,
            "ok": self.ok,
            "first_mismatch": first and first.name,
            "counts": {status.value: count for status, count in self.counts.items()},
            **asdict(self, dict_factory=_plain),
        }


def _plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    data = {key: value for key, value in fields if key != "heatmaps"}
    if "differing" in data:
        data["snr_db"] = Difference(**data).snr_db
    return {
        key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in data.items()
    }
