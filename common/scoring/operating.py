"""Choosing the thresholds: by the verdicts that they give on parts, or else class by class, by boxes."""

from collections.abc import Sequence

import numpy as np

from common.data.records import Detections, Record
from common.errors import UserError
from common.scoring.matching import ClassMatches
from common.scoring.metrics import score_curve
from common.scoring.parts import Parts
from common.settings import Wishes

DEFAULT_THRESHOLD = 0.25  # for a class that validation says nothing about
MOST_ESCAPE_COST = 10  # in false rejects
GOOD_PARTS_FOR_SCALES = 20
QUIET = 0.1  # a score; it keeps the scales of classes that never alarm from being set by noise
FAINT = 0.1  # of a typical catch's score; without a wish, no threshold goes down for a fainter one


def choose_thresholds(
    records: Sequence[Record], detections: Sequence[Detections], matches: list[ClassMatches], wishes: Wishes
) -> list[float]:
    if goes_by_part(records, wishes):
        return _thresholds_by_part(records, detections, len(matches), wishes)
    return thresholds_by_box(matches, wishes.required_recall)


def goes_by_part(records: Sequence[Record], wishes: Wishes) -> bool:
    """Refuses a wish that these parts can say nothing about."""
    has_good_parts = any(not len(record.labels) for record in records)
    if wishes.max_false_rejects is not None and not has_good_parts:
        raise UserError("max_false_rejects needs good parts in validation, and it has none. Add some, without labels.")
    if wishes.max_false_rejects is not None or wishes.min_caught is not None:
        return True
    return has_good_parts and wishes.threshold_by == "part" and not wishes.required_recall


def _thresholds_by_part(
    records: Sequence[Record], detections: Sequence[Detections], classes: int, wishes: Wishes
) -> list[float]:
    """A class that good parts are often taken for needs a higher threshold, which must not blind the others.

    So the classes keep fixed ratios. A few dozen parts could not settle a free threshold for each.
    """
    on_good_parts = [found for record, found in zip(records, detections) if not len(record.labels)]
    highest = np.zeros(classes)
    if len(on_good_parts) >= GOOD_PARTS_FOR_SCALES:
        for found in on_good_parts:
            np.maximum.at(highest, found.labels, found.scores)
    clear_of_good_parts = highest + QUIET
    scales = clear_of_good_parts / clear_of_good_parts.min()
    threshold = threshold_by_part(Parts.of(records, detections, scales), wishes)
    # Once a class is clear of the good parts, a higher threshold could only lose defects.
    return np.minimum(threshold * scales, clear_of_good_parts.clip(threshold, 1)).tolist()


def threshold_by_part(parts: Parts, wishes: Wishes) -> float:
    catches = parts.defective[parts.defective > 0]
    if not len(catches) and wishes.max_false_rejects is None:
        return DEFAULT_THRESHOLD
    options = np.unique([*catches, 1.0])  # between two of these, a lower threshold only rejects more good parts
    escapes = parts.escapes(options)
    false_rejects = parts.false_rejects(options)
    if wishes.max_false_rejects is not None:
        allowed = false_rejects / len(parts.good) <= wishes.max_false_rejects
        chosen = options[allowed].min(initial=1)
    elif wishes.min_caught is not None:
        caught = (len(parts.defective) - escapes) / len(parts.defective)
        chosen = options[caught >= min(wishes.min_caught, caught[0])].max()
    else:
        escape_cost = np.clip(len(parts.good) / len(parts.defective), 1, MOST_ESCAPE_COST)
        costs = escape_cost * escapes + false_rejects
        eligible = (options >= FAINT * np.median(catches)) & (options <= catches.max())
        chosen = options[np.where(eligible, costs, np.inf).argmin()]
    # Halfway to the next part down, which leaves most room for parts that are yet to come.
    scores = np.concatenate(parts)
    return float(chosen + scores[scores < chosen].max(initial=0)) / 2


def thresholds_by_box(matches: list[ClassMatches], required_recall: float = 0.0) -> list[float]:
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
