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


class Sample(NamedTuple):
    """A detector's mAP50 on one data set."""

    scores: np.ndarray  # (seeds,)
    resampled: np.ndarray  # (seeds, resamples)


def difference(*pairs: tuple[Sample, Sample]) -> Difference:
    """The first of a pair less the second. With a pair for each of several data sets, it is their mean."""
    value = np.mean([ours.scores.mean() - base.scores.mean() for ours, base in pairs])
    resampled = np.mean([ours.resampled.mean(0) - base.resampled.mean(0) for ours, base in pairs], 0)
    low, high = np.nanpercentile(resampled, [50 * (1 - CONFIDENCE), 50 * (1 + CONFIDENCE)])
    groups = [sample.scores for pair in pairs for sample in pair]
    seeds = np.array([len(scores) for scores in groups])
    margin = None
    if seeds.min() > 1:
        variances = np.array([scores.var(ddof=1) + 1e-30 for scores in groups]) / seeds / len(pairs) ** 2
        freedom = variances.sum() ** 2 / (variances**2 / (seeds - 1)).sum()
        margin = margin_of(variances.sum(), freedom)
    return Difference(float(value), float(low), float(high), margin)


def margin_of(variance: float, freedom: float) -> float:
    """Half of Student's interval round a mean of that variance."""
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom) * np.sqrt(variance))
