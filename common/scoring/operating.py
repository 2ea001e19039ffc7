"""Operating points: a threshold for each class, and what an inspection line would do with them."""

from collections.abc import Sequence

import numpy as np

from common.data.records import Detections, Record
from common.scoring.matching import ClassMatches
from common.scoring.metrics import score_curve

DEFAULT_THRESHOLD = 0.25  # for a class that validation says nothing about


def choose_thresholds(matches: list[ClassMatches], required_recall: float = 0.0) -> list[float]:
    """For each class the threshold of best F1, among those that reach the required recall, or else come nearest."""
    thresholds = []
    for own in matches:
        curve = score_curve(own, np.unique(own.scores).astype(np.float64)[::-1])
        if not (curve.recall > 0).any():
            thresholds.append(DEFAULT_THRESHOLD)
            continue
        best = np.where(curve.recall >= min(required_recall, curve.recall[-1]), curve.f1, -1).argmax()
        # Halfway to the next score down, so that rounding on another device does not lose the last hit.
        thresholds.append(float(curve.scores[best : best + 2].mean()))
    return thresholds


def inspect(
    records: Sequence[Record], detections: Sequence[Detections], thresholds: Sequence[float]
) -> dict[str, float | None]:
    """A part is an image, and it is rejected if anything is detected in it."""
    defective = np.array([len(record.labels) > 0 for record in records])
    rejected = np.array([len(found.above(thresholds).labels) > 0 for found in detections])
    return {
        "defective_parts": int(defective.sum()),
        "caught": float(rejected[defective].mean()) if defective.any() else None,
        "good_parts": int((~defective).sum()),
        "falsely_rejected": float(rejected[~defective].mean()) if not defective.all() else None,
    }
