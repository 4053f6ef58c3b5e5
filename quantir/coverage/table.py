"""The coverage table, as the test suite last measured it."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from itertools import groupby

FORMAT_VERSION = 1
FILE_NAME = "table.json"
STATUSES = ("verified", "partial", "untested", "missing")
_OWN_ORACLE = "only our own numpy"
_ON_CPU = "ONNX Runtime runs {} on a CPU"


@dataclass(frozen=True)
class Row:
    group: str
    domain: str
    operator: str
    standard: bool
    versions: list[int]
    """The versions of the schema that quantir imports, each named by its first opset."""
    status: str
    oracles: list[str]
    """What the cases that pass are compared with."""
    passed: int
    total: int
    limits: list[str]
    converter: str | None = None
    """The converter's file in the repository. None if there is only a function body, or nothing."""
    pairings: list[int] = field(default_factory=list)
    """How many pairings of types have a case, and how many the newest version allows."""
    integers: str = ""
    lowers: str = ""
    writers: dict[str, str] = field(default_factory=dict)
    onnxruntime_cpu: bool = False

    @property
    def self_checked(self) -> bool:
        """Whether nothing from outside the project confirms how the operator is read."""
        return self.oracles == ["numpy"]

    @property
    def is_gap(self) -> bool:
        return self.status == "missing" and self.onnxruntime_cpu

    def cells(self, writers: Iterable[str]) -> dict[str, str]:
        """By the column's heading."""
        return {
            "Operator": self.operator,
            "Standard": "yes" if self.standard else f"no ({self.domain or 'default domain'})",
            "Opsets": ", ".join(map(str, self.versions)),
            "Status": self.status,
            "Oracle": _OWN_ORACLE if self.self_checked else ", ".join(self.oracles),
            "Cases": f"{self.passed}/{self.total}" if self.total else "",
            "Pairings": "/".join(map(str, self.pairings)),
            "Integers": self.integers,
            "Lowers": self.lowers,
            **{name: self.writers.get(name, "") for name in writers},
            "Limits": "; ".join([_ON_CPU.format("it")] * self.is_gap + self.limits),
        }


def cells_of(rows: Sequence[Row]) -> list[dict[str, str]]:
    """With a column for each writer that any of the rows has met."""
    writers = dict.fromkeys(name for row in rows for name in row.writers)
    return [row.cells(writers) for row in rows]


def shipped_rows() -> list[Row]:
    stored = json.loads(files("quantir.coverage").joinpath(FILE_NAME).read_bytes())
    return [Row(**row) for row in stored["rows"]]


def grouped(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {group: list(members) for group, members in groupby(rows, lambda row: row.group)}


def tally(rows: Sequence[Row]) -> str:
    counts = Counter(row.status for row in rows)
    text = ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])
    if gaps := sum(row.is_gap for row in rows):
        text += f" ({_ON_CPU.format(gaps)})"
    own = sum(row.self_checked for row in rows)
    return f"{text}; {own} checked against {_OWN_ORACLE}" if own else text


def as_json(rows: Sequence[Row]) -> str:
    lines = ",\n".join(json.dumps(asdict(row)) for row in rows)  # a row a line, for short diffs
    return f'{{"version": {FORMAT_VERSION}, "rows": [\n{lines}\n]}}\n'


def as_markdown(rows: Sequence[Row]) -> str:
    def line(cells: Iterable[str]) -> str:
        escaped = (cell.replace("|", r"\|").replace("<", r"\<") for cell in cells)
        return f"| {' | '.join(escaped)} |"

    lines = [
        "# Operator coverage",
        "",
        "Generated from the operators' schemas and the results of the tests: do not edit.",
        "[The manual](docs/operator-table.md) explains the columns. A name links to its converter.",
    ]
    for group, members in grouped(rows).items():
        lines += ["", f"## {group}", "", f"{tally(members)}.", ""]
        table = cells_of(members)
        lines += [line(table[0]), line(["---"] * len(table[0]))]
        for row, cells in zip(members, table, strict=True):
            if row.converter:
                cells["Operator"] = f"[{row.operator}]({row.converter})"
            lines.append(line(cells.values()))
    return "\n".join(lines) + "\n"
