import math
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from common.data.records import Detections, Record
from common.errors import UserError
from common.reports.advice import next_steps
from common.reports.verdict import judge
from common.scoring.matching import match
from common.scoring.operating import choose_thresholds, threshold_by_part
from common.scoring.parts import Parts, inspect
from common.scoring.rates import exact_interval, parts_needed
from common.settings import Wishes

DEFECT, ELSEWHERE = (40, 40, 50, 50), (0, 0, 10, 10)


def found(*rows):
    return Detections.of(np.array(rows, float).reshape(-1, 6))


def line(defective, good):
    """A part for each score, with one detection at that score."""
    records = [Record.of(Path("a"), (99, 99), [DEFECT], [0]) for _ in defective]
    records += [Record.of(Path("b"), (99, 99)) for _ in good]
    return records, [found((*DEFECT, score, 0)) for score in (*defective, *good)]


def chosen(defective, good, **wishes):
    records, detections = line(defective, good)
    return choose_thresholds(records, detections, match(records, detections, 1), Wishes(**wishes))[0]


def report_of(defective, good, threshold=0.5):
    inspection = inspect(*line(defective, good), [threshold])
    return {"inspection": inspection, "leaked": 0, "out_of_fold": False, "split": "test", "classes": {}}


def test_intervals_are_scipys_exact_ones():
    for of in (1, 7, 42, 1000):
        for count in {0, 1, of // 3, of}:
            assert exact_interval(count, of) == pytest.approx(tuple(binomtest(count, of).proportion_ci()), abs=1e-9)


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.05, 0.3])
def test_the_parts_needed_are_the_fewest_that_do(rate):
    needed = parts_needed(rate)
    assert exact_interval(0, needed)[1] <= rate < exact_interval(0, needed - 1)[1]


@pytest.mark.parametrize(
    ("box", "caught"),
    [
        (DEFECT, 1),
        ((42, 42, 44, 44), 1),
        ((32, 32, 58, 58), 1),
        (ELSEWHERE, 0),
        ((0, 0, 99, 99), 0),
        ((49, 49, 70, 70), 0),
    ],
)
def test_a_part_is_caught_only_by_a_box_on_its_defect(box, caught):
    inspection = inspect(line([1], [])[0], [found((*box, 0.9, 1))], [0.5, 0.5])
    assert (inspection["caught"], inspection["rejected_by_luck"]) == (caught, 1 - caught)


@pytest.mark.parametrize("seed", range(30))
def test_a_wish_is_met_as_well_as_by_any_threshold(seed):
    random = np.random.default_rng(seed)
    defective, good = (random.beta(*shape, random.integers(1, 60)).round(2) for shape in ((3, 2), (1, 4)))
    defective[1:3] = 0
    parts, share = Parts(defective, good), random.choice([0, 0.01, 0.1, 0.5])

    def rates(threshold):
        return np.mean(defective >= threshold), np.mean(good >= threshold)

    options = [rates(threshold) for threshold in np.arange(0.005, 1, 0.01)]
    caught, rejected = rates(threshold_by_part(parts, Wishes(max_false_rejects=share)))
    assert (caught, -rejected) == max((hit, -waste) for hit, waste in options if waste <= share)
    wanted = min(1 - share, options[0][0])
    caught, rejected = rates(threshold_by_part(parts, Wishes(min_caught=1 - share)))
    assert caught >= wanted and rejected == min(waste for hit, waste in options if hit >= wanted)


def test_by_default_the_threshold_goes_by_parts_where_there_are_good_ones():
    defective, good = [0.9, 0.8, 0.3, 0.2], [0.25, 0.1, *[0.02] * 38]
    assert chosen(defective, good) == pytest.approx(0.15)  # one more catch is worth one false reject
    assert chosen(defective, good, max_false_rejects=0) == pytest.approx(0.275)
    assert chosen(defective, [], min_caught=0.5) == pytest.approx(0.55)
    assert chosen([0.9, 0.8, 0.2], [0.6, 0.5, 0.4], threshold_by="box") == pytest.approx(0.7)


def test_a_class_that_alarms_often_does_not_blind_a_quiet_one():
    records, detections = line([0.9] * 10 + [0.3] * 10, np.linspace(0.2, 0.6, 40))
    for part in detections[10:20]:
        part.labels[:] = 1
    thresholds = choose_thresholds(records, detections, match(records, detections, 2), Wishes())
    inspection = inspect(records, detections, thresholds)
    assert (inspection["caught"], inspection["falsely_rejected"]) == (1, 0)


def test_a_class_that_validation_lacks_is_not_switched_off():
    records, detections = line([0.9] * 10, [0.2] + [0.01] * 30)
    detections[10].labels[:] = 1
    assert max(choose_thresholds(records, detections, match(records, detections, 2), Wishes())) < 0.55


def test_the_default_is_not_swayed_by_one_odd_part():
    assert chosen(np.linspace(0.3, 1, 100), [0.55]) < 0.3  # a good part that may only lack its label
    assert chosen([0.8] * 20 + [0.004], [0.001] * 3) > 0.3  # a defect that was all but missed


@pytest.mark.parametrize(
    "wishes",
    [{"min_caught": 99}, {"min_caught": 0.9, "max_false_rejects": 0.1}, {"min_caught": 0.9, "required_recall": 0.9}],
)
def test_wishes_that_cannot_be_are_refused(wishes):
    with pytest.raises(UserError, match="min_caught"):
        Wishes(**wishes)


def test_false_rejects_cannot_be_bounded_without_good_parts():
    with pytest.raises(UserError, match="needs good parts"):
        chosen([0.9], [], max_false_rejects=0.01)


def test_the_verdict_claims_no_more_than_the_parts_show():
    few = judge(report_of([0.9] * 7, [0.1] * 42), Wishes(max_false_rejects=0.01))
    assert few.standing == "unsure" and "7 of 7" in few.findings[0] and "59% to 100%" in few.findings[0]
    assert f"takes {math.ceil(math.log(0.025) / math.log(0.99))} good parts" in few.findings[2]
    assert judge(report_of([0.9] * 80, [0.1] * 400), Wishes(max_false_rejects=0.01)).standing == "good"
    poor = judge(report_of([0.9] * 4 + [0.2] * 6, [0.1] * 70), Wishes(min_caught=0.99))
    assert poor.standing == "poor" and "misses 6 of 10" in poor.headline and "these parts miss" in poor.findings[2]
    assert judge(report_of([0.9] * 80, [0.1] * 80) | {"leaked": 50}, Wishes()).standing == "unsure"


def test_with_no_good_parts_that_is_said_first():
    report = report_of([0.9] * 500, [])
    verdict = judge(report, Wishes())
    assert verdict.standing == "unsure" and verdict.headline.startswith("False rejects are unknown")
    assert "good parts" in next_steps(report, Wishes(), None, has_test=False)[0].text


def test_a_part_rejected_by_luck_is_a_miss_but_no_escape():
    report = report_of([0.9] * 4 + [0.2] * 6, [0.1] * 70)
    report["inspection"]["rejected_by_luck"] = 5
    assert "Of those missed, 1 would escape, and 5 be rejected" in judge(report, Wishes()).findings[0]
