"""What an inspection line would do. A part is an image, and any detection in it rejects it.

A defective part counts as caught only if a detection lies on one of its defects, whatever class that names. One that is
rejected for something else was lucky, and the next like it will escape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from common.data.records import Detections, Record
from common.scoring.matching import overlaps
from common.scoring.rates import exact_interval

LEAST_IOU = 0.1  # a detection lies on a defect if they overlap by this,
LEAST_INSIDE = 0.5  # or if this share of the detection is inside it


class Parts(NamedTuple):
    """The highest threshold that still stops each part; 0 if none does. A class's own is this times its scale."""

    defective: np.ndarray  # by the best detection that lies on a defect
    good: np.ndarray  # by the best of all

    @classmethod
    def of(cls, records: Sequence[Record], detections: Sequence[Detections], scales: np.ndarray) -> "Parts":
        defective, good = [], []
        for record, found in zip(records, detections):
            scores = found.scores / scales[found.labels]
            if len(record.labels):
                defective.append(scores[lie_on(found.boxes, record.boxes).any(1)].max(initial=0))
            else:
                good.append(scores.max(initial=0))
        return cls(np.array(defective, np.float64), np.array(good, np.float64))

    def escapes(self, thresholds: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.sort(self.defective), thresholds)

    def false_rejects(self, thresholds: np.ndarray) -> np.ndarray:
        return len(self.good) - np.searchsorted(np.sort(self.good), thresholds)


def lie_on(found: np.ndarray, defects: np.ndarray) -> np.ndarray:
    """(detections, defects)."""
    inside = overlaps(found[:, None], defects, crowd=True)
    return (overlaps(found[:, None], defects) >= LEAST_IOU) | (inside >= LEAST_INSIDE)


def inspect(records: Sequence[Record], detections: Sequence[Detections], thresholds: Sequence[float]) -> dict[str, Any]:
    """`inspection` in `evaluate --json`. A rate with no parts behind it is None."""
    defective = np.array([len(record.labels) > 0 for record in records])
    kept = [found.above(thresholds) for found in detections]
    rejected = np.array([len(found.labels) > 0 for found in kept])
    caught = np.array([lie_on(found.boxes, record.boxes).any() for record, found in zip(records, kept)])
    return {
        "defective_parts": int(defective.sum()),
        **_rate("caught", caught[defective]),
        "rejected_by_luck": int((defective & rejected & ~caught).sum()),
        "good_parts": int((~defective).sum()),
        **_rate("falsely_rejected", rejected[~defective]),
    }


def _rate(name: str, flags: np.ndarray) -> dict[str, Any]:
    count, of = int(flags.sum()), len(flags)
    return {
        name: count / of if of else None,
        f"{name}_parts": count,
        f"{name}_interval": list(exact_interval(count, of)) if of else None,
    }
