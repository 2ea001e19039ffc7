"""Scoring a split: detect on every image exactly once, match, summarise."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from common.data.records import Dataset, Detections, Record, match_classes
from common.engine.runtime import Runtime
from common.errors import UserError
from common.evaluation.matching import ClassMatches, match
from common.evaluation.metrics import at_best_f1, average_precision, coco_summary, mean, score_curve
from common.evaluation.operating import DEFAULT_THRESHOLD, inspect
from common.inference.predictor import Predictor


def detect_split(predictor: Predictor, records: Sequence[Record], runtime: Runtime) -> list[Detections]:
    """Ranks take whole batches in turn, so each image meets the same batch, and the same rounding, in any world."""
    owners = np.arange(len(records)) // predictor.batch_size % runtime.world_size
    own = [record.path for record, owner in zip(records, owners) if owner == runtime.rank]
    shards = [iter(shard) for shard in runtime.gather(predictor.all_detections(own))]
    return [next(shards[owner]) for owner in owners]


def detect_as(
    classes: list[str], predictor: Predictor, records: Sequence[Record]
) -> tuple[list[Detections], list[float]]:
    """Detections and thresholds under a data set's classes, which are matched to the model's by name."""
    known = match_classes(classes, predictor.classes)
    labelled = np.unique(np.concatenate([record.labels for record in records]))
    if unknown := [classes[label] for label in labelled if known[label] < 0]:
        raise UserError(
            f"The model does not know {', '.join(unknown)}: its classes are {', '.join(predictor.classes)}. "
            "Classes are matched by name, so name them alike in the data set's classes.txt or data.yaml."
        )
    theirs = np.array(match_classes(predictor.classes, classes))
    detections = [
        found._replace(labels=theirs[found.labels]).where(theirs[found.labels] >= 0)
        for found in predictor.all_detections(record.path for record in records)
    ]
    return detections, [predictor.thresholds[label] if label >= 0 else DEFAULT_THRESHOLD for label in known]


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
    for name, own, ap, threshold in zip(classes, matches, average_precision(matches), thresholds):
        point = score_curve(own, np.array([threshold]))
        table[name] = {
            "labels": int(own.labelled[0].sum()),
            "ap50": mean(ap[:1]),
            "ap": mean(ap),
            "threshold": threshold,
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
    classes, inspection = per_class(matches, dataset.classes, thresholds), inspect(records, detections, thresholds)
    return about | metrics | {"classes": classes, "inspection": inspection}
