"""Pairs of images that may show the same picture, found without comparing every image with every other."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
from scipy.fft import dctn
from scipy.spatial import KDTree

from common.data.duplicates.sketches import Features, Sketch
from common.data.duplicates.verdict import correlation
from common.data.records import Record

NEIGHBOURS = 12  # thumbnails compared with each; a larger family is still joined through its members
SEARCH_RADIUS = 0.2
MIN_CORRELATION = 0.98  # of the thumbnails
MIN_DETAIL_CORRELATION = 0.9  # of their fine detail, in which plain surfaces under the same lamp differ
MIN_FRAME_CORRELATION = 0.9
KEY_BYTES, BUCKET = 3, 3  # descriptors that share a key of this length are compared, with up to this many others
MAX_DIFFERING_BITS = 40
MIN_VOTES = 4
MIN_INLIERS = 8
PARTNERS = 6  # the most that an image's corners propose
POSES = [np.array(rows) for x in (1, -1) for y in (1, -1) for rows in ([[x, 0], [0, y]], [[0, x], [y, 0]])]


class Candidate(NamedTuple):
    first: int
    second: int
    whole: bool  # the one is all of the other, at most flipped, turned by quarters or resized
    placement: Callable[
        [], np.ndarray | None
    ]  # (2, 3), from the first's pixels to the second's; None if they do not fit


def by_thumbnail(sketches: list[Sketch]) -> list[Candidate]:
    """The most alike first."""
    count = len(sketches)
    chunks = ([sketch.thumbnail for sketch in sketches[start : start + 512]] for start in range(0, count, 512))
    signatures = np.concatenate([_signatures(np.array(chunk, np.float32)) for chunk in chunks])
    _, nearest = KDTree(signatures).query(signatures, NEIGHBOURS, distance_upper_bound=SEARCH_RADIUS, workers=-1)
    rows, ranks = np.nonzero((nearest < count) & (nearest != np.arange(count)[:, None]))
    found = []
    for a, b in np.unique(np.sort(np.stack([rows, nearest[rows, ranks]], 1)), axis=0).tolist():
        first = sketches[a].thumbnail.astype(np.float32)
        posed = [_posed(sketches[b].thumbnail.astype(np.float32), pose) for pose in POSES]
        best = int(np.argmax([np.einsum("ij,ij", first, second) for second in posed]))
        second = np.ascontiguousarray(posed[best])
        likeness = correlation(first, second)
        if likeness >= MIN_CORRELATION and correlation(_detail(first), _detail(second)) >= MIN_DETAIL_CORRELATION:
            placement = functools.partial(_whole_placement, POSES[best], sketches[a].size, sketches[b].size)
            found.append((likeness, Candidate(a, b, True, placement)))
    return [candidate for _, candidate in sorted(found, key=lambda pair: -pair[0])]


def by_features(sketches: list[Sketch]) -> list[Candidate]:
    """Those with many corners alike, the most first: crops, turned copies, and frames of something that moves."""
    featured = {index: sketch.features for index, sketch in enumerate(sketches) if sketch.features}
    if len(featured) < 2:
        return []
    pairs, votes = _votes(featured)
    proposed = np.zeros(len(sketches), int)
    candidates = []
    for a, b in pairs[np.argsort(-votes, kind="stable")].tolist():
        if min(proposed[a], proposed[b]) < PARTNERS:
            proposed[[a, b]] += 1
            candidates.append(Candidate(a, b, False, functools.partial(_fit, featured[a], featured[b])))
    return candidates


def by_neighbouring_names(records: list[Record], sketches: list[Sketch]) -> Iterator[Candidate]:
    """Successive frames of a defect on a surface that is too plain to have corners."""
    order = sorted(range(len(records)), key=lambda index: _in_counting_order(records[index].path.name))
    for a, b in zip(order, order[1:]):
        if sketches[a].size != sketches[b].size or not (len(records[a].boxes) and len(records[b].boxes)):
            continue
        first, second = records[a].boxes[0], records[b].boxes[0]
        if np.abs(first - second).max() > max(first[2:] - first[:2]):
            continue
        if correlation(sketches[a].thumbnail, sketches[b].thumbnail) >= MIN_FRAME_CORRELATION:
            shift = (second - first).reshape(2, 2).mean(0)
            yield Candidate(a, b, False, np.column_stack([np.eye(2), shift]).copy)


def _in_counting_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Unit vectors that flips and turns leave alone: a flip changes the signs of a cosine transform, and a
    transposition transposes it."""
    low = np.abs(dctn(thumbnails, axes=(1, 2), norm="ortho")[:, :7, :7])
    rows, columns = (indices[1:] for indices in np.triu_indices(7))
    # Weighting by frequency stops the lighting, which many images share, from drowning the content.
    symmetric = (low[:, rows, columns] + low[:, columns, rows]) * np.hypot(rows, columns)
    return symmetric / (np.linalg.norm(symmetric, axis=1, keepdims=True) + 1e-6)


def _detail(thumbnail: np.ndarray) -> np.ndarray:
    """What runs the whole length of the picture, as the edge of a strip does, is the same in every frame."""
    fine = thumbnail - cv2.blur(thumbnail, (5, 5))
    return fine - fine.mean(0) - fine.mean(1, keepdims=True)


def _posed(thumbnail: np.ndarray, pose: np.ndarray) -> np.ndarray:
    """The second image as the first sees it, where `pose` takes the first's (x, y) about its centre to the second's."""
    x_sign, y_sign = pose.sum(1)
    flipped = thumbnail[::y_sign, ::x_sign]
    return flipped if pose[0, 0] else flipped.T


def _whole_placement(pose: np.ndarray, first: tuple[int, int], second: tuple[int, int]) -> np.ndarray:
    first_sides, second_sides = np.array(first[::-1]), np.array(second[::-1])
    linear = second_sides[:, None] * pose / first_sides
    return np.column_stack([linear, (second_sides - 1) / 2 - linear @ (first_sides - 1) / 2])


def _votes(featured: dict[int, Features]) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of images, and how many of their corners are alike. Sorting by a part of the bits brings those together."""
    straight = np.concatenate([features.descriptors for features in featured.values()])
    descriptors = np.concatenate([straight, *(features.mirrored for features in featured.values())])
    images = np.tile(np.repeat(np.array([*featured], np.int32), [len(each.points) for each in featured.values()]), 2)
    bits = descriptors.view(np.uint64)
    places = np.arange(len(descriptors), dtype=np.uint64)
    matches = []
    for start in range(0, 32 - KEY_BYTES + 1, KEY_BYTES):
        keys = functools.reduce(lambda key, byte: key << 8 | byte, descriptors.T[start : start + KEY_BYTES], 0 * places)
        ordered = np.sort(keys << 32 | places)  # with its place in the low bits, much faster than argsort
        buckets, order = ordered >> 32, (ordered & 0xFFFFFFFF).astype(np.int64)
        for gap in range(1, BUCKET + 1):
            same_key = np.flatnonzero(buckets[:-gap] == buckets[gap:])
            a, b = order[same_key], order[same_key + gap]
            counted = (a < len(straight)) & (images[a] != images[b])  # two mirror images say nothing new
            a, b = a[counted], b[counted]
            alike = np.bitwise_count(bits[a] ^ bits[b]).sum(1) <= MAX_DIFFERING_BITS
            matches.append(a[alike] << 32 | images[b[alike]])
    distinct = np.unique(np.concatenate(matches))  # a corner votes once for an image
    a, b = images[distinct >> 32].astype(np.int64), distinct & 0xFFFFFFFF
    pairs, votes = np.unique(np.minimum(a, b) << 32 | np.maximum(a, b), return_counts=True)
    enough = votes >= MIN_VOTES
    return np.column_stack([pairs >> 32, pairs & 0xFFFFFFFF])[enough], votes[enough]


def _fit(first: Features, second: Features) -> np.ndarray | None:
    """The affine map on which most of their alike corners agree, seen straight or in a mirror."""
    best, most = None, MIN_INLIERS - 1
    for descriptors in (first.descriptors, first.mirrored):
        matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(descriptors, second.descriptors)
        rows = np.array([(m.queryIdx, m.trainIdx) for m in matches if m.distance <= 1.5 * MAX_DIFFERING_BITS], int)
        if len(rows) <= most:
            continue
        placement, inliers = cv2.estimateAffine2D(
            first.points[rows[:, 0]], second.points[rows[:, 1]], ransacReprojThreshold=2 * second.pixel, maxIters=500
        )
        if placement is not None and inliers.sum() > most and _is_plausible(placement * first.pixel / second.pixel):
            best, most = placement, inliers.sum()
    return best


def _is_plausible(placement: np.ndarray) -> bool:
    stretches = np.linalg.svd(placement[:, :2], compute_uv=False)
    return bool(np.isfinite(stretches).all() and stretches[1] > 0.3 and stretches[0] < min(3, 1.8 * stretches[1]))
