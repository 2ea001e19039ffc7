"""Figures that must not flatter."""

import json
import shutil

import cv2
import numpy as np
import pytest

from common.data.readers import read_dataset
from common.errors import UserError
from common.inference.evaluation import evaluate
from common.inference.predictor import Predictor
from common.studies.compare import compare
from tests.helpers import labelled, make, photo


def results_for(data, path, shift=0, labels=slice(None)):
    """A perfect detector's results file."""
    rows = [
        {"image_id": record.image_id, "category_id": int(label) + shift, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": 1}
        for record in read_dataset(data).splits["train"]
        for label, (x0, y0, x1, y1) in zip(record.labels[labels], record.boxes.tolist())
    ]
    path.write_text(json.dumps(rows))
    return path


def test_training_images_are_known_though_saved_again_under_other_names(trained, easy_data, tmp_path):
    files = {"classes.txt": "dent\nhole\nrust"}
    for split, count in (("train", 19), ("test", 7)):
        for path in sorted((easy_data / "images" / split).iterdir())[:count]:
            smaller = cv2.resize(cv2.imread(str(path)), None, fx=0.75, fy=0.75, interpolation=cv2.INTER_AREA)
            files[f"{len(files)}.jpg"] = smaller
            files[f"{len(files) - 1}.txt"] = (easy_data / "labels" / split / f"{path.stem}.txt").read_text()
    metrics = evaluate(trained / "best.pt", make(tmp_path, files)).metrics
    assert (metrics["images"], metrics["leaked"]) == (26, 19)


def test_false_rejects_count_classes_that_the_data_does_not_list(trained, easy_data, tmp_path):
    data = shutil.copytree(easy_data / "images/test", tmp_path / "data")
    first = min(data.iterdir())
    make(data, {"classes.txt": "dent", f"{first.stem}.txt": "0 .5 .5 .2 .2"})
    rejected = [bool(found.names) for found in Predictor.load(trained / "best.pt")(data) if found.frame.path != first]
    assert np.mean(rejected) > 0.5
    inspection = evaluate(trained / "best.pt", data).metrics["inspection"]
    assert inspection["falsely_rejected"] == pytest.approx(np.mean(rejected))


def test_perfect_detections_score_100_at_1200_boxes_an_image(tmp_path):
    rows = "".join(f"0 {(x + 0.5) / 40} {(y + 0.5) / 30} .02 .03\n" for x in range(40) for y in range(30))
    data = make(tmp_path / "data", {"a.png": photo(0), "a.txt": rows})
    assert evaluate(data=data, detections=results_for(data, tmp_path / "found.json")).metrics["map"] == pytest.approx(1)


def test_a_crowded_set_lifts_the_cap_on_a_models_detections(trained, easy_data, tmp_path):
    rows = "".join(f"0 {(x + 0.5) / 20} {(y + 0.5) / 20} .04 .04\n" for x in range(20) for y in range(20))
    data = make(tmp_path, {"a.txt": rows, "classes.txt": "dent"})
    make(data, {"a.png": np.tile(cv2.imread(str(easy_data / "images/test/test_0001.jpg")), (8, 8, 1))})
    found = [evaluate(trained / "best.pt", data, image_size=768, **cap) for cap in ({}, {"max_detections": 50})]
    assert len(found[0].detections[0].labels) > 300 and len(found[1].detections[0].labels) <= 50


def test_compare_keeps_to_a_cap_that_is_given(trained):
    (entry,) = compare([trained], max_detections=2).entries
    assert max(len(found.labels) for found in entry.detections[0]) == 2


def test_results_for_a_set_in_one_piece_are_scored_whole(tmp_path):
    data = make(tmp_path / "data", labelled({f"{n}.png": photo(n) for n in range(20)}))
    metrics = evaluate(data=data, detections=results_for(data, tmp_path / "found.json")).metrics
    assert metrics["images"] == 20 and metrics["map"] == pytest.approx(1)


def test_results_that_count_their_classes_from_1_are_never_shifted(tmp_path):
    rows = {f"{n}.txt": "0 .5 .5 .5 .5\n1 .1 .1 .1 .1" for n in range(6)}
    data = make(tmp_path / "data", labelled({f"{n}.png": photo(n) for n in range(6)}, rows))
    with pytest.raises(UserError, match="one higher"):
        evaluate(data=data, detections=results_for(data, tmp_path / "found.json", shift=1, labels=slice(1)))
