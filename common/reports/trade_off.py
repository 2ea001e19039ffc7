"""The chart of escapes against false rejects."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from common.figures import panels
from common.inference.evaluation import Evaluation
from common.inference.network import MIN_SCORE
from common.scoring.parts import Parts


def escapes_against_false_rejects(evaluation: Evaluation) -> Figure:
    """What the thresholds would do if all rose or fell together. With one kind of part, against the lowest of them."""
    present = np.clip(evaluation.thresholds, MIN_SCORE, 1)
    is_one_threshold = present.min() == present.max()
    parts = Parts.of(evaluation.records, evaluation.detections, present / present.min())
    scores = np.unique([*parts.defective, *parts.good, 1.0])
    thresholds = scores[scores > 0]
    escapes = 100 * parts.escapes(thresholds) / max(1, len(parts.defective))
    rejects = 100 * parts.false_rejects(thresholds) / max(1, len(parts.good))
    escape_label = f"% of {len(parts.defective)} defective parts that are missed"
    reject_label = f"% of {len(parts.good)} good parts that are rejected"

    figure, [[ax]] = panels(1, 1, 4.6, 3.7)
    if len(parts.good) and len(parts.defective):
        inspection = evaluation.metrics["inspection"]
        now = np.array([100 * inspection["falsely_rejected"], 100 * (1 - inspection["caught"])])
        reach = min(100, max(20, 2.5 * now.max()))
        ax.plot(rejects, escapes, label="other thresholds")
        span = f"{present.min():.2f}" if is_one_threshold else f"{present.min():.2f} to {present.max():.2f} by class"
        ax.plot(*now, "o", color="crimson", markersize=9, label=f"now: {span}", clip_on=False)
        if is_one_threshold:
            _name_thresholds(ax, thresholds, np.column_stack([rejects, escapes]), now, reach)
        limits = -reach / 30, reach
        ax.set(xlabel=reject_label, ylabel=escape_label, xlim=limits, ylim=limits, title="Lower left is better")
    else:
        ax.step(thresholds, rejects if len(parts.good) else escapes, where="pre")
        ax.axvline(present.min(), color="crimson", label="now")
        name = "threshold" if is_one_threshold else "the lowest of the thresholds"
        ax.set(xlabel=name, ylabel=reject_label if len(parts.good) else escape_label, xlim=(0, 1))
    ax.grid(alpha=0.3)
    ax.legend(fontsize=9, loc="upper right")
    return figure


def _name_thresholds(ax: Any, thresholds: np.ndarray, points: np.ndarray, now: np.ndarray, reach: float) -> None:
    """Round ones, where they are in view and do not crowd each other."""
    taken = [now]
    for threshold in np.arange(1, 20) / 20:
        point = points[np.searchsorted(thresholds, threshold)]
        if point.max() < reach and all(np.abs(point - other).max() > reach / 9 for other in taken):
            ax.plot(*point, ".", color="C0")
            ax.annotate(f"{threshold:g}", point, (4, 4), textcoords="offset points", size=8, color="C0")
            taken.append(point)
