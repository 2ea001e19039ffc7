"""COCO's greedy matching of detections to labels, for all images, classes, thresholds and size ranges at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from common.data.records import Detections, Record

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
MAX_DETECTIONS = 100  # of a class in an image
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


def match(records: Sequence[Record], detections: Sequence[Detections], num_classes: int) -> list[ClassMatches]:
    """The matches keep their images, so any subset or resample of the images can be scored without matching again."""

    def joined(items: Sequence, *names: str) -> list[np.ndarray]:
        images = np.repeat(np.arange(len(items)), [len(item.labels) for item in items])
        return [images, *(np.concatenate([getattr(item, name) for item in items]) for name in names)]

    truth = joined(records, "labels", "boxes", "crowd", "areas")
    images, labels, boxes, scores = joined(detections, "labels", "boxes", "scores")
    # Best first; equal scores stay in the order of their images, as in pycocotools.
    by_class = np.argsort(labels.astype(np.int16), kind="stable")
    matches = []
    for label, own in enumerate(np.split(by_class, np.bincount(labels, minlength=num_classes).cumsum()[:-1])):
        own = own[np.argsort(-scores[own], kind="stable")]
        truth_images, _, truth_boxes, crowd, areas = (column[truth[1] == label] for column in truth)
        ranks = _ranks(images[own])
        own, ranks = own[ranks < MAX_DETECTIONS], ranks[ranks < MAX_DETECTIONS]
        found = boxes.take(own, 0).astype(np.float64)
        ignored = crowd | ~_in_range(areas)
        detection, truth_row, iou = _overlapping_pairs(
            images[own], found, truth_images, truth_boxes, crowd, len(records)
        )
        candidates, matched, hit = _match_greedily(detection, truth_row, iou, images[own], crowd, ignored)
        in_range = _in_range(_areas(found))
        counted = hit | (~matched & in_range[:, None, candidates])
        labelled = np.array([np.bincount(truth_images[~row], minlength=len(records)) for row in ignored])
        matches.append(ClassMatches(images[own], scores[own], ranks, in_range, candidates, hit, counted, labelled))
    return matches


def overlaps(found: np.ndarray, truth: np.ndarray, crowd: np.ndarray | bool = False) -> np.ndarray:
    """IoU, broadcasting; against a crowd, the share of the detection that lies in it."""
    width = np.minimum(found[..., 2], truth[..., 2]) - np.maximum(found[..., 0], truth[..., 0])
    height = np.minimum(found[..., 3], truth[..., 3]) - np.maximum(found[..., 1], truth[..., 1])
    shared, area = width.clip(0) * height.clip(0), _areas(found)
    return shared / np.where(crowd, area, area + _areas(truth) - shared).clip(1e-30)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _in_range(areas: np.ndarray) -> np.ndarray:
    return np.array([(low <= areas) & (areas <= high) for low, high in AREA_RANGES.values()])


def _ranks(groups: np.ndarray) -> np.ndarray:
    """How many earlier items share each item's group."""
    counts = np.bincount(groups)
    narrow = groups.astype(np.min_scalar_type(len(counts)))  # NumPy sorts 16-bit keys in linear time
    ranks = np.empty_like(groups)
    ranks[np.argsort(narrow, kind="stable")] = np.arange(len(groups)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks


def _overlapping_pairs(
    images: np.ndarray, boxes: np.ndarray, truth_images: np.ndarray, truth: np.ndarray, crowd: np.ndarray, count: int
) -> list[np.ndarray]:
    """(detection, label, IoU) of the pairs in one image that reach the lowest threshold."""
    per_image = np.bincount(truth_images, minlength=count)
    first, partners = (per_image.cumsum() - per_image)[images], per_image[images]
    parts = []
    for chunk in np.array_split(np.arange(len(images)), partners.sum() // MAX_PAIRS + 1):
        each = partners[chunk]
        detection = np.repeat(chunk, each)
        label = np.arange(len(detection)) + np.repeat(first[chunk] - (each.cumsum() - each), each)
        iou = overlaps(boxes.take(detection, 0), truth.take(label, 0), crowd[label])
        parts.append([column[iou >= IOU_THRESHOLDS[0]] for column in (detection, label, iou)])
    return [np.concatenate(column) for column in zip(*parts)]


def _match_greedily(
    detection: np.ndarray,
    label: np.ndarray,
    iou: np.ndarray,
    images: np.ndarray,
    crowd: np.ndarray,
    ignored: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Detections choose in order of score. Images are independent, so round r serves the r-th candidate of each.

    Returns the candidates, and for each (area range, threshold, candidate) whether it matched and whether it hit.
    """
    candidates, candidate = np.unique(detection, return_inverse=True)
    rounds = _ranks(images[candidates])[candidate]
    order = np.lexsort((label, iou, candidate, rounds))  # a detection's later pairs are the ones it prefers
    candidate, label, iou = candidate[order], label[order], iou[order]
    pairs, shape = len(order), (len(AREA_RANGES), len(IOU_THRESHOLDS))
    preference = (np.arange(1, pairs + 1)[:, None] + pairs * ~ignored.T[label]).astype(np.int32)  # real labels first
    free = np.ones((len(crowd), *shape), bool)
    choices = np.zeros((len(candidates), *shape), np.int32)
    ends = np.bincount(rounds).cumsum()
    for now in map(slice, [0, *ends], ends):
        possible = free[label[now]] & (iou[now, None, None] >= IOU_THRESHOLDS)
        offers = possible * preference[now, :, None]
        starts = np.flatnonzero(np.diff(candidate[now], prepend=-1))
        choices[candidate[now][starts]] = np.maximum.reduceat(offers, starts)
        free[label[now]] &= ~(possible & (offers == choices[candidate[now]])) | crowd[label[now], None, None]
    choices = np.ascontiguousarray(choices.transpose(1, 2, 0))
    return candidates, choices > 0, choices > pairs
