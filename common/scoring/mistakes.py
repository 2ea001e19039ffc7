"""What a detector got wrong at its thresholds: confusions, misses and false alarms."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from common.data.records import Detections, Record
from common.scoring.matching import overlaps


class Mistake(NamedTuple):
    confidence: float  # of the false alarm; for a miss, of the best detection that would have found it
    image: int
    box: np.ndarray
    label: int


class Mistakes(NamedTuple):
    confusion: np.ndarray  # (K + 1, K + 1): labelled class by predicted class; the last is the background
    misses: list[Mistake]  # least noticed first
    false_alarms: list[Mistake]  # most confident first


def find_mistakes(records: Sequence[Record], detections: Sequence[Detections], thresholds: Sequence[float]) -> Mistakes:
    background = len(thresholds)
    result = Mistakes(np.zeros((background + 1, background + 1), int), [], [])
    for image, (record, everything) in enumerate(zip(records, detections)):
        found = everything.above(thresholds)
        found = found.where(np.argsort(-found.scores, kind="stable"))
        iou = overlaps(found.boxes[:, None], record.boxes, record.crowd)
        same_class = found.labels[:, None] == record.labels
        owner = np.full(len(record.labels), -1)
        for allowed in (same_class, ~same_class):  # a label is confused only if nothing of its own class found it
            for index in np.setdiff1d(np.arange(len(iou)), owner):
                offers = iou[index] * (allowed[index] & (owner < 0) & ~record.crowd)
                if offers.max(initial=0) >= 0.5:
                    owner[offers.argmax()] = index
        predicted = np.append(found.labels, background)[owner]
        np.add.at(result.confusion, (record.labels[~record.crowd], predicted[~record.crowd]), 1)
        for box, label in zip(
            *(x[(predicted != record.labels) & ~record.crowd] for x in (record.boxes, record.labels))
        ):
            near = (overlaps(everything.boxes, box) >= 0.5) & (everything.labels == label)
            result.misses.append(Mistake(everything.scores[near].max(initial=0), image, box, label))
        for index in np.setdiff1d(np.flatnonzero(~((iou >= 0.5) & record.crowd).any(1)), owner):
            result.confusion[background, found.labels[index]] += 1
            result.false_alarms.append(Mistake(found.scores[index], image, found.boxes[index], found.labels[index]))
    result.misses.sort(key=lambda mistake: mistake.confidence)
    result.false_alarms.sort(key=lambda mistake: -mistake.confidence)
    return result
