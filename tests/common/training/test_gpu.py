import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from common.inference.predictor import Predictor
from tests.helpers import (
    ROOT,
    TINY,
    as_vector,
    checkpoint_of,
    command,
    learner_for,
    random_batch,
    read_json,
    tiny,
    update,
)

pytestmark = pytest.mark.gpu
STEADY = {"ppfs": [], "ffmde": ["cem=false", "denoising=0"]}  # nothing random in the step


def gradient(name, *words):
    learner = learner_for(tiny(name, "precision=fp32", *STEADY[name], *words))
    for seed in range(2):
        learner.backward(random_batch(seed, [1, 3, 0, 2 + seed]), 1.0)
    gradients = [
        torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in learner.model.parameters()
    ]
    return as_vector(gradients), learner.statistics.values.cpu()


@pytest.mark.parametrize("name", STEADY)
def test_graphs_eager_and_the_cpu_give_the_same_gradients_and_statistics(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_cpu = gradient(name)
    for graphs in (False, True):
        for ours, theirs in zip(gradient(name, "device=cuda", f"cuda_graphs={graphs}"), on_cpu):
            assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize(("name", "allowed"), [("ppfs", 0), ("ffmde", 1)])
def test_a_step_does_not_wait_for_the_gpu(name, allowed):
    learner, batch = learner_for(tiny(name, "device=cuda", "images_per_step=0")), random_batch(0, [1, 2])
    batch = batch.map(torch.Tensor.pin_memory)
    update(learner, batch, 60)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        update(learner, batch, 61)
        torch.cuda.set_sync_debug_mode("default")
    waits = [
        (warning.filename, warning.lineno) for warning in caught if "called a synchronizing" in str(warning.message)
    ]
    assert len(waits) == allowed, waits


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", STEADY)
def test_half_precision_learns(name, precision):
    learner = learner_for(tiny(name, "device=cuda", f"precision={precision}", "images_per_step=0"))
    losses = [sum(update(learner, random_batch(0, [1, 3, 2, 2]), step).values()).item() for step in range(120)]
    assert np.mean(losses[-10:]) < 0.75 * losses[0] and learner.skipped < 15


def test_a_crowded_batch_gets_a_graph_of_its_own_beside_the_usual_one():
    learner = learner_for(tiny("ffmde", "device=cuda", "images_per_step=0"))
    for step, counts in enumerate([[1, 2], [9, 0], [3, 3], [11, 1]]):
        update(learner, random_batch(step, counts), step)
    assert [type(route).__name__ for route in learner.objective.run_model.routes.values()] == [
        "Graphed"
    ] * 2 and learner.skipped == 0


def test_the_papers_batch_fits_well_inside_24_gb():
    torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    learner = learner_for(
        tiny("ppfs", "device=cuda", "scale=s", "image_size=640", "batch_size=16", "images_per_step=0")
    )
    update(learner, random_batch(0, [60] * 16, side=640), 0)
    assert torch.cuda.max_memory_reserved() < 16 * 2**30


def test_a_run_on_nccl_with_workers_resumes_and_predicts_as_on_the_cpu(easy_data, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--master_addr=127.0.0.1", ROOT / "tools/train.py"]
    words = ["--exp", "ppfs", "--data", easy_data, "--out", tmp_path / "run", *TINY["ppfs"], "device=auto", "workers=2"]
    words += ["image_size=96", "batch_size=8", "mosaic=0", "mixup=0", "zoom=0.1"]
    subprocess.run([*launch, *words, "epochs=3"], check=True, timeout=200)
    subprocess.run([*launch, *words, "epochs=14", "--resume"], check=True, timeout=200)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["map50"] > 0.5
    paths = sorted((easy_data / "images/val").iterdir())
    gpu, cpu = (
        [
            found.scores[0]
            for found in Predictor.load(tmp_path / "run/best.pt", device=device, precision="fp32").all_detections(paths)
            if len(found.scores)
        ]
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(gpu, cpu, atol=0.02)


@pytest.mark.parametrize(
    "words",
    [
        "fast pretrained=none",
        "fast pretrained=none finest_stride=4 half_turn=true crop=64 freeze=backbone",
        "ppfs_adaptive scale=n",
        "ppfs_curvature scale=n",
        "distilled teacher=teacher.pt",
        "yolov10n",
        "rtdetr_deim",
        "rtdetr_l",
        "faster_rcnn",
        "retinanet_r50",
    ],
)
def test_the_other_experiments_train_and_validate(words, tiny_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint_of(tiny("ppfs"), ("dent", "hole", "rust")).save(tmp_path / "teacher.pt")
    name, *settings = words.split()
    settings += ["image_size=160", "epochs=2", "epoch_steps=3", "batch_size=4", "workers=0", "device=cuda"]
    assert command("train", "--exp", name, "--data", tiny_data, "--out", "run", *settings) == 0
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["skipped_steps"] for line in lines] == [0, 0]
    assert sum(value for key, value in lines[-1].items() if key.startswith("loss/")) > 0


def test_evaluate_scores_as_on_the_cpu(trained, tmp_path):
    def map50(*settings):
        assert command("evaluate", "--weights", trained / "best.pt", "--json", tmp_path / "scores.json", *settings) == 0
        return read_json(tmp_path / "scores.json")["map50"]

    on_cpu = map50("device=cpu", "precision=fp32")
    assert on_cpu > 0.5
    for precision in ("fp32", "bf16", "fp16"):
        assert map50("device=cuda", f"precision={precision}") == pytest.approx(on_cpu, abs=0.02)


def test_a_deployed_ffmde_finds_what_it_does_on_the_cpu(detr_run, tiny_data, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    paths = sorted((tiny_data / "images/val").iterdir())
    predictors = [Predictor.load(detr_run / "best.pt", device=device, precision="fp32") for device in ("cuda", "cpu")]
    gpu, cpu = ([found.scores[0] for found in predictor.all_detections(paths)] for predictor in predictors)
    np.testing.assert_allclose(gpu, cpu, rtol=0.02)
