"""The evaluator against pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest

from common.data.coco_files import read_results, write_labels, write_results
from common.data.records import Dataset, Detections, Record
from common.errors import UserError
from common.scoring.matching import match
from common.scoring.metrics import at_best_f1, average_precision, coco_summary
from common.scoring.operating import thresholds_by_box
from common.scoring.parts import inspect


def scene(seed, images=8):
    """Coarse grids make ties in score and IoU; class 3 has no labels and class 2 no detections."""
    random = np.random.default_rng(seed)

    def boxes(count):
        low = 8.0 * random.integers(0, 5, (count, 2))
        return np.hstack(
            [
                low,
                low + random.choice([16, 24, 32, 40, 88, 96, 104], (count, 1)) + 8 * random.integers(0, 2, (count, 2)),
            ]
        )

    records, detections = [], []
    for index in range(images):
        count = random.choice([0, 1, 4, 14])
        record = Record.of(Path(f"/{index}.jpg"), (200, 200), boxes(count), random.integers(0, 3, count))
        record.crowd, record.image_id = random.random(count) < 0.15, index
        record.areas *= random.choice([1, 0.6], count)
        records.append(record)
        count = random.choice([0, 3, 30, 400]) + (index == 0)
        found = boxes(count) + (seed % 2) * random.normal(0, 2, (count, 4))
        detections.append(Detections(found, random.random(count).round(1 + seed % 3), random.choice([0, 1, 3], count)))
    return Dataset(Path("/"), "", list("abcd"), [1, 4, 5, 9], {}), records, detections


@pytest.mark.parametrize("seed", range(30))
def test_all_twelve_numbers_and_each_class_equal_pycocotools(seed, tmp_path):
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    dataset, records, detections = scene(seed)
    write_labels(tmp_path / "labels.json", dataset, records)
    write_results(tmp_path / "results.json", dataset, records, detections)
    truth = coco.COCO(tmp_path / "labels.json")
    theirs = cocoeval.COCOeval(truth, truth.loadRes(str(tmp_path / "results.json")), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()

    matches = match(records, read_results(tmp_path / "results.json", dataset, records), 4)
    ours = [-1 if value is None else value for value in coco_summary(matches).values()]
    np.testing.assert_allclose(ours, theirs.stats, atol=1e-9, rtol=0)
    by_class = theirs.eval["precision"][:, :, :, 0, 2].mean(1).T
    np.testing.assert_allclose(np.nan_to_num(average_precision(matches), nan=-1), by_class, atol=1e-9, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_weights_score_a_resample_without_matching_again(seed):
    _, records, detections = scene(seed)
    random = np.random.default_rng(seed)
    detections = [found._replace(scores=random.random(len(found.scores))) for found in detections]
    draw = random.integers(8, size=8)
    again = match([records[i] for i in draw], [detections[i] for i in draw], 4)
    weighted = average_precision(match(records, detections, 4), weights=np.bincount(draw, minlength=8))
    np.testing.assert_allclose(weighted, average_precision(again), atol=1e-12)


def found(*rows):
    return Detections.of(np.array(rows, float).reshape(-1, 6))


def test_a_perfect_match_scores_one_and_no_detections_zero():
    records = [Record.of(Path("a"), (50, 50), [(0, 0, 10, 10)], [0])]
    assert coco_summary(match(records, [found((0, 0, 10, 10, 0.5, 0))], 1))["map"] == 1
    assert coco_summary(match(records, [found()], 1))["map"] == 0


def test_thresholds_precision_recall_and_inspection_on_a_worked_example():
    box = (0, 0, 10, 10)
    records = [Record.of(Path("a"), (50, 50), [box] * n, [0] * n) for n in (1, 1, 0, 0, 0, 1)]
    detections = [found((*box, score, 0)) for score in (0.9, 0.8, 0.6, 0.5, 0.4, 0.2)]
    matches = match(records, detections, 2)
    np.testing.assert_allclose(at_best_f1(matches), [[1, np.nan], [2 / 3, np.nan]])
    assert thresholds_by_box(matches) == pytest.approx([0.7, 0.25])
    assert thresholds_by_box(matches, required_recall=0.9)[0] == pytest.approx(0.2)
    expected = {"defective_parts": 3, "caught": 2 / 3, "good_parts": 3, "falsely_rejected": 1 / 3}
    assert inspect(records, detections, [0.55, 0.5]).items() >= expected.items()


@pytest.mark.parametrize(
    ("change", "cause"), [({"image_id": 77}, "image 77"), ({"category_id": 2}, "category 2"), ({"bbox": [1]}, "needs")]
)
def test_results_that_do_not_fit_the_data_are_refused(change, cause, tmp_path):
    dataset, records, _ = scene(0)
    row = {"image_id": "0.jpg", "category_id": "a", "bbox": [0, 0, 5, 5], "score": 1}
    (tmp_path / "r.json").write_text(json.dumps([row, row | change]))
    with pytest.raises(UserError, match=f"detection 2.*{cause}"):
        read_results(tmp_path / "r.json", dataset, records)
