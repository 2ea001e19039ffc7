"""Joining the detections of overlapping tiles: repeats become one, and the pieces of a long defect one box."""

import itertools

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from common.data.tiles import Window

EDGE = 0.02  # a box that ends within this share of a tile from a seam may have been cut by it
MIN_SCORE_RATIO = 0.2  # a faint guess does not get to stretch a confident box


def merge_tiles(tables: list[np.ndarray], windows: list[Window]) -> np.ndarray:
    """Rows are (x0, y0, x1, y1, score, class) in the image's coordinates; the result is sorted by score."""
    if len(tables) == 1:
        return tables[0]
    rows, starts = np.concatenate(tables), np.cumsum([0, *map(len, tables)])
    links = [np.empty((2, 0), int)]
    for a, b in itertools.combinations(range(len(tables)), 2):
        shared = (*map(max, windows[a][:2], windows[b][:2]), *map(min, windows[a][2:], windows[b][2:]))
        if shared[0] <= shared[2] and shared[1] <= shared[3]:
            links.append(_links(tables[a], windows[a], tables[b], windows[b], shared) + starts[[a, b], None])
    pairs = np.concatenate(links, 1)
    groups = connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (len(rows),) * 2), directed=False)[1]

    order = np.argsort(-rows[:, 4], kind="stable")
    leaders = order[np.unique(groups[order], return_index=True)[1]]
    merged = rows[leaders]
    whole = (0, 0, windows[-1][2], windows[-1][3])
    cut = np.concatenate([_is_cut(table, window, whole) for table, window in zip(tables, windows)])
    grows = cut[leaders][groups]  # a leader that its tile saw whole stays as it is
    np.minimum.at(merged[:, :2], groups[grows], rows[grows, :2])
    np.maximum.at(merged[:, 2:4], groups[grows], rows[grows, 2:4])
    return merged[np.argsort(-merged[:, 4], kind="stable")]


def _is_cut(rows: np.ndarray, own: Window, other: Window) -> np.ndarray:
    """Whether a box reaches a side of its tile beyond which the other region goes on."""
    outward = np.array([-1, -1, 1, 1])
    margin = EDGE * max(own[2] - own[0], own[3] - own[1])
    return (((rows[:, :4] - own) * outward > -margin) & (np.subtract(other, own) * outward > 0)).any(1)


def _links(a: np.ndarray, a_window: Window, b: np.ndarray, b_window: Window, shared: tuple[int, ...]) -> np.ndarray:
    """(2, links): the pairs of rows that are each other's best account of the region that both tiles see."""
    low, high = np.array(shared[:2]) - 2.0, np.array(shared[2:]) + 2.0  # so that tiles that only touch have a seam

    def view(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        boxes = (rows[:, :4] + [-1, -1, 1, 1]).clip(np.tile(low, 2), np.tile(high, 2))
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        inside = np.flatnonzero(areas > 0)
        return inside, boxes[inside], areas[inside]

    (i, boxes_a, area_a), (j, boxes_b, area_b) = view(a), view(b)
    if not (len(i) and len(j)):
        return np.empty((2, 0), int)
    sides = np.minimum(boxes_a[:, None, 2:], boxes_b[:, 2:]) - np.maximum(boxes_a[:, None, :2], boxes_b[:, :2])
    both = sides.clip(0).prod(2)
    iou = both / (area_a[:, None] + area_b - both)
    cut_a, cut_b = _is_cut(a[i], a_window, b_window)[:, None], _is_cut(b[j], b_window, a_window)
    # The boxes of a slanting defect's pieces share little, so a cut box needs less than a whole one.
    same = (iou > 0.5) | cut_a & (both > 0.7 * area_a[:, None]) | cut_b & (both > 0.7 * area_b) | cut_a & cut_b
    score_a, score_b = a[i, 4, None], b[j, 4]
    same &= (a[i, 5, None] == b[j, 5]) & (
        np.minimum(score_a, score_b) >= MIN_SCORE_RATIO * np.maximum(score_a, score_b)
    )
    affinity = same * iou * score_a * score_b
    choice = affinity.argmax(1)
    mutual = (affinity.argmax(0)[choice] == np.arange(len(i))) & (affinity.max(1) > 0)
    return np.stack([i[mutual], j[choice[mutual]]])
