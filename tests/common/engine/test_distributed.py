"""Real two-process runs under torchrun, on gloo."""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.common.engine.ranks import batch_for, experiment_for
from tests.helpers import ROOT, TINY, TORCHRUN, command, learner_for


def start(*words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen([*TORCHRUN, f"--master_port={port}", *map(str, words)], env=environment)


def finish(process):
    try:
        return process.wait(240)
    finally:
        process.terminate()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    assert finish(start(Path(__file__).with_name("ranks.py"), folder)) == 0
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def test_ranks_stay_equal_even_when_one_has_no_boxes(ranks):
    assert_close(ranks[0], ranks[1], atol=0, rtol=0)


@pytest.mark.parametrize("name", ["ppfs", "ffmde"])
def test_two_ranks_update_as_one_process_that_accumulates(name, ranks):
    learner = learner_for(experiment_for(name))
    before = learner.weights.clone()
    learner.accumulate(batch_for(0, name)), learner.accumulate(batch_for(1, name)), learner.update(60)
    change = learner.weights - before
    assert (ranks[0][name] - before - change).norm() < 0.02 * change.norm()


def test_a_step_that_is_broken_on_one_rank_is_skipped_on_both(ranks):
    after = ranks[0]["one broken"]
    assert ranks[0]["skipped"] == 1 and after.equal(ranks[0]["one without boxes"][: len(after)])


def test_sharded_validation_gives_the_metrics_of_one_process(trained, easy_data, tmp_path):
    words = ["--exp", "ppfs", "--data", easy_data, "--weights", trained / "best.pt", *TINY["ppfs"], "image_size=96"]
    words += ["epochs=1", "lr=1e-4", "warmup_bias_lr=0", "batch_size=16", "precision=fp32"]
    assert finish(start(ROOT / "tools/train.py", *words, "--out", tmp_path / "run")) == 0
    line = json.loads((tmp_path / "run/metrics.jsonl").read_text())
    assert (
        command(
            "evaluate",
            "--weights",
            tmp_path / "run/best.pt",
            "--json",
            tmp_path / "one.json",
            "precision=fp32",
            "device=cpu",
        )
        == 0
    )
    one = json.loads((tmp_path / "one.json").read_text())
    assert line["map50"] > 0.3 and [line["map50"], line["map"]] == pytest.approx([one["map50"], one["map"]], abs=1e-6)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks through /proc")
def test_a_dead_rank_ends_the_job_which_then_resumes_exactly(tiny_data, tmp_path):
    words = [ROOT / "tools/train.py", "--exp", "ffmde", "--data", tiny_data, *TINY["ffmde"], "epochs=3", "batch_size=2"]
    words += ["validate_on=test"]  # four images, so one rank's shard is empty
    job = start(*words, "--out", tmp_path / "broken")
    while not (tmp_path / "broken/last.pt").exists() and job.poll() is None:
        time.sleep(0.02)
    os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[-1]), signal.SIGKILL)
    assert finish(job) != 0
    assert finish(start(*words, "--out", tmp_path / "broken", "--resume")) == 0
    assert finish(start(*words, "--out", tmp_path / "whole")) == 0
    assert_close(*(torch.load(tmp_path / name / "last.pt")["weights"] for name in ("broken", "whole")), atol=0, rtol=0)
