"""Numbers and tables as text."""

import csv
import io
import re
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


def markdown_text(text: str) -> str:
    """An underscore inside a word means nothing to Markdown, so names keep theirs."""
    return re.sub(r"[\\`*|<>&~$]|(?<!\w)_|_(?!\w)|(?<=\])[(\[]", r"\\\g<0>", " ".join(text.split()))


def markdown_table(cells: Sequence[Sequence[str]]) -> str:
    rows = [[markdown_text(cell) for cell in row] for row in cells]
    rows.insert(1, ["---"] + ["---:"] * (len(rows[0]) - 1))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def csv_table(cells: Sequence[Sequence[str]]) -> bytes:
    """With the mark that makes Excel read it as UTF-8. Signed numbers stay numbers."""
    rows = ([cell if re.fullmatch(r"[+-]?\d+\.\d+", cell) else spreadsheet_text(cell) for cell in row] for row in cells)
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": "$<$", ">": "$>$", "±": r"$\pm$", "×": r"$\times$", "λ": r"$\lambda$", "γ": r"$\gamma$"}


def latex_table(cells: Sequence[Sequence[str]], caption: str) -> str:
    def escaped(text: str) -> str:
        return "".join(LATEX.get(letter, letter) for letter in " ".join(text.split()))

    head, *body = (" & ".join(map(escaped, row)) + r" \\" for row in cells)
    start = [
        r"\begin{table}",
        rf"\caption{{{escaped(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
    ]
    return "\n".join([*start, head, r"\hline", *body, r"\end{tabular}", r"\end{table}", ""])
