from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from common.data.records import Detections, Record
from common.scoring.bootstrap import Sample, difference, draw_weights, resampled_map50
from common.scoring.matching import match
from common.scoring.mistakes import find_mistakes

BOXES = np.array([[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]])


def two_detectors(random, images):
    """Each image has two defects and a decoy. Both detectors share its difficulty; the first is the better."""
    records, ease = [Record.of(Path(), (10, 50), BOXES[:2], [0, 0])] * images, random.normal(size=(images, 1))
    evidence = ((ease + skill) * [1, 1, 0] + random.normal(size=(images, 3)) for skill in (1.0, 0.5))
    return [match(records, [Detections(BOXES, row, np.zeros(3, int)) for row in own], 1) for own in evidence]


def coverage(trials, resamples, images=80):
    random = np.random.default_rng(0)
    population = [resampled_map50(own, np.ones((1, 30_000), int))[0] for own in two_detectors(random, 30_000)]
    covered = 0
    for trial in range(trials):
        weights = np.vstack([np.ones(images, int), draw_weights(np.arange(images), resamples, trial)])
        a, b = (resampled_map50(own, weights) for own in two_detectors(random, images))
        found = difference((Sample(a[:1], a[None, 1:]), Sample(b[:1], b[None, 1:])))
        covered += found.low <= population[0] - population[1] <= found.high
    return covered / trials


def test_the_interval_covers_the_truth_about_as_often_as_it_claims():
    assert 0.89 <= coverage(trials=150, resamples=200) <= 0.99


def test_duplicates_are_drawn_together():
    weights = draw_weights(np.array([5, 9, 5, 2]), 50)
    assert (weights[:, 0] == weights[:, 2]).all() and (weights[:, 1:].sum(1) == 3).all()


def test_a_verdict_must_clear_the_seeds_as_well_as_the_images():
    def found(a, b):
        a, b = np.array(a), np.array(b)
        return difference(
            (Sample(a, a[:, None] + np.linspace(-0.01, 0.01, 100)), Sample(b, b[:, None] + np.zeros(100)))
        )

    a, b = [0.50, 0.60, 0.58], [0.48, 0.56]
    interval = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert found(a, b).seed_margin == pytest.approx((interval.high - interval.low) / 2)
    assert found(a, b).low > 0 and found(a, b).verdict == "cannot be told from noise"
    assert found([0.60, 0.61], [0.50, 0.51]).verdict == "better" and "seeds untested" in found([0.5], [0.6]).verdict


def test_a_pooled_interval_over_seeds_covers_the_mean_difference():
    random = np.random.default_rng(0)

    def sample(mean, deviation):
        scores = random.normal(mean, deviation, 3)
        return Sample(scores, scores[:, None])

    sets = [(0.7, 0.01, 0.00), (0.3, 0.03, 0.05), (0.5, 0.02, -0.02)]  # the base's mAP50, its noise, the true gain
    trials = [
        difference(*((sample(base + gain, noise), sample(base, noise)) for base, noise, gain in sets))
        for _ in range(600)
    ]
    assert 0.93 <= np.mean([abs(found.value - 0.01) <= found.seed_margin for found in trials]) <= 0.985


def test_mistakes_on_a_worked_example():
    record = Record.of(Path(), (10, 50), BOXES, [0, 0, 1])
    found = Detections(BOXES[[0, 0, 1, 2]], np.array([0.9, 0.8, 0.7, 0.2]), np.array([0, 0, 1, 1]))
    mistakes = find_mistakes([record], [found], [0.5, 0.5])
    assert mistakes.confusion.tolist() == [[1, 1, 0], [0, 0, 1], [1, 0, 0]]
    assert [[own.confidence for own in kind] for kind in mistakes[1:]] == [[0, 0.2], [0.8]]
