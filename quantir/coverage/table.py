"""The coverage table, as the test suite last measured it."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from itertools import groupby

FORMAT_VERSION = 1
FILE_NAME = "table.json"
STATUSES = ("verified", "partial", "untested", "missing")
COLUMNS = ("Operator", "Standard", "Opsets", "Status", "Oracle", "Cases", "Limits")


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
    passed: int
    total: int
    limits: list[str]

    def cells(self) -> tuple[str, ...]:
        return (
            self.operator,
            "yes" if self.standard else f"no ({self.domain or 'default domain'})",
            ", ".join(map(str, self.versions)),
            self.status,
            ", ".join(self.oracles),
            f"{self.passed}/{self.total}" if self.total else "",
            "; ".join(self.limits),
        )


def shipped_rows() -> list[Row]:
    stored = json.loads(files("quantir.coverage").joinpath(FILE_NAME).read_bytes())
    return [Row(**row) for row in stored["rows"]]


def grouped(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {group: list(members) for group, members in groupby(rows, lambda row: row.group)}


def tally(rows: Sequence[Row]) -> str:
    counts = Counter(row.status for row in rows)
    return ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])


def as_json(rows: Sequence[Row]) -> str:
    lines = ",\n".join(json.dumps(asdict(row)) for row in rows)  # a row a line, for short diffs
    return f'{{"version": {FORMAT_VERSION}, "rows": [\n{lines}\n]}}\n'


def as_markdown(rows: Sequence[Row]) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (cell.replace("|", r"\|").replace("<", r"\<") for cell in cells)
        return f"| {' | '.join(escaped)} |"

    lines = [
        "# Operator coverage",
        "",
        "Generated from the operators' schemas and the results of the tests: do not edit.",
        "[docs/coverage.md](docs/coverage.md) explains the columns.",
    ]
    for group, members in grouped(rows).items():
        lines += ["", f"## {group}", "", f"{tally(members)}.", ""]
        lines += [line(COLUMNS), line(["---"] * len(COLUMNS))]
        lines += [line(row.cells()) for row in members]
    return "\n".join(lines) + "\n"
