"""Numbers and tables as text."""

import unicodedata
from collections.abc import Sequence
from typing import Any


def percent(value: float | None) -> str:
    return "-" if value is None else f"{100 * value:.1f}"


def table(rows: Sequence[Sequence[Any]]) -> str:
    """Aligned text: the first column to the left, the others to the right."""

    def width(text: str) -> int:
        return sum(1 + (unicodedata.east_asian_width(letter) in "WF") for letter in text)

    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(width, column)) for column in zip(*cells)]
    lines = []
    for row in cells:
        first, *rest = (" " * (full - width(cell)) for cell, full in zip(row, widths))
        lines.append("  ".join([row[0] + first, *(gap + cell for gap, cell in zip(rest, row[1:]))]).rstrip())
    return "\n".join(lines)


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run text that starts like a formula; the apostrophe keeps it text."""
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) else text
