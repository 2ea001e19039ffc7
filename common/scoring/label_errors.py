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
LEAST_DOUBT = 0.2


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
    iou = overlaps(found.boxes[:, None], record.boxes)
    near = lie_on(found.boxes, record.boxes)
    same_class = found.labels[:, None] == record.labels
    is_explained = ((iou >= SAME_PLACE) & same_class).any(1)
    for label in np.flatnonzero(~record.crowd).tolist():
        in_place = iou[:, label] >= SAME_PLACE
        support = sureness[in_place & same_class[:, label]].max(initial=0)
        anything = sureness[near[:, label]].max(initial=0)
        # A model that often misses this class says little by missing one more.
        spurious = 0.6 * found_share[record.labels[label]] * (1 - 2 * anything) ** 2 * (anything < 0.5)
        options = [Suspect(spurious, "spurious", image, label, None, None)]
        rivals = {"wrong class": in_place & ~same_class[:, label], "loose": near[:, label] & same_class[:, label]}
        for kind, candidates in rivals.items():
            offers = sureness * (candidates & ~is_explained)
            if offers.any():
                best = offers.argmax()
                suggestion = found.boxes[best], int(found.labels[best])
                options.append(Suspect(offers[best] - support, kind, image, label, *suggestion))  # type: ignore[arg-type]
        yield max(options, key=lambda suspect: suspect.doubt)


def _unlabelled(image: int, record: Record, found: Detections, sureness: np.ndarray) -> Iterator[Suspect]:
    """One suspect for each place, however many detections lie there."""
    is_free = ~lie_on(found.boxes, record.boxes).any(1) & (sureness >= LEAST_DOUBT)
    while is_free.any():
        best = (sureness * is_free).argmax()
        yield Suspect(sureness[best], "missing", image, None, found.boxes[best], int(found.labels[best]))
        is_free &= ~lie_on(found.boxes, found.boxes[best, None])[:, 0]
        is_free[best] = False
