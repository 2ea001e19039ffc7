"""Labels that a model disagrees with, the likeliest to be wrong first.

It works best on images that the model did not train on: one that has learnt a wrong label agrees with it.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from common.data.records import Detections, Record
from common.scoring.matching import overlaps
from common.scoring.parts import lie_on

SAME_PLACE = 0.5  # IoU
ABOUT_THE_PLACE = 0.3
LEAST_DOUBT = 0.4


class Suspect(NamedTuple):
    doubt: float  # from 0 to 1; a rank, not a probability
    kind: Literal["missing", "spurious", "wrong class", "loose"]
    image: int
    label: int | None  # which of the image's labels; None if one is missing
    suggested_box: np.ndarray | None
    suggested_class: int | None


def find_label_errors(records: Sequence[Record], detections: Sequence[Detections], classes: int) -> list[Suspect]:
    typical, found_share = _what_is_usual(records, detections, classes)
    suspects: list[Suspect] = []
    for image, (record, found) in enumerate(zip(records, detections)):
        sureness = found.scores / (found.scores + typical[found.labels])  # a half for a typical find of its class
        suspects += _doubted_labels(image, record, found, sureness, found_share)
        suspects += _unlabelled(image, record, found, sureness)
    return sorted((suspect for suspect in suspects if suspect.doubt >= LEAST_DOUBT), key=lambda each: -each.doubt)


def _what_is_usual(
    records: Sequence[Record], detections: Sequence[Detections], classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each class, the median score with which its labels are found, and the share that are."""
    best_scores = []
    for record, found in zip(records, detections):
        hits = (overlaps(found.boxes[:, None], record.boxes) >= SAME_PLACE) & (found.labels[:, None] == record.labels)
        best_scores.append((hits * found.scores[:, None]).max(0, initial=0))
    scores, labels = np.concatenate(best_scores), np.concatenate([record.labels for record in records])
    typical, found_share = np.full(classes, 0.5), np.zeros(classes)
    for label in np.unique(labels[scores > 0]):
        own = scores[labels == label]
        typical[label] = max(np.median(own[own > 0]), 0.1)
        found_share[label] = np.mean(own >= typical[label] / 4)
    return typical, found_share


def _doubted_labels(
    image: int, record: Record, found: Detections, sureness: np.ndarray, found_share: np.ndarray
) -> Iterator[Suspect]:
    """A model's boxes are often a little off, but it seldom sees nothing at all on a defect, or only another class.

    So those two kinds of evidence weigh more. The weights were chosen on planted errors.
    """
    iou = overlaps(found.boxes[:, None], record.boxes)
    same_class = found.labels[:, None] == record.labels
    agrees = lie_on(found.boxes, record.boxes) & same_class
    is_its_nearest = iou == iou.max(1, keepdims=True, initial=0)
    is_explained = ((iou >= SAME_PLACE) & same_class).any(1)
    for label in np.flatnonzero(~record.crowd).tolist():
        fit = iou[:, label]
        trace = (sureness * fit).max(initial=0)
        # A model that often misses this class says little by missing one more.
        options = [Suspect(found_share[record.labels[label]] / (1 + 10 * trace), "spurious", image, label, None, None)]

        rivals = sureness * ((fit >= ABOUT_THE_PLACE) & ~same_class[:, label] & ~is_explained)
        lead = rivals.max(initial=0) - sureness[agrees[:, label]].max(initial=0)
        if lead > 0:
            options.append(Suspect(min(1, 0.5 + lead), "wrong class", image, label, *_offer(found, rivals)))

        reshaped = sureness * (agrees[:, label] & is_its_nearest[:, label])
        lead = reshaped.max(initial=0) - sureness[(fit >= SAME_PLACE) & same_class[:, label]].max(initial=0)
        if lead > 0:
            misfit = 1 - fit[reshaped.argmax()]
            options.append(Suspect(min(1, 1.5 * lead * misfit), "loose", image, label, *_offer(found, reshaped)))
        yield max(options, key=lambda suspect: suspect.doubt)


def _offer(found: Detections, merits: np.ndarray) -> tuple[np.ndarray, int]:
    best = merits.argmax()
    return found.boxes[best], int(found.labels[best])


def _unlabelled(image: int, record: Record, found: Detections, sureness: np.ndarray) -> Iterator[Suspect]:
    """One suspect for each place, however many detections lie there."""
    is_free = ~lie_on(found.boxes, record.boxes).any(1) & (sureness >= LEAST_DOUBT)
    while is_free.any():
        best = (sureness * is_free).argmax()
        yield Suspect(sureness[best], "missing", image, None, *_offer(found, sureness * is_free))
        is_free &= ~lie_on(found.boxes, found.boxes[best, None])[:, 0]
        is_free[best] = False
