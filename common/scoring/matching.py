"""COCO's greedy matching of detections to labels, for all images, classes, thresholds and size ranges at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from common.data.records import Detections, Record

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
MAX_DETECTIONS = 300  # that a detector gives for an image
MAX_SCORED = 100  # of a class in an image, as in COCO
MAX_PAIRS = 1 << 18  # compared at a time, which bounds the memory and stays in the cache


@dataclass
class ClassMatches:
    """One class's D detections, best first. Only the C that overlap a label enough to ever match have rows in
    `hit` and `counted`, whose other axes are (area range, IoU threshold)."""

    images: np.ndarray  # (D,)
    scores: np.ndarray  # (D,)
    ranks: np.ndarray  # (D,) among the class's detections in their image
    in_range: np.ndarray  # (4, D) an unmatched detection counts as false only in its own size range
    candidates: np.ndarray  # (C,) indices into the above
    hit: np.ndarray  # (4, 10, C)
    counted: np.ndarray  # (4, 10, C) a hit or a false alarm, rather than ignored
    labelled: np.ndarray  # (4, images) how many labels there are to find


class _Labels(NamedTuple):
    """Of all images in a row, and so in the order of their images."""

    images: np.ndarray
    classes: np.ndarray
    boxes: np.ndarray
    crowd: np.ndarray
    areas: np.ndarray


class _Found(NamedTuple):
    images: np.ndarray
    classes: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray


class _Pairs(NamedTuple):
    """A detection and a label of one image that overlap enough to match at the lowest threshold."""

    detection: np.ndarray
    label: np.ndarray
    iou: np.ndarray


def match(records: Sequence[Record], detections: Sequence[Detections], num_classes: int) -> list[ClassMatches]:
    """The matches keep their images, so any subset or resample of the images can be scored without matching again."""
    labels = _Labels(*_in_a_row(records, "labels", "boxes", "crowd", "areas"))
    found = _Found(*_in_a_row(detections, "labels", "boxes", "scores"))
    by_class = np.argsort(found.classes.astype(np.int16), kind="stable")
    class_ends = np.bincount(found.classes, minlength=num_classes).cumsum()
    most_of_a_class = max(np.bincount(record.labels[~record.crowd]).max(initial=0) for record in records)
    cap = MAX_SCORED if most_of_a_class <= MAX_SCORED else 2 * most_of_a_class
    matches = []
    for number, rows in enumerate(np.split(by_class, class_ends[:-1])):
        # Equal scores stay in the order of their images, as in pycocotools.
        best_first = rows[np.argsort(-found.scores[rows], kind="stable")]
        ranks = _ranks(found.images[best_first])
        within_cap = ranks < cap
        class_found = _Found(*(column.take(best_first[within_cap], 0) for column in found))
        class_labels = _Labels(*(column[labels.classes == number] for column in labels))
        matches.append(_match_class(class_found, ranks[within_cap], class_labels, len(records)))
    return matches


def detections_needed(records: Sequence[Record]) -> int:
    """A cap that leaves room for every box of the fullest image, and for as many false ones."""
    return max(MAX_DETECTIONS, 2 * max(len(record.labels) for record in records))


def overlaps(found: np.ndarray, truth: np.ndarray, crowd: np.ndarray | bool = False) -> np.ndarray:
    """IoU, broadcasting; against a crowd, the share of the detection that lies in it."""
    width = np.minimum(found[..., 2], truth[..., 2]) - np.maximum(found[..., 0], truth[..., 0])
    height = np.minimum(found[..., 3], truth[..., 3]) - np.maximum(found[..., 1], truth[..., 1])
    shared = width.clip(0) * height.clip(0)
    area = _areas(found)
    return shared / np.where(crowd, area, area + _areas(truth) - shared).clip(1e-30)


def _match_class(found: _Found, ranks: np.ndarray, labels: _Labels, image_count: int) -> ClassMatches:
    found = found._replace(boxes=found.boxes.astype(np.float64))
    ignored = labels.crowd | ~_in_range(labels.areas)  # (4, labels)
    pairs = _overlapping_pairs(found, labels, image_count)
    candidates, matched, hit = _match_greedily(pairs, found.images, labels.crowd, ignored)
    in_range = _in_range(_areas(found.boxes))
    false_alarm = ~matched & in_range[:, None, candidates]
    labelled = np.array([np.bincount(labels.images[~row], minlength=image_count) for row in ignored])
    return ClassMatches(found.images, found.scores, ranks, in_range, candidates, hit, hit | false_alarm, labelled)


def _overlapping_pairs(found: _Found, labels: _Labels, image_count: int) -> _Pairs:
    labels_by_image = np.bincount(labels.images, minlength=image_count)
    first_label = _starts(labels_by_image)[found.images]  # for each detection, that of its image
    label_count = labels_by_image[found.images]
    parts = []
    for chunk in np.array_split(np.arange(len(found.images)), label_count.sum() // MAX_PAIRS + 1):
        counts = label_count[chunk]
        detection = np.repeat(chunk, counts)
        label = np.arange(len(detection)) + np.repeat(first_label[chunk] - _starts(counts), counts)
        iou = overlaps(found.boxes.take(detection, 0), labels.boxes.take(label, 0), labels.crowd[label])
        enough = iou >= IOU_THRESHOLDS[0]
        parts.append(_Pairs(detection[enough], label[enough], iou[enough]))
    return _Pairs(*(np.concatenate(column) for column in zip(*parts)))


def _match_greedily(
    pairs: _Pairs, images: np.ndarray, crowd: np.ndarray, ignored: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Detections choose in order of score. Images are independent, so round r serves the r-th candidate of each.

    Returns the candidates, and for each (area range, threshold, candidate) whether it matched and whether it hit.
    """
    candidates, chooser = np.unique(pairs.detection, return_inverse=True)
    round_of_pair = _ranks(images[candidates])[chooser]
    order = np.lexsort((pairs.label, pairs.iou, chooser, round_of_pair))
    chooser = chooser[order]
    label = pairs.label[order]
    iou = pairs.iou[order]

    # A detection prefers its later pairs, which overlap more, and any real label to all that are ignored.
    real_bonus = len(order)
    preference = (np.arange(1, len(order) + 1)[:, None] + real_bonus * ~ignored.T[label]).astype(np.int32)

    cases = len(AREA_RANGES), len(IOU_THRESHOLDS)
    free = np.ones((len(crowd), *cases), bool)
    choice = np.zeros((len(candidates), *cases), np.int32)  # the preference of the pair taken, or 0
    round_ends = np.bincount(round_of_pair).cumsum()
    for start, end in zip([0, *round_ends], round_ends):
        now = slice(start, end)
        possible = free[label[now]] & (iou[now, None, None] >= IOU_THRESHOLDS)
        offers = possible * preference[now, :, None]
        first_pairs = np.flatnonzero(np.diff(chooser[now], prepend=-1))
        choice[chooser[now][first_pairs]] = np.maximum.reduceat(offers, first_pairs)
        taken = possible & (offers == choice[chooser[now]])
        free[label[now]] &= ~taken | crowd[label[now], None, None]  # a crowd can be matched again

    choice = np.ascontiguousarray(choice.transpose(1, 2, 0))
    return candidates, choice > 0, choice > real_bonus


def _in_a_row(by_image: Sequence, *names: str) -> list[np.ndarray]:
    """The image of each box, and then the named columns, over all images."""
    images = np.repeat(np.arange(len(by_image)), [len(item.labels) for item in by_image])
    return [images, *(np.concatenate([getattr(item, name) for item in by_image]) for name in names)]


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _in_range(areas: np.ndarray) -> np.ndarray:
    return np.array([(low <= areas) & (areas <= high) for low, high in AREA_RANGES.values()])


def _starts(counts: np.ndarray) -> np.ndarray:
    """Where each of several runs of these lengths begins."""
    return counts.cumsum() - counts


def _ranks(groups: np.ndarray) -> np.ndarray:
    """How many earlier items share each item's group."""
    counts = np.bincount(groups)
    narrow = groups.astype(np.min_scalar_type(len(counts)))  # NumPy sorts 16-bit keys in linear time
    ranks = np.empty_like(groups)
    ranks[np.argsort(narrow, kind="stable")] = np.arange(len(groups)) - np.repeat(_starts(counts), counts)
    return ranks
