"""Whether two images that line up are the same picture, or only the same scene.

A fixed camera shows every part alike. What belongs to one picture is its grain (the sensor's noise and the surface's
texture) and its defects. So a copy shares the grain nearly everywhere, a later frame shares at least a defect, and a
labelled defect that the other image does not show makes them different whatever else they share.
"""

from typing import NamedTuple

import cv2
import numpy as np

GRAIN_SIDE = 512  # the grain is compared at no more than this size; defects, at their own
BLOCK = 16
MIN_GRAIN = 0.3  # in grey levels: a much flatter block says nothing
MIN_GRAIN_CORRELATION = 0.25
MIN_OVERLAP = 0.15  # of the smaller image
MIN_DEFECT_CORRELATION = 0.8
SURELY_ALIKE = 0.95
MIN_DIFFERENCE = 6.0  # in grey levels, beyond twice what its surroundings differ by, for a defect to count as absent
DEFECTS_COMPARED = 12  # of each image


class Picture(NamedTuple):
    grey: np.ndarray
    boxes: np.ndarray
    content: np.ndarray  # 0 where it is black from the border inwards, as a turned copy's corners are; else 255

    @classmethod
    def of(cls, grey: np.ndarray, boxes: np.ndarray) -> "Picture":
        dark = cv2.copyMakeBorder((grey < 4).astype(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=1)
        cv2.floodFill(dark, None, (0, 0), 2)
        fill = cv2.dilate((dark[1:-1, 1:-1] == 2).astype(np.uint8), np.ones((9, 9), np.uint8))
        return cls(grey, boxes, 255 * (1 - fill))


class Grain(NamedTuple):
    """How well the blocks of two images correlate in their finest detail."""

    nearly_everywhere: float  # all but a tenth reach this
    mostly: float  # half do
    placement: np.ndarray


class Defect(NamedTuple):
    """A labelled box of either image, as both show it."""

    is_absent: bool  # from the other image
    likeness: float


def same_picture(first: Picture, second: Picture, placement: np.ndarray, is_exact: bool, is_rare: bool) -> bool:
    """`placement` maps the first's pixels to the second's, roughly unless it `is_exact`."""
    if _area_ratio(placement) < 0.999:  # everything is compared in the pixels of the coarser image
        first, second, placement = second, first, cv2.invertAffineTransform(placement)
    grain = _grain(first, second, placement, correct=False) if is_exact else None
    shares_grain = is_exact and (is_rare or grain is None or grain.nearly_everywhere >= MIN_GRAIN_CORRELATION)
    if not shares_grain:
        grain = _grain(first, second, placement, correct=True)
        placement = grain.placement if grain else placement
        shares_grain = grain is not None and grain.nearly_everywhere >= MIN_GRAIN_CORRELATION

    their_boxes = _mapped(second.boxes, cv2.invertAffineTransform(placement))
    is_a_worn_copy = grain is not None and grain.mostly >= 2 * MIN_GRAIN_CORRELATION
    may_share_a_defect = (is_a_shift(placement) or is_a_worn_copy) and _coincide(first.boxes, their_boxes)
    if not (shares_grain or may_share_a_defect):
        return False
    boxes = np.vstack([first.boxes[:DEFECTS_COMPARED], their_boxes[:DEFECTS_COMPARED]])
    defects = [defect for box in boxes if (defect := _compare(first, second, placement, box, boxes))]
    if any(defect.is_absent for defect in defects):
        return False
    return bool(shares_grain) or sum(defect.likeness >= MIN_DEFECT_CORRELATION for defect in defects) > 1


def is_a_shift(placement: np.ndarray) -> bool:
    """As between two frames from one camera."""
    return bool(np.abs(placement[:, :2] - np.eye(2)).max() < 0.1)


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a - a.mean(), b - b.mean()
    return float(np.vdot(a, b) / (np.sqrt(np.vdot(a, a) * np.vdot(b, b)) + 1e-6))


def _scaling(factor: float) -> np.ndarray:
    """(3, 3), from the pixels of a shrunk image to those of the image."""
    return np.array([[factor, 0, (factor - 1) / 2], [0, factor, (factor - 1) / 2], [0, 0, 1]])


def _view(picture: Picture, placement: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The image in a frame of (width, height) whose pixels `placement` maps to its own, and where it shows there."""
    corners = _mapped(np.array([[0, 0, *size]]), placement)[0]
    left, top = np.clip(corners[:2] - 8, 0, np.array(picture.grey.shape[::-1]) - 1).astype(int)
    needed = np.s_[top : max(top + 1, int(corners[3]) + 8), left : max(left + 1, int(corners[2]) + 8)]
    part: np.ndarray = picture.grey[needed].astype(np.float32)
    placement = placement - [[0, 0, left], [0, 0, top]]
    reduction = np.sqrt(_area_ratio(placement))
    if reduction > 1.2:
        part = cv2.GaussianBlur(part, (0, 0), 0.4 * reduction)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    view = cv2.warpAffine(part, placement, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return view, cv2.warpAffine(picture.content[needed], placement, size, flags=flags) > 127


def _area_ratio(placement: np.ndarray) -> float:
    return abs(float(np.linalg.det(placement[:, :2])))


def _correction(ours: np.ndarray, theirs: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """(3, 3): what is left to do to a placement that corners gave only to a pixel or two."""
    factor = 2 if min(ours.shape) >= 128 else 1  # half the size is as good, and four times as fast
    a, b, mask = (x[::factor, ::factor].copy() for x in (_band(ours, 6), _band(theirs, 6), shown.astype(np.uint8)))
    stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 2e-3)
    try:
        _, found = cv2.findTransformECC(a, b, np.eye(2, 3, dtype=np.float32), cv2.MOTION_AFFINE, stop, mask, 3)
    except cv2.error:  # it finds no better one
        return np.eye(3)
    return (
        np.vstack([found * [1, 1, factor], [0, 0, 1]]) if np.abs(found[:, :2] - np.eye(2)).max() < 0.06 else np.eye(3)
    )


def _band(image: np.ndarray, coarsest: float) -> np.ndarray:
    """Without the lighting, and without what compression and resampling change most."""
    smooth = cv2.GaussianBlur(image, (0, 0), 0.8)
    return smooth - cv2.blur(smooth, (int(2 * coarsest + 1),) * 2)


def _finest_detail(image: np.ndarray) -> np.ndarray:
    """Levelled, so that the scene's edges count for no more than the faint grain between them."""
    detail = _band(image, 2)
    return detail / np.sqrt(cv2.blur(detail * detail, (5, 5)).clip(0) + MIN_GRAIN**2)


def _grain(first: Picture, second: Picture, placement: np.ndarray, correct: bool) -> Grain | None:
    """None if there is too little of it to tell by."""
    shrink = _scaling(max(1.0, max(first.grey.shape) / GRAIN_SIDE))
    height, width = (max(1, round(side / shrink[0, 0])) for side in first.grey.shape)
    ours, ours_shown = _view(first, shrink[:2], (width, height))
    theirs, shown = _view(second, placement @ shrink, (width, height))
    if correct:
        placement = placement @ shrink @ _correction(ours, theirs, shown & ours_shown) @ np.linalg.inv(shrink)
        theirs, shown = _view(second, placement @ shrink, (width, height))
    smaller = min(ours_shown.sum(), np.count_nonzero(second.content) / _area_ratio(placement @ shrink))
    shown &= ours_shown
    if shown.sum() < MIN_OVERLAP * smaller:
        return Grain(0, 0, placement)

    side = max(1, min(BLOCK, min(height, width) // 4))
    rows, columns = height // side, width // side

    def block_means(x: np.ndarray) -> np.ndarray:
        return cv2.resize(x[: rows * side, : columns * side], (columns, rows), interpolation=cv2.INTER_AREA)

    a, b = _finest_detail(ours), _finest_detail(theirs)
    spread_a, spread_b = np.sqrt(block_means(a * a)), np.sqrt(block_means(b * b))
    telling = (block_means(shown.astype(np.float32)) > 0.99) & (np.minimum(spread_a, spread_b) > 0.5)
    if telling.sum() < 4:
        return None
    correlations = block_means(a * b)[telling] / (spread_a * spread_b)[telling]
    nearly_everywhere, mostly = np.quantile(correlations, [0.1, 0.5])
    return Grain(nearly_everywhere, mostly, placement)


def _compare(
    first: Picture, second: Picture, placement: np.ndarray, box: np.ndarray, boxes: np.ndarray
) -> Defect | None:
    """At full resolution, against its surroundings outside all `boxes`. None if the images do not both show it."""
    margin = max(12.0, 0.2 * max(box[2:] - box[:2]))
    window = np.clip(box + [-margin, -margin, margin, margin], 0, first.grey.shape[::-1] * 2)
    left, top, right, bottom = window.astype(int)
    if right - left < 4 or bottom - top < 4:
        return None
    ours: np.ndarray = first.grey[top:bottom, left:right].astype(np.float32)
    to_window = np.array([[1, 0, left], [0, 1, top], [0, 0, 1]])
    theirs, shown = _view(second, placement @ to_window, (right - left, bottom - top))
    inside, labelled = (_covered(each - [left, top, left, top], ours.shape) for each in (box[None], boxes))
    shown &= first.content[top:bottom, left:right] > 0
    if (inside & shown).sum() < max(4, inside.sum() / 2):
        return None

    ours, theirs = cv2.GaussianBlur(ours, (0, 0), 1), cv2.GaussianBlur(theirs, (0, 0), 1)
    likeness = correlation(_band(ours, 6)[inside & shown], _band(theirs, 6)[inside & shown])
    if likeness >= SURELY_ALIKE:
        return Defect(is_absent=False, likeness=likeness)
    gain = np.clip(ours[shown].std() / (theirs[shown].std() + 1e-6), 0.7, 1.4)
    theirs = (theirs - np.median(theirs[shown])) * gain + np.median(ours[shown])
    difference = np.maximum(_beyond(ours, theirs), _beyond(theirs, ours))
    around = np.quantile(difference[shown & ~labelled], 0.99) if (shown & ~labelled).any() else np.inf
    differs = difference[shown & inside].max() > 2 * around + MIN_DIFFERENCE + 0.1 * np.ptp(ours[shown & inside])
    return Defect(is_absent=bool(differs), likeness=likeness)


def _covered(boxes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    covered = np.zeros(shape, bool)
    for x0, y0, x1, y1 in np.round(boxes + [-1, -1, 1, 1]).clip(0).astype(int):
        covered[y0:y1, x0:x1] = True
    return covered


def _beyond(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How far `a` lies outside all that `b` has within a pixel, which forgives blur and a slight shift."""
    near = np.ones((3, 3), np.uint8)
    return np.maximum(a - cv2.dilate(b, near), cv2.erode(b, near) - a).clip(0)


def _mapped(boxes: np.ndarray, placement: np.ndarray) -> np.ndarray:
    corners = (boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] - 0.5) @ placement[:, :2].T + placement[:, 2] + 0.5
    return np.hstack([corners.min(1), corners.max(1)])


def _coincide(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether some box of the one lies mostly on some box of the other."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second)]
    return bool((sides.clip(0).prod(2) > 0.5 * np.maximum.outer(*areas)).any())
