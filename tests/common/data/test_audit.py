"""The splits that we cut, and check_data."""

import json
import re

import numpy as np
import pytest
from pycocotools.coco import COCO

from common.data.readers import read_dataset
from common.data.splits import held_out_before, open_dataset, read_checked
from common.experiment import Experiment
from common.inference.predictor import Predictor
from common.store.checkpoint import load_checkpoint
from tests.helpers import TINY, command, labelled, make, photo, refusal


def test_a_cut_is_seeded_stratified_keeps_twins_together_and_outlasts_new_images(tmp_path):
    images = {f"train/{n}{side}.png": photo(n)[::step] for n in range(40) for side, step in (("a", 1), ("b", -1))}
    make(tmp_path, labelled(images, {f"train/{n}{side}.txt": "1 .5 .5 .5 .5" for n in range(3) for side in "ab"}))
    (dataset, twins), other = open_dataset(tmp_path, Experiment()), open_dataset(tmp_path, Experiment(split_seed=1))[0]
    assert not twins.leaked(dataset, "val").any() and 6 <= len(dataset.splits["val"]) <= 12
    assert all({record.labels[0] for record in split} == {0, 1} for split in dataset.splits.values())
    assert other.cut != dataset.cut == open_dataset(tmp_path, Experiment(seed=7))[0].cut
    make(tmp_path, labelled({f"train/0{n}.png": photo(100 + n) for n in range(9)}))
    assert open_dataset(tmp_path, Experiment(), dataset.cut)[0].cut == dataset.cut
    dataset.splits["val"][0].path.unlink()
    again = open_dataset(tmp_path, Experiment(), dataset.cut)[0]
    assert [record.path for record in again.splits["val"]] == [record.path for record in dataset.splits["val"][1:]]
    namesakes = make(tmp_path / "new", labelled({name: photo(200 + n) for n, name in enumerate(images)}))
    assert not held_out_before(*read_checked(namesakes), dataset.cut)


def test_a_run_keeps_its_bit_depth_and_its_cut_for_fine_tuning(tmp_path):
    dark = {f"{n}.png": photo(n).astype(np.uint16) << (8 if n == 0 else 3) for n in range(12)}
    words = ["--exp", "ppfs", "--data", make(tmp_path / "data", labelled(dark)), *TINY["ppfs"], "epochs=1"]
    assert command("train", *words, "--out", tmp_path / "1") == 0
    (found,) = Predictor.load(tmp_path / "1/best.pt")(tmp_path / "data/5.png")
    assert found.image.max() < 8  # as dark as in training, though by itself it would pass for 12 bits
    make(tmp_path / "data", labelled({f"new{n}.png": photo(50 + n) for n in range(20)}))
    assert command("train", *words, "--out", tmp_path / "2", "--weights", tmp_path / "1/best.pt") == 0
    assert load_checkpoint(tmp_path / "1/best.pt").cut == load_checkpoint(tmp_path / "2/best.pt").cut != {}


@pytest.fixture
def leaky(tmp_path):
    images = {f"train/{n}.png": photo(n) for n in range(6)}
    images |= {"val/turned.png": np.rot90(photo(0)).copy(), "val/same.png": photo(1), "val/new.png": photo(9)}
    return make(
        tmp_path / "data",
        labelled(images, {"val/same.txt": "1 .5 .5 .2 .2", "classes.txt": "scratch\nscratchs\nzone1\nzone2"}),
    )


def test_check_data_reports_leaks_conflicts_and_typos(leaky, tmp_path, capsys):
    assert command("check_data", leaky, "--json", tmp_path / "a.json", "--out", tmp_path / "out", "image_size=64") == 0
    report = json.loads((tmp_path / "a.json").read_text())
    assert [[split[key] for key in ("images", "boxes", "leaked")] for split in report["splits"].values()] == [
        [6, 6, 0],
        [3, 3, 2],
    ]
    assert [problem["kind"] for problem in report["problems"]] == ["suspect class", "conflicting duplicate"]
    assert "Leak: 2 of the 3 val" in capsys.readouterr().out
    assert {"batch.jpg", "duplicates.jpg"} < {path.name for path in (tmp_path / "out").iterdir()}


def test_training_and_evaluation_score_the_unseen_images_too(leaky, tmp_path, capsys):
    assert command("train", "--exp", "ppfs", "--data", leaky, "--out", tmp_path / "run", *TINY["ppfs"], "epochs=1") == 0
    assert "Leak:" in capsys.readouterr().out and "unseen_map50" in (tmp_path / "run/metrics.jsonl").read_text()
    memorised = [{"image_id": "turned", "category_id": 0, "bbox": [32, 32, 64, 64], "score": 0.9}]
    (tmp_path / "found.json").write_text(json.dumps(memorised))
    assert (
        command("evaluate", "--detections", tmp_path / "found.json", "--data", leaky, "--json", tmp_path / "a.json")
        == 0
    )
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["leaked"], report["unseen_map50"]) == (2, 0) and report["map50"] == pytest.approx(51 / 101 / 2)


def test_broken_files_stop_training_before_anything_is_written(leaky, tmp_path, capsys):
    make(leaky, {"train/3.png": (leaky / "train/3.png").read_bytes()[:-500]})
    assert "3.png" in refusal(capsys, "train", "--exp", "ppfs", "--data", leaky, "--out", tmp_path / "run")
    make(leaky, {"train/2.txt": "0 1 2"})
    assert "2.txt:1" in refusal(capsys, "check_data", leaky) and not (tmp_path / "run").exists()


def test_our_own_output_is_not_read_as_data(leaky, monkeypatch):
    monkeypatch.chdir(leaky)
    assert command("check_data", ".", "image_size=64") == 0
    assert (leaky / "runs/check/batch.jpg").exists() and not read_dataset(leaky).problems


def test_one_cause_is_told_once_and_errors_fit_a_screen(tmp_path, capsys):
    faults = ["0 1 2", "0 30 20 9 9", "x .5 .5 .5 .5"]
    make(tmp_path, {f"{n}.png": None for n in range(90)} | {f"{n}.txt": f"{faults[n % 3]}\n" * 4 for n in range(90)})
    assert command("check_data", tmp_path) == 2
    said = "".join(capsys.readouterr())
    assert len(said.splitlines()) < 24 and said.count("not pixels") == 1 and said.count("119 more places") == 3


def test_saved_labels_are_what_was_read_and_read_back_alike(leaky, tmp_path):
    assert command("check_data", leaky, "--save-labels", tmp_path / "all.json", "--out", tmp_path / "out") == 0
    saved = COCO(tmp_path / "all.json")
    found = {
        (image["split"], image["file_name"]): [
            (saved.cats[box["category_id"]]["name"], np.round(box["bbox"]).tolist()) for box in saved.imgToAnns[number]
        ]
        for number, image in saved.imgs.items()
    }
    assert len(found) == 9 and found["train", "train/0.png"] == [("scratch", [32, 32, 64, 64])]
    assert found["val", "val/same.png"] == [("scratchs", [51, 51, 26, 26])]


def test_saved_labels_keep_their_splits_and_never_hide_their_source(tmp_path):
    data = make(tmp_path / "data", labelled({"a.png": photo(0), "b.png": photo(1)}))
    make(data, {"train.txt": "a.png", "test.txt": "b.png"})
    assert command("check_data", data, "--save-labels", data / "all.json", "--out", tmp_path / "out") == 0
    make(data, {"a.txt": "0 .5 .5 .5 .5\n0 .1 .1 .1 .1"})
    for source, boxes in ((data, 2), (data / "all.json", 1)):
        splits = read_dataset(source).splits
        assert {name: [len(record.labels) for record in splits[name]] for name in splits} == {
            "train": [boxes],
            "test": [1],
        }


def test_a_class_that_val_lacks_is_noted_and_not_shown_as_calibrated(leaky, tmp_path, capsys):
    make(leaky, {"train/4.txt": "2 .5 .5 .5 .5"})
    assert command("check_data", leaky, "--out", tmp_path / "out", "image_size=64") == 0
    assert "'zone1' has no box in val" in capsys.readouterr().out
    words = ["--exp", "ppfs", "--data", leaky, "--out", tmp_path / "run", *TINY["ppfs"], "epochs=1"]
    assert command("train", *words, "required_recall=0.95") == 0
    assert re.search(r"scratchs reaches only \d+% recall", capsys.readouterr().err)
    assert command("evaluate", "--weights", tmp_path / "run/best.pt") == 0
    assert re.search(r"zone1 .*not calibrated", capsys.readouterr().out)


def test_a_set_with_defects_only_in_test_is_pooled_and_cut_anew(tmp_path):
    mask = np.zeros((128, 128), np.uint8)
    mask[20:40, 30:60] = 255
    files = {f"train/good/{n}.png": photo(n) for n in range(10)} | {"test/good/0.png": photo(10)}
    for kind, start in (("crack", 20), ("hole", 40)):
        files |= {f"test/{kind}/{n}.png": photo(start + n) for n in range(5)}
        files |= {f"ground_truth/{kind}/{n}_mask.png": mask for n in range(5)}
    dataset, _ = open_dataset(make(tmp_path, files), Experiment())
    assert dataset.classes == ["crack", "hole"] and sum(map(len, dataset.splits.values())) == 21
    for split in ("train", "val", "test"):
        assert {label for record in dataset.splits[split] for label in record.labels} == {0, 1}
