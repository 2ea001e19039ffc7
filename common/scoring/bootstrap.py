"""How far a difference between two detectors could be chance: over the images, and over the seeds."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import stats

from common.scoring.matching import ClassMatches
from common.scoring.metrics import average_precision

CONFIDENCE = 0.95


def draw_weights(families: np.ndarray, resamples: int, seed: int = 0) -> np.ndarray:
    """(resamples, images): how often each image is drawn. Near-duplicates are one observation, so they go together."""
    known, members = np.unique(families, return_inverse=True)
    chances = np.full(len(known), 1 / len(known))
    return np.random.default_rng(seed).multinomial(len(known), chances, resamples).astype(np.int32)[:, members]


def resampled_map50(matches: list[ClassMatches], weights: np.ndarray) -> np.ndarray:
    """(resamples,). Using the same weights for every detector is what pairs them."""
    at_half = [dataclasses.replace(own, hit=own.hit[:1, :1], counted=own.counted[:1, :1]) for own in matches]
    table = np.array([average_precision(at_half, weights=row)[:, 0] for row in weights])
    known = ~np.isnan(table)
    return np.where(known.any(1), np.nansum(table, 1) / known.sum(1).clip(1), np.nan)


class Difference(NamedTuple):
    value: float
    low: float  # the percentile interval over images, for these very runs
    high: float
    seed_margin: float | None  # half of Welch's interval over seeds; None with a single run on either side

    @property
    def verdict(self) -> str:
        """The two margins are combined as independent errors."""
        image_margin = self.value - self.low if self.value > 0 else self.high - self.value
        if not abs(self.value) > np.hypot(max(image_margin, 0), self.seed_margin or 0):
            return "cannot be told from noise"
        direction = "better" if self.value > 0 else "worse"
        return direction if self.seed_margin is not None else f"{direction} here; seeds untested"


def difference(scores: np.ndarray, resampled: np.ndarray, base: np.ndarray, base_resampled: np.ndarray) -> Difference:
    """Scores are (seeds,) and resampled scores (seeds, resamples)."""
    tails = [50 * (1 - CONFIDENCE), 50 * (1 + CONFIDENCE)]
    low, high = np.nanpercentile(resampled.mean(0) - base_resampled.mean(0), tails)
    margin = None
    if min(len(scores), len(base)) > 1:
        variances = np.array([own.var(ddof=1) / len(own) + 1e-30 for own in (scores, base)])
        freedom = variances.sum() ** 2 / (variances**2 / [len(scores) - 1, len(base) - 1]).sum()
        margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * np.sqrt(variances.sum()))
    return Difference(float(scores.mean() - base.mean()), float(low), float(high), margin)
