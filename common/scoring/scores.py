"""A split's scores, from its labels and detections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from common.data.records import Dataset, Detections, Record
from common.scoring.matching import ClassMatches, match
from common.scoring.metrics import at_best_f1, average_precision, coco_summary, mean, score_curve
from common.scoring.operating import DEFAULT_THRESHOLD
from common.scoring.parts import inspect


def score(
    records: Sequence[Record], detections: Sequence[Detections], classes: list[str], leaked: np.ndarray
) -> tuple[list[ClassMatches], dict[str, Any]]:
    """COCO's twelve numbers, precision and recall; and if some images leak, the scores on the others."""
    matches = match(records, detections, len(classes))
    precision, recall = at_best_f1(matches)
    metrics = coco_summary(matches) | {"precision": mean(precision), "recall": mean(recall)}
    if leaked.any():
        unseen = average_precision(matches, weights=(~leaked).astype(np.int32))
        metrics |= {"unseen_map50": mean(unseen[:, 0]), "unseen_map": mean(unseen)}
    return matches, metrics


def per_class(
    matches: list[ClassMatches], classes: list[str], thresholds: Sequence[float]
) -> dict[str, dict[str, Any]]:
    """Precision and recall are those at the class's own threshold."""
    table = {}
    for name, matched, ap, threshold in zip(classes, matches, average_precision(matches), thresholds):
        point = score_curve(matched, np.array([threshold]))
        table[name] = {
            "labels": int(matched.labelled[0].sum()),
            "ap50": mean(ap[:1]),
            "ap": mean(ap),
            "threshold": threshold,
            "calibrated": threshold != DEFAULT_THRESHOLD,
            "precision": mean(point.precision),
            "recall": mean(point.recall),
        }
    return table


def full_report(
    dataset: Dataset, split: str, detections: Sequence[Detections], leaked: np.ndarray, thresholds: Sequence[float]
) -> dict[str, Any]:
    """What `evaluate --json` writes."""
    records = dataset.split(split)
    matches, metrics = score(records, detections, dataset.classes, leaked)
    about = {"split": split, "cut": split in dataset.cut, "images": len(records), "leaked": int(leaked.sum())}
    classes = per_class(matches, dataset.classes, thresholds)
    inspection = inspect(records, detections, thresholds)
    return about | {"out_of_fold": False} | metrics | {"classes": classes, "inspection": inspection}
