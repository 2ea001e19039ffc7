"""Runs, checkpoints and an export that the first release really wrote. Its code comes from this clone's history."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from common.errors import UserError
from common.inference import Predictor, evaluate
from common.store.checkpoint import load_checkpoint
from common.studies.compare import compare
from common.training import Run, train
from tests.helpers import ROOT, TINY, as_vector, finish, forked_ranks, make, read_json

RELEASE = "d64820c301b4744e27972b11fe76f756ffe41f87"
# As that release's manual has it: a subclass that changes the model and the loss.
MINE = """
from dataclasses import dataclass
import torch
from ppfs.experiment import PPFSExperiment

@dataclass(kw_only=True, frozen=True)
class Mine(PPFSExperiment):
    slope: float = 0.1

    def build_model(self, num_classes):
        model = super().build_model(num_classes)
        model.backbone[0].activation = torch.nn.LeakyReLU(self.slope)
        model.neck.register_buffer("table", torch.ones(70))
        return model

    def build_criterion(self):
        base = super().build_criterion()
        return lambda outputs, targets: base(outputs, targets) | {"count": targets.valid.sum() / targets.boxes.sum()}

experiment = Mine(slope=0.3)
"""
YOLO, DETR = " ".join([*TINY["ppfs"], "precision=fp32"]), " ".join([*TINY["ffmde"], "precision=fp32"])
CASES = {
    "ppfs": f"ppfs {YOLO}",
    "yolo12": f"experiments/yolo12s.py {YOLO} image_size=64x96",
    "yolov10": f"experiments/yolov10n.py {YOLO} optimizer=adamw lr=0.001",
    "fast": f"experiments/fast.py {YOLO}",
    "mine": f"mine.py {YOLO}",
    "rtdetr": f"experiments/rtdetr_r18.py {DETR} denoising=0 queries=300 optimizer=muon",
    "ffmde": f"ffmde {DETR} denoising=0 queries=300",
}


@pytest.fixture(scope="module")
def stored(tiny_data, tmp_path_factory):
    folder = make(tmp_path_factory.mktemp("format-1"), {"mine.py": MINE})
    if subprocess.run(["git", "archive", "-o", folder / "code.tar", RELEASE], cwd=ROOT).returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "xf", "code.tar"], cwd=folder, check=True)
    script = shutil.copy(Path(__file__).with_name("make_format_1.py"), folder)  # so that it imports the code beside it
    cases = [f"{name} {case}" for name, case in CASES.items()]
    subprocess.run([sys.executable, script, tiny_data, folder / "runs", *cases], cwd=folder, check=True)
    on_two_ranks = f"ranks experiments/yolo11n.py {YOLO} batch_size=3"
    assert finish(forked_ranks(2, script, tiny_data, folder / "runs", on_two_ranks, cwd=folder)) == 0
    yield folder
    shutil.rmtree(folder)  # some gigabytes


def own_file(stored, name):
    return stored / "mine.py" if name == "mine" else None


@pytest.mark.parametrize("name", CASES)
def test_a_stored_model_finds_what_it_found(name, stored, tmp_path):
    weights = stored / "runs" / name / "best.pt"
    assert torch.load(weights, weights_only=True)["format_version"] == 1
    evaluation = evaluate(weights, experiment=own_file(stored, name), precision="fp32", device="cpu")
    evaluation.save_detections(tmp_path / "found.json")
    now, then = (
        [[row["score"], row["category_id"], *row["bbox"]] for row in read_json(path)]
        for path in (tmp_path / "found.json", stored / "runs" / f"{name}.json")
    )
    assert len(then) > 20
    np.testing.assert_allclose(now, then, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The run keeps its own")
@pytest.mark.parametrize("name", CASES)
def test_an_interrupted_run_ends_as_it_would_have(name, stored, monkeypatch):
    monkeypatch.setattr("ffmde.cem.DROPOUT", 0)
    whole, broken = Run(stored / "runs" / name), Run(stored / "runs" / f"{name}-interrupted")

    def weights(run):
        state = load_checkpoint(run.last).training["learner"]["model"]
        learnt = (tensor for key, tensor in state.items() if key.endswith(("weight", "bias")))
        return as_vector(tensor for tensor in learnt if tensor.shape != (4, 256))  # Muon no longer has those

    halfway, first_line = weights(broken), broken.history[0]
    train(own_file(stored, name), out=broken.folder, resume=True)
    assert broken.history[0] == first_line and [line["epoch"] for line in broken.history] == [1, 2]
    assert broken.history[1]["lr"] == whole.history[1]["lr"]
    error = (weights(broken) - weights(whole)).norm() / (weights(whole) - halfway).norm()
    # Adam magnifies rounding, and the layers that Muon has given up change the others' next gradients.
    assert error < {"ffmde": 0.1, "rtdetr": 0.06}.get(name, 0.002)
    assert read_json(broken.config_file)["format_version"] == 2 and broken.config.recipe.settings["batch_size"] == 4


def test_a_run_of_two_ranks_goes_on_with_the_batch_that_they_had_between_them(stored):
    whole, broken = Run(stored / "runs/ranks"), Run(stored / "runs/ranks-interrupted")
    assert finish(forked_ranks(2, ROOT / "tools/train.py", "--out", broken.folder, "--resume")) == 0
    assert [run.config.recipe.settings["batch_size"] for run in (whole, broken)] == [3, 6]
    assert broken.history[1]["lr"] == whole.history[1]["lr"]
    assert broken.history[1]["updates"] == load_checkpoint(whole.last).training["learner"]["updates"]


def test_a_subclass_that_lay_in_our_package_is_not_taken_for_ours(stored, tmp_path):
    content = torch.load(stored / "runs/mine/best.pt")
    content["experiment"]["family"] = "ppfs"  # as that release stored such a class
    torch.save(content, tmp_path / "best.pt")
    with pytest.raises(UserError, match="Mine"):
        Predictor.load(tmp_path / "best.pt")
    assert (
        load_checkpoint(tmp_path / "best.pt").build_model(stored / "mine.py").backbone[0].activation.negative_slope
        == 0.3
    )


def test_an_export_stands_in_for_its_checkpoint(stored, tiny_data):
    image = tiny_data / "images/val/val_0000.jpg"
    exported, original = (
        Predictor.load(stored / "runs/fast" / name, precision="fp32") for name in ("best.onnx", "best.pt")
    )
    assert (exported.thresholds, exported.nms_iou, exported.classes) == (original.thresholds, 0.7, original.classes)
    np.testing.assert_allclose(*(next(model(image, 0.0)).scores[:5] for model in (exported, original)), atol=1e-4)


def test_runs_are_compared_and_fine_tuned_and_left_as_they_are(stored, tiny_data, tmp_path):
    runs = [stored / "runs" / name for name in ("yolo12", "ppfs")]
    before = {path: os.stat(path).st_mtime_ns for run in runs for path in run.rglob("*")}
    assert [entry.label for entry in compare(runs, resamples=100).entries] == ["yolo12s", "ppfs"]
    tuned = train("ppfs", tiny_data, out=tmp_path, weights=runs[1] / "best.pt", scale="n", image_size=64, epochs=1)
    assert tuned.finished and before == {path: os.stat(path).st_mtime_ns for run in runs for path in run.rglob("*")}
