"""Duplicates, the splits that we cut, and check_data."""

import json

import cv2
import numpy as np
import pytest

from common.data.duplicates import find_duplicates
from common.data.readers import read_dataset
from common.data.splits import Twins, held_out_before, open_dataset, read_checked
from common.experiment import Experiment
from common.inference.predictor import Predictor
from common.store.checkpoint import load_checkpoint
from tests.helpers import TINY, command, make, refusal, texture

ROW = "0 .5 .5 .5 .5"


def photo(seed):
    return cv2.resize(texture(seed, (64, 64)), (128, 128), interpolation=cv2.INTER_CUBIC)


def labelled(images, labels=None):
    return images | {name.rpartition(".")[0] + ".txt": ROW for name in images} | (labels or {})


def test_copies_are_found_in_any_pose_and_look_alikes_are_not(tmp_path):
    random, lamp = np.random.default_rng(0), np.outer(np.linspace(60, 200, 128), np.linspace(0.7, 1, 128))
    copies = [np.rot90(side, turns) for side in (photo(0), photo(0)[::-1]) for turns in range(4)]
    copies += [cv2.resize(photo(0), (200, 150)), (0.8 * photo(0)).astype(np.uint8)]
    plain = [(lamp + random.normal(0, 4, lamp.shape)).astype(np.uint8) for _ in range(6)]
    files = {
        f"{n}.jpg": np.ascontiguousarray(image) for n, image in enumerate([*copies, *plain, photo(1), 0 * photo(1)])
    }
    near = find_duplicates([make(tmp_path, files) / name for name in files], []).near
    assert len(set(near[:10])) == 1 and len(set(near)) == 9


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


def test_the_container_sets_leak_is_found(real_data):
    dataset = read_dataset(real_data("container-320"))
    assert 156 <= Twins.find(dataset).leaked(dataset, "test").sum() <= 170
