"""Joining the detections of overlapping tiles: repeats become one, and the pieces of a long defect one box."""

import itertools
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from common.data.tiles import Window

EDGE = 0.02  # a box that ends within this share of a tile from a seam may have been cut by it
MIN_SCORE_RATIO = 0.2  # a faint guess does not get to stretch a confident box
Array = Any  # NumPy's, or PyTorch's for an end-to-end export; all axes but the last broadcast


def merge_tiles(tables: list[np.ndarray], windows: list[Window]) -> np.ndarray:
    """Rows are (x0, y0, x1, y1, score, class) in the image's coordinates; the result is sorted by score."""
    if len(tables) == 1:
        return tables[0]
    rows, starts = np.concatenate(tables), np.cumsum([0, *map(len, tables)])
    corners = np.array(windows, float)
    links = [np.empty((2, 0), int)]
    for a, b in itertools.combinations(range(len(tables)), 2):
        if all(max(windows[a][n], windows[b][n]) <= min(windows[a][n + 2], windows[b][n + 2]) for n in (0, 1)):
            links.append(_links(tables[a], corners[a], tables[b], corners[b]) + starts[[a, b], None])
    pairs = np.concatenate(links, 1)
    groups = connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (len(rows),) * 2), directed=False)[1]

    order = np.argsort(-rows[:, 4], kind="stable")
    leaders = order[np.unique(groups[order], return_index=True)[1]]
    merged = rows[leaders]
    whole = np.array([0, 0, *corners[-1, 2:]])
    cut = np.concatenate([is_cut(table, window, whole) for table, window in zip(tables, corners)])
    grows = cut[leaders][groups]  # a leader that its tile saw whole stays as it is
    np.minimum.at(merged[:, :2], groups[grows], rows[grows, :2])
    np.maximum.at(merged[:, 2:4], groups[grows], rows[grows, 2:4])
    return merged[np.argsort(-merged[:, 4], kind="stable")]


def is_cut(rows: Array, own: Array, other: Array) -> Array:
    """Whether a box reaches a side of its tile beyond which the other region goes on."""
    sides = own[..., 2:] - own[..., :2]
    margin = EDGE * sides[..., :1].clip(sides[..., 1:], None)
    before = (rows[..., :2] < own[..., :2] + margin) & (other[..., :2] < own[..., :2])
    after = (rows[..., 2:4] > own[..., 2:] - margin) & (other[..., 2:] > own[..., 2:])
    return (before | after).any(-1)


def affinity(a: Array, a_window: Array, b: Array, b_window: Array) -> Array:
    """How well two rows tell of one defect in the region that both their tiles see; 0 if they do not."""
    low, high = _shared_region(a_window, b_window)
    a_low, a_high = _within(a, low, high)
    b_low, b_high = _within(b, low, high)
    area_a, area_b = _area(a_low, a_high), _area(b_low, b_high)
    both = _area(a_low.clip(b_low, None), a_high.clip(None, b_high))
    iou = both / (area_a + area_b - both).clip(1e-9, None)
    cut_a, cut_b = is_cut(a, a_window, b_window), is_cut(b, b_window, a_window)
    # The boxes of a slanting defect's pieces share little, so a cut box needs less than a whole one.
    same = (iou > 0.5) | cut_a & (both > 0.7 * area_a) | cut_b & (both > 0.7 * area_b) | cut_a & cut_b
    score_a, score_b = a[..., 4], b[..., 4]
    alike = (a[..., 5] == b[..., 5]) & (score_a >= MIN_SCORE_RATIO * score_b) & (score_b >= MIN_SCORE_RATIO * score_a)
    return (same & alike) * iou * score_a * score_b


def _links(a: np.ndarray, a_window: np.ndarray, b: np.ndarray, b_window: np.ndarray) -> np.ndarray:
    """(2, links): the pairs of rows that are each other's best account of the region that both tiles see."""
    region = _shared_region(a_window, b_window)
    i, j = (np.flatnonzero(_area(*_within(rows, *region)) > 0) for rows in (a, b))
    if not (len(i) and len(j)):
        return np.empty((2, 0), int)
    pull = affinity(a[i, None], a_window, b[j], b_window)
    choice = pull.argmax(1)
    mutual = (pull.argmax(0)[choice] == np.arange(len(i))) & (pull.max(1) > 0)
    return np.stack([i[mutual], j[choice[mutual]]])


def _shared_region(a: Array, b: Array) -> tuple[Array, Array]:
    """A little more, so that tiles that only touch have a seam."""
    return a[..., :2].clip(b[..., :2], None) - 2, a[..., 2:].clip(None, b[..., 2:]) + 2


def _within(rows: Array, low: Array, high: Array) -> tuple[Array, Array]:
    return (rows[..., :2] - 1).clip(low, None), (rows[..., 2:4] + 1).clip(None, high)


def _area(low: Array, high: Array) -> Array:
    sides = (high - low).clip(0, None)
    return sides[..., 0] * sides[..., 1]
