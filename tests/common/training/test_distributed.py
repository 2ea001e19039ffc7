"""Real runs of several processes, on gloo."""

import functools
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch.testing import assert_close

from common.errors import UserError
from common.inference import evaluate
from common.training import Run, train
from common.training.parallel import convert_to_sync_batchnorm
from tests.common.training.ranks import CASES, first_update
from tests.helpers import PLAINEST, ROOT, TINY, finish, forked_ranks, randomise_norms, tiny, torchrun

TRAIN = ROOT / "tools/train.py"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of(world_size):
        folder = tmp_path_factory.mktemp("ranks")
        assert finish(forked_ranks(world_size, Path(__file__).with_name("ranks.py"), folder)) == 0
        return [torch.load(folder / f"{rank}.pt") for rank in range(2)]

    return of


@pytest.mark.parametrize("name", CASES)
def test_the_first_update_of_four_ranks_is_that_of_one_process(name, results):
    change, statistics, losses = first_update(name)
    their_change, their_statistics, their_losses = results(4)[0][name]
    assert_close(their_losses, losses, atol=0, rtol=1e-4)
    assert_close(their_statistics, statistics, atol=1e-4, rtol=1e-4)
    assert (their_change - change).norm() < (0.02 if name == "ffmde" else 0.001) * change.norm()


def test_ranks_stay_equal_even_when_some_or_all_have_no_boxes(results):
    assert_close(*results(2), atol=0, rtol=0)


def test_a_step_that_is_broken_on_one_rank_is_skipped_on_both(results):
    first = results(2)[0]
    assert first["skipped"] == 1 and first["one broken"].equal(first["without boxes"][: len(first["one broken"])])


def test_what_the_first_rank_does_alone_reaches_the_other(results):
    assert results(2)[1]["told"].tolist() == [0, 1]


def test_gradients_cross_the_ranks_once_an_update(results):
    assert results(2)[0]["exchanges"] == 1


def test_a_run_has_the_same_updates_and_scores_on_one_rank_and_on_four(trained, easy_data, tmp_path):
    words = [*TINY["ppfs"], "image_size=96", "epochs=1", "lr=1e-4", "warmup_bias_lr=0", "precision=fp32"]
    words += ["batch_size=16", "images_per_step=48", "epoch_steps=4", "warmup_epochs=1"]
    start = {"data": easy_data, "weights": trained / "best.pt"}
    alone = train(tiny("ppfs", *words), **start, out=tmp_path / "1").metrics
    assert alone["updates"] == 3 and alone["map50"] > 0.3  # of 1, 2 and 1 batches
    options = [f"--{key}={value}" for key, value in start.items()]
    run = Run(tmp_path / "4")
    assert finish(forked_ranks(4, TRAIN, "--exp", "ppfs", *options, "--out", run.folder, *words)) == 0
    assert run.config.launches[0]["world_size"] == 4 and run.metrics["updates"] == alone["updates"]
    assert run.metrics["loss/box"] == pytest.approx(alone["loss/box"], rel=1e-3)
    whole = evaluate(run.best, precision="fp32", device="cpu").metrics  # each image was scored exactly once
    assert [run.metrics["map50"], run.metrics["map"]] == pytest.approx([whole["map50"], whole["map"]], abs=1e-6)


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the ranks through /proc")
def test_torchrun_restarts_after_a_dead_rank_and_the_run_resumes_exactly(tiny_data, tmp_path):
    words = [TRAIN, "--exp", "ppfs", "--data", tiny_data, *TINY["ppfs"], *PLAINEST, "epochs=3", "--resume"]
    words += ["validate_on=test", "batch_size=8"]  # four images, so one rank's share of them is empty
    broken = Run(tmp_path / "broken")
    job = torchrun(2, "--max-restarts=2", *words, "--out", broken.folder)
    while job.poll() is None and not broken.last.exists():
        time.sleep(0.02)
    os.kill(int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[-1]), signal.SIGKILL)
    assert finish(job) == 0 and len(broken.config.launches) == 2
    assert finish(forked_ranks(2, *words, "--out", tmp_path / "whole")) == 0
    assert_close(*(torch.load(tmp_path / name / "last.pt")["weights"] for name in ("broken", "whole")), atol=0, rtol=0)


def test_the_gpus_conversion_keeps_the_function_the_tensors_and_what_is_frozen():
    model = randomise_norms(tiny("ppfs", "backbone=timm:test_efficientnet").build_model(3))
    images, tensors = torch.rand(1, 3, 64, 64), model.state_dict(keep_vars=True)
    assert any(isinstance(module, BatchNormAct2d) for module in model.modules())
    before = model(images)
    convert_to_sync_batchnorm(model)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) or module.training for module in model.modules())
    assert all(tensor is tensors[name] for name, tensor in model.state_dict(keep_vars=True).items())
    assert_close(model(images), before)
    with pytest.raises(UserError, match="sync_batchnorm=false"):
        convert_to_sync_batchnorm(torch.nn.Sequential(type("Odd", (torch.nn.BatchNorm2d,), {})(4)))
