"""Figures without pyplot, so that they need no display and keep no state."""

import io
from typing import Any

from matplotlib.figure import Figure


def panels(rows: int, columns: int, width: float = 3.7, height: float = 3.2) -> tuple[Figure, Any]:
    figure = Figure((columns * width, rows * height), dpi=100, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
