"""Prints rows in aligned columns. No name is cut short or read as markup, so each can be copied."""

from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len

from quantir.runtime.ir.printer import printable

_WIDEST = 60  # a longer cell pushes its own row along, and not all the others


def print_columns(
    header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Collection[int] = ()
) -> None:
    """The columns at the positions `numeric` are aligned to the right."""
    table = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(cell_len, column)), _WIDEST) for column in zip(*table, strict=True)]
    for row in table:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (
            gap + cell if column in numeric else cell + gap
            for column, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
        print("  ".join(cells).rstrip())
