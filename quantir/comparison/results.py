"""What a comparison found."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from quantir.comparison.diagnosis.causes import Diagnosis
from quantir.comparison.diagnosis.saturation import Saturation
from quantir.comparison.differences import Difference

FORMAT_VERSION = 1


class Status(StrEnum):
    """From best to worst."""

    IDENTICAL = "identical"
    CLOSE = "close"
    UNCHECKED = "unchecked"
    MISMATCH = "mismatch"


class Evidence(StrEnum):
    """What a comparison has seen of a layer."""

    JUDGED = "judged"
    SUMS = "sums"
    """Its accumulator was judged, but not what it makes of that."""
    MISSING = "missing"
    UNCHECKED = "unchecked"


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
    undecided: bool = False
    """Whether it is unchecked, and differs in a way that a fault could cause."""

    def other_tensor(self, difference: Difference | None) -> str:
        """The tensor that differs, unless it is the one result: an accumulator, for example."""
        if difference and difference.differing and self.outputs != (difference.tensor,):
            return difference.tensor
        return ""

    def format_difference(self, difference: Difference | None) -> str:
        tensor = self.other_tensor(difference)
        return f"{difference}, in '{tensor}'" if tensor else str(difference or "")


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
    layers: tuple[tuple[str, Evidence], ...] = field(default=(), repr=False)
    unknown_names: tuple[str, ...] = ()
    """Those in the dump that match no tensor of the model."""
    objections: tuple[str, ...] = ()
    """What keeps it from passing, other than a mismatch."""

    @property
    def ok(self) -> bool:
        return self.first_mismatch is None and not self.objections

    @property
    def layers_judged(self) -> int:
        return sum(evidence is Evidence.JUDGED for _, evidence in self.layers)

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
            verdict += "; ".join(
                filter(None, (first.format_difference(first.difference), first.note))
            )
        else:
            verdict = "No node differs beyond its bound" if self.ok else "Not passed"
        verdict += "".join(f". {text[0].upper()}{text[1:]}" for text in self.objections)
        if self.nan_origin:
            verdict += f". The outputs hold NaN on both sides, which began at {self.nan_origin}"
        verdict += f". Layers judged: {self.layers_judged} of {len(self.layers)}"
        if sums := sum(evidence is Evidence.SUMS for _, evidence in self.layers):
            verdict += f", and {sums} by their sums alone"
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
            "layers_judged": self.layers_judged,
            **asdict(self, dict_factory=_plain),
        }


def _plain(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    data = {key: value for key, value in fields if key != "heatmaps"}
    if "differing" in data:
        data["snr_db"] = Difference(**data).snr_db
    return {
        key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in data.items()
    }
