"""Text for a terminal."""

from collections.abc import Container, Iterable, Sequence

UNLIMITED_WIDTH = 1 << 20
"""For a console whose lines rich must neither wrap nor cut."""


def plain(text: str) -> str:
    """A name from a file or from another job may hold line breaks or a terminal's escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def columns(rows: Iterable[Sequence[str]], *, right: Container[int] = ()) -> list[str]:
    """A line for each row, however long. `right` has the positions of the columns to align that way."""
    # Most programs print no table, and should not wait for rich to be imported.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    for at, column in enumerate(table.columns):
        column.justify, column.no_wrap = "right" if at in right else "left", True
    lines = Console(width=UNLIMITED_WIDTH, force_jupyter=False).render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
