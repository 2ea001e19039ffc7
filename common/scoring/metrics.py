"""From matches to COCO's twelve numbers, per-class AP, and precision and recall.

`weights` says how often each image counts: zeros and ones score a subset, and a bootstrap passes its draw.
"""

from typing import NamedTuple

import numpy as np

from common.scoring.matching import AREA_RANGES, ClassMatches

RECALL_POINTS = np.linspace(0, 1, 101)
SCORE_GRID = np.linspace(0, 1, 1001)


def precision_at_recall_points(matches: ClassMatches, area: int = 0, weights: np.ndarray | None = None) -> np.ndarray:
    """(10, 101): the best precision at or beyond each recall, by IoU threshold; NaN if there is nothing to find."""
    weights = np.ones(matches.labelled.shape[1], np.int32) if weights is None else weights
    labelled = matches.labelled[area] @ weights
    if not labelled:
        return np.full((matches.hit.shape[1], len(RECALL_POINTS)), np.nan)
    # Precision peaks only at hits, so the curve is needed at the candidates alone.
    each, in_range, at = weights[matches.images], matches.in_range[area], matches.candidates
    others = each * in_range
    others[at] = 0
    hits = (matches.hit[area] * each[at]).cumsum(1)
    counted = others.cumsum()[at] + (matches.counted[area] * each[at]).cumsum(1)
    envelope = np.zeros((len(hits), len(at) + 1))
    envelope[:, :-1] = np.maximum.accumulate((hits / counted.clip(1))[:, ::-1], 1)[:, ::-1]
    return np.array([row[np.searchsorted(found, RECALL_POINTS)] for row, found in zip(envelope, hits / labelled)])


def average_precision(matches: list[ClassMatches], area: int = 0, weights: np.ndarray | None = None) -> np.ndarray:
    """(classes, 10)."""
    return np.array([precision_at_recall_points(own, area, weights).mean(1) for own in matches])


def average_recall(matches: list[ClassMatches], area: int, limit: float = np.inf) -> np.ndarray:
    """(classes, 10), with at most `limit` detections of a class an image, beyond the cap that matching has."""
    found = [(own.hit[area] & (own.ranks[own.candidates] < limit)).sum(1) for own in matches]
    return np.array(found) / np.array([[own.labelled[area].sum() or np.nan] for own in matches])


def mean(values: np.ndarray) -> float | None:
    """Over the classes that have labels; None if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else None


def coco_summary(matches: list[ClassMatches]) -> dict[str, float | None]:
    """In pycocotools' order; None stands where it prints -1."""
    sizes = list(enumerate(AREA_RANGES))[1:]
    overall = average_precision(matches)
    return (
        {"map": mean(overall), "map50": mean(overall[:, 0]), "map75": mean(overall[:, 5])}
        | {f"map_{name}": mean(average_precision(matches, area)) for area, name in sizes}
        | {f"mar{limit}": mean(average_recall(matches, 0, limit)) for limit in (1, 10)}
        | {"mar100": mean(average_recall(matches, 0))}
        | {f"mar_{name}": mean(average_recall(matches, area)) for area, name in sizes}
    )


class Curve(NamedTuple):
    """At IoU 0.5, what a threshold at each of `scores` would give."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.precision * self.recall / (self.precision + self.recall).clip(1e-30)


def score_curve(matches: ClassMatches, scores: np.ndarray = SCORE_GRID) -> Curve:
    hit, counted = np.zeros(len(matches.scores), bool), np.ones(len(matches.scores), bool)
    hit[matches.candidates], counted[matches.candidates] = matches.hit[0, 0], matches.counted[0, 0]
    kept = np.searchsorted(-matches.scores, -scores, side="right")
    hits, total = (np.concatenate([[0], flags.cumsum()])[kept] for flags in (hit, counted))
    return Curve(scores, hits / total.clip(1), hits / (matches.labelled[0].sum() or np.nan))


def at_best_f1(matches: list[ClassMatches]) -> tuple[np.ndarray, np.ndarray]:
    """Each class's precision and recall at the one score where mean F1 is best, which is how both papers report."""
    curves = [score_curve(own) for own in matches]
    best = np.nansum([curve.f1 for curve in curves], 0).argmax()
    recall = np.array([curve.recall[best] for curve in curves])
    return np.where(np.isnan(recall), np.nan, [curve.precision[best] for curve in curves]), recall
