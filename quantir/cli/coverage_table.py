"""Prints the coverage table, or the rows of some operators."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from quantir.coverage import table
from quantir.coverage.lookup import all_rows, rows_named
from quantir.runtime.ir.printer import printable
from quantir.scaffolding.schemas import qualified_name

_PIPED_WIDTH = 240
_FULL_WIDTH = 160
_NARROW_COLUMNS = ("Operator", "Standard", "Opsets", "Status", "Oracle", "Cases", "Limits")
_UNBROKEN = ("Operator", "Status", "Cases")
_COLOURS = {"verified": "green", "partial": "yellow", "untested": "magenta", "missing": "red"}


def show_table(as_json: bool) -> int:
    if as_json:
        print(table.as_json(all_rows()), end="")
    else:
        _print_table(all_rows())
    return 0


def show_operators(names: Sequence[str], as_json: bool) -> int:
    rows = [row for name in names for row in rows_named(name)]
    if as_json:
        print(table.as_json(rows), end="")
    else:
        print("\n".join(map(printable, _operator_lines(rows))))
    imported = {row.operator for row in rows if row.status != "missing"}
    return 0 if all(row.operator in imported for row in rows) else 1


def _print_table(rows: Sequence[table.Row]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    is_wide = console.width >= _FULL_WIDTH
    for group, members in table.grouped(rows).items():
        cells = table.cells_of(members)
        names = list(cells[0] if is_wide else _NARROW_COLUMNS)
        shown = Table(
            *(Column(name, overflow="fold", no_wrap=name in _UNBROKEN) for name in names),
            title=f"{group}: {table.tally(members)}",
            title_justify="left",
            title_style="bold",
            box=box.SIMPLE_HEAD,
            collapse_padding=True,
        )
        for row in cells:
            shown.add_row(*(Text(printable(row[n]), _COLOURS.get(row[n], "")) for n in names))
        console.print(shown)
    if not is_wide:
        console.print("For all the columns, widen the terminal or name an operator.")


def _operator_lines(rows: Sequence[table.Row]) -> Iterator[str]:
    for index, row in enumerate(rows):
        yield from [""] if index else []
        yield qualified_name(row.domain, row.operator)
        _, *fields = *row.cells(row.writers).items(), ("Converter", row.converter)
        yield from (f"  {name:<10} {cell}" for name, cell in fields if cell)
