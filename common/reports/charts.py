"""The charts of a report."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from common.data.draw import class_colour
from common.figures import panels
from common.fonts import legible
from common.scoring.matching import ClassMatches
from common.scoring.metrics import RECALL_POINTS, precision_at_recall_points, score_curve


def show_names(texts: Iterable[Text], names: Sequence[str], stand_in: str = "class", first: int = 0) -> None:
    """Users' names go in as plain text, never as mathematics, and in a font that has their letters."""
    for index, (text, name) in enumerate(zip(texts, names), first):
        shown, font = legible(name if len(name) <= 40 else name[:39] + "…", f"{stand_in} {index}")
        text.set(text=shown, parse_math=False, fontproperties=FontProperties(fname=font, size=9))


def training_curves(history: list[dict[str, Any]]) -> Figure:
    figure, [axes] = panels(1, 3)
    scores = {"map50": "mAP50", "map": "mAP50:95", "unseen_map50": "mAP50, unseen", "unseen_map": "mAP50:95, unseen"}
    losses = {key: key.removeprefix("loss/") for key in history[0] if key.startswith("loss/")}
    epochs, marker = [line["epoch"] for line in history], "." if len(history) < 20 else ""
    charts = (("validation (%)", scores, 100), ("training loss", losses, 1), ("learning rate", {"lr": ""}, 1))
    for ax, (title, series, scale) in zip(axes, charts):
        for key, name in series.items():
            if any(line.get(key) for line in history) or key == "map50":
                ax.plot(epochs, np.array([line.get(key) for line in history], float) * scale, marker=marker, label=name)
        ax.set(title=title, xlabel="epoch", ylim=(0, None))
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        ax.grid(alpha=0.3)
        if ax.get_legend_handles_labels()[0]:
            ax.legend(fontsize=9)
    return figure


def precision_and_f1(matches: list[ClassMatches], classes: list[str], thresholds: Sequence[float]) -> Figure:
    figure, [(left, right)] = panels(1, 2, 5.5, 3.8)
    lines = []
    for label, (own, threshold) in enumerate(zip(matches, thresholds)):
        colour, curve = np.array(class_colour(label)) / 255, score_curve(own)
        lines += left.plot(RECALL_POINTS, precision_at_recall_points(own)[0], color=colour)
        right.plot(curve.scores, curve.f1, color=colour)
        right.plot(threshold, score_curve(own, np.array([threshold])).f1, "o", color=colour)
    left.set(title="precision at IoU 0.5", xlabel="recall")
    right.set(title="F1; dots mark the thresholds", xlabel="score threshold")
    for ax in (left, right):
        ax.set(xlim=(0, 1), ylim=(0, 1.03))
        ax.grid(alpha=0.3)
    if len(classes) <= 20:
        show_names(figure.legend(lines, ["x"] * len(lines), loc="outside right upper").get_texts(), classes)
    return figure


def confusion_matrix(counts: np.ndarray, classes: list[str]) -> Figure:
    side = min(14, 3.2 + 0.4 * len(counts))
    figure, [[ax]] = panels(1, 1, side + 0.5, side)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*np.nonzero(counts)):
        colour = "white" if shares[row, column] > 0.55 else "black"
        ax.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=9)
    ax.set(xlabel="predicted", ylabel="labelled", title="at the thresholds, IoU 0.5")
    name_ticks(ax, [*classes, "nothing"])
    name_ticks(ax, [*classes, "nothing"], "y")
    return figure


def name_ticks(ax: Any, names: Sequence[str], axis: str = "x", stand_in: str = "class") -> None:
    """Ticks at 0, 1, 2, ... under users' names."""
    slant = {"rotation": 35, "ha": "right"} if axis == "x" else {}
    ticks = getattr(ax, f"{axis}axis")
    ticks.set_ticks(range(len(names)), ["x"] * len(names), **slant)
    show_names(texts := ticks.get_ticklabels(), names, stand_in)
    ticks.set_ticklabels([text.get_text() for text in texts])  # or drawing would put the placeholders back
