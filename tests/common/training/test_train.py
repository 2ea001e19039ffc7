"""Whole runs: that they learn, resume exactly, and survive what machines do to them."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from common.training import loop
from common.training.step import Learner
from tests.helpers import PLAINEST, ROOT, TINY, command, make, refusal


def words(name, data, out, *more):
    small = [*TINY[name], *(PLAINEST if name == "ppfs" else ())]
    return ["--exp", name, "--data", data, "--out", out, *small, "epochs=4", "mosaic_off_epochs=2", *more]


def history(run):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in line.items() if key not in ("seconds", "images_per_s")} for line in lines]


def assert_same_run(a, b):
    first, second = (torch.load(run / "last.pt", weights_only=True) for run in (a, b))
    assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert_close(first["training"]["learner"]["model"], second["training"]["learner"]["model"], atol=0, rtol=0)
    assert history(a) == history(b)


@pytest.fixture(scope="module")
def unbroken(tiny_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert command("train", *words("ppfs", tiny_data, out)) == 0
    return out


def test_it_learns_and_leaves_a_whole_run_folder(trained):
    lines = history(trained)
    assert [line["epoch"] for line in lines] == list(range(1, 17)) and lines[-1]["map50"] > 0.6
    assert {"config.json", "last.pt", "best.pt"} <= {path.name for path in trained.iterdir()}
    assert list(trained.glob("events.out.tfevents.*"))
    best = max(lines, key=lambda line: line["map50"] + line["map"])
    assert torch.load(trained / "best.pt", weights_only=True)["metrics"]["epoch"] == best["epoch"]


def stop_at(monkeypatch, stop):
    update = Learner.update

    def interrupted(self, batches, steps):
        if stop in steps:
            raise KeyboardInterrupt
        return update(self, batches, steps)

    monkeypatch.setattr(Learner, "update", interrupted)


@pytest.mark.parametrize("step", [0, 3, 4])
def test_a_resumed_run_equals_an_unbroken_one_with_any_workers(step, unbroken, tiny_data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, step)
        assert command("train", *words("ppfs", tiny_data, tmp_path)) == 130
    assert command("train", "--out", tmp_path, "--resume", f"workers={step % 2}") == 0
    assert_same_run(tmp_path, unbroken)


def test_muon_resumes_exactly(tiny_data, tmp_path, monkeypatch):
    def train_into(name, *flags):
        more = "epochs=2", "optimizer=muon", "fsf=true", "fim=true"
        return command("train", *words("ppfs", tiny_data, tmp_path / name, *more), *flags)

    assert train_into("whole", "--resume") == 0  # nothing there: it starts
    with monkeypatch.context() as patch:
        stop_at(patch, 3)
        assert train_into("broken") == 130
    assert train_into("broken", "--resume") == 0
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_adamw_and_a_random_model_resume_exactly(detr_run, tiny_data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 3)
        assert command("train", "--exp", "ffmde", "--data", tiny_data, "--out", tmp_path, *TINY["ffmde"]) == 130
    assert command("train", "--out", tmp_path, "--resume") == 0
    assert_same_run(detr_run, tmp_path)


def launch(arguments, out):
    process = subprocess.Popen([sys.executable, ROOT / "tools/train.py", *arguments], stderr=subprocess.PIPE, text=True)
    while not (out / "last.pt").exists() and process.poll() is None:
        time.sleep(0.01)
    return process


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_a_run_that_resumes(sent, unbroken, tiny_data, tmp_path):
    process = launch(words("ppfs", tiny_data, tmp_path), tmp_path)
    process.send_signal(sent)
    assert "Traceback" not in process.communicate(timeout=60)[1] and process.returncode != 0
    assert command("train", "--out", tmp_path, "--resume") == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the worker through /proc")
def test_a_dead_worker_ends_the_job(tiny_data, tmp_path):
    process = launch(words("ppfs", tiny_data, tmp_path, "workers=1", "epochs=99"), tmp_path)
    for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
        os.kill(int(child), signal.SIGKILL)
    assert "loader process died" in process.communicate(timeout=60)[1] and process.returncode == 2


def test_a_full_disk_leaves_a_run_that_resumes(unbroken, tiny_data, tmp_path, monkeypatch, capsys):
    def fsync(descriptor):
        if (tmp_path / "last.pt").exists() and os.fstat(descriptor).st_size > 1e6:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert "No space left" in refusal(capsys, "train", *words("ppfs", tiny_data, tmp_path))
    assert not list(tmp_path.glob(".*partial"))
    assert command("train", "--out", tmp_path, "--resume") == 0
    assert_same_run(tmp_path, unbroken)


def test_lasting_divergence_stops_the_run_with_a_reason(tiny_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loop, "MAX_SKIPPED_IN_A_ROW", 2)
    message = refusal(capsys, "train", *words("ppfs", tiny_data, tmp_path, "lr=1e30", "epochs=9"))
    assert "not finite" in message and "lower lr" in message


def test_running_out_of_memory_says_what_to_change(tiny_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Learner, "update", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert "batch_size" in refusal(capsys, "train", *words("ppfs", tiny_data, tmp_path))


def test_a_run_is_never_overwritten_or_resumed_as_another(unbroken, tiny_data, tmp_path, capsys):
    assert "never overwritten" in refusal(capsys, "train", *words("ppfs", tiny_data, unbroken))
    assert "lr=0.01" in refusal(capsys, "train", "--out", unbroken, "--resume", "lr=0.5")
    assert "a run of ppfs" in refusal(capsys, "train", "--exp", "ffmde", "--out", unbroken, "--resume")
    changed = make(shutil.copytree(tiny_data, tmp_path / "data"), {"labels/train/train_0000.txt": "0 .5 .5 .1 .1"})
    assert "data changed" in refusal(capsys, "train", "--out", unbroken, "--resume", "--data", changed)


def test_the_demo_is_labelled_numbered_and_overridable(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("common.training.launch.DEMO_IMAGES", {"train": 4, "val": 4})
    for seed in (42, 1):
        settings = [f"seed={seed}", "epochs=1", "image_size=64", "device=cpu"]
        assert command("train", "--exp", ROOT / "experiments/yolo12s.py", *settings) == 0
    assert sorted(os.listdir("runs")) == ["yolo12s-demo", "yolo12s-demo-2"] and "DEMO" in capsys.readouterr().out
    settings = json.loads(Path("runs/yolo12s-demo/config.json").read_text())["settings"]
    assert (settings["epochs"], settings["scale"]) == (1, "n")
    assert command("train", "--exp", ROOT / "experiments/yolo12s.py", "seed=42", "--resume") == 0
    assert "yolo12s-demo (resumed)" in capsys.readouterr().out


def test_backgrounds_join_the_training_set_and_the_data_is_left_alone(tiny_data, tmp_path, capsys):
    before = {path: path.stat().st_mtime_ns for path in tiny_data.rglob("*")}
    folder = make(
        tmp_path / "good",
        {"a.png": None, "b/c.jpg": None, "held-out.jpg": (tiny_data / "images/val/val_0000.jpg").read_bytes()},
    )
    assert command("train", *words("ppfs", tiny_data, tmp_path / "run", "epochs=1", f"backgrounds={folder}")) == 0
    assert "10 train" in capsys.readouterr().out
    assert before == {path: path.stat().st_mtime_ns for path in tiny_data.rglob("*")}
