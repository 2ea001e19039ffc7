import copy
import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from common.engine.graphs import Accelerated
from common.engine.muon import orthogonalise
from common.engine.optim import Schedule
from common.settings import load_experiment
from tests.helpers import learner_for, random_batch, tiny

DETECTORS = ["ppfs", "ffmde"]


def test_an_update_equals_the_recipe_in_plain_pytorch():
    experiment = tiny("ppfs", "precision=fp32", "warmup_epochs=0", "final_lr=1", "clip_norm=300", "ema_ramp=2")
    learner = learner_for(experiment)
    model, average = copy.deepcopy(learner.model), copy.deepcopy(learner.model.state_dict())
    groups = [
        {
            "params": [p],
            "lr": 0.05 if ".fsf." in name or ".fim." in name else 0.01,
            "weight_decay": 5e-4 * (p.ndim == 4),
        }
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.937, nesterov=True)
    optimizer.zero_grad()
    for step in range(2):
        batch = random_batch(step, [1, 2, 0, 3])
        learner.step(batch, step)
        losses = experiment.build_criterion()(model(batch.images.permute(0, 3, 1, 2) / 255), batch.targets)
        (4 * sum(losses.values())).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 300)
    optimizer.step()
    assert_close(learner.model.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-3)
    decay = 0.9999 * (1 - math.exp(-1 / 2))
    for name, value in learner.average.model.state_dict().items():
        latest = model.state_dict()[name]
        if "running" in name:
            latest = (latest - 0.97**2 * average[name]) / (1 - 0.97**2)
        if value.is_floating_point():
            assert_close(value, decay * average[name] + (1 - decay) * latest, atol=1e-4, rtol=1e-3)


def test_the_average_has_the_datas_statistics_from_the_first_steps():
    learner, batch = (
        learner_for(tiny("ppfs", "precision=fp32", "lr=1e-9", "warmup_bias_lr=0")),
        random_batch(0, [1] * 4),
    )
    for step in range(3):
        learner.step(batch, step)
    stem = learner.average.model.backbone[0]
    assert_close(
        stem.norm.running_var, stem.conv(learner.runtime.to_input(batch.images)).var((0, 2, 3)), rtol=0.01, atol=1e-5
    )


def test_the_papers_schedules():
    yolo, detr = Schedule(load_experiment("ppfs"), 100), Schedule(load_experiment("ffmde"), 360)
    assert [yolo.lr(0), yolo.lr(0, bias=True), yolo.momentum(0), yolo.momentum(300)] == pytest.approx(
        [0, 0.1, 0.8, 0.937]
    )
    assert [yolo.lr(10_000), yolo.lr(20_000), yolo.lr(20_000, 5)] == pytest.approx([0.00505, 1e-4, 5e-4])
    assert [yolo.batches_per_update(step) for step in (0, 100, 300)] == [1, 2, 4]
    assert Schedule(load_experiment("ppfs"), 100, world_size=4).batches_per_update(300) == 1
    assert [detr.lr(1000), detr.lr(30_000), detr.batches_per_update(9000)] == pytest.approx([5e-5, 1e-4, 1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "optimizer"), [("ppfs", "sgd"), ("ppfs", "muon"), ("ffmde", "adamw")])
def test_a_non_finite_step_changes_nothing(name, optimizer, device):
    learner = learner_for(tiny(name, f"optimizer={optimizer}", "images_per_step=0", f"device={device}"))
    before, to_input = torch.cat([learner.weights, learner.statistics]), learner.runtime.to_input
    object.__setattr__(learner.runtime, "to_input", lambda images: to_input(images) * torch.nan)
    learner.step(random_batch(0, [1, 2]), 60)
    assert torch.cat([learner.weights, learner.statistics]).equal(before) and learner.skipped_in_a_row == 1
    object.__setattr__(learner.runtime, "to_input", to_input)
    learner.step(random_batch(0, [1, 2]), 61)
    assert learner.weights.isfinite().all() and not learner.weights.equal(before[: len(learner.weights)])
    assert (learner.skipped, learner.skipped_in_a_row) == (1, 0)


def test_muon_orthogonalises():
    matrices = torch.randn(3, 40, 20)
    u, _, v = torch.linalg.svd(matrices, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalise(matrices) - u @ v, 2).max() < 0.35


class HostReads(TorchDispatchMode):
    """Records the operators that would make a GPU wait for the host."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        masked = "index" in operator.__name__ and any(
            getattr(index, "dtype", None) == torch.bool
            for part in arguments
            if isinstance(part, list)
            for index in part
        )
        if masked or operator.__name__.startswith(
            ("_local_scalar", "nonzero", "masked_select", "_unique", "equal", "bincount")
        ):
            self.seen.append(operator.__name__)
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize(("name", "transfers"), [("ppfs", 0), ("ffmde", 1)])
def test_a_step_reads_nothing_back_but_the_matchers_costs(name, transfers, monkeypatch):
    learner, copies, cpu = learner_for(tiny(name, "images_per_step=0")), [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: copies.append(1) or cpu(tensor))
    batch = random_batch(0, [1, 2])
    with HostReads() as reads:
        learner.step(batch, 60)
    assert reads.seen == [] and len(copies) == transfers


@pytest.mark.parametrize("name", DETECTORS)
def test_the_model_is_one_graph_whatever_the_box_counts(name):
    graphs, model = [], tiny(name).build_model(3)
    torch._dynamo.reset()
    compiled = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False
    )
    for counts in ([1, 2], [5, 0], [0, 0]):
        batch = random_batch(0, counts)
        compiled(batch.images.permute(0, 3, 1, 2) / 255, *model.prompts(batch.targets, (64, 64)))
    assert len(graphs) == 1


def test_gradients_cross_the_ranks_only_on_an_update(monkeypatch):
    learner, sizes = learner_for(tiny("ppfs", "images_per_step=12")), []
    monkeypatch.setattr("common.engine.learner.mean_over_ranks", lambda tensor: sizes.append(len(tensor)))
    for step in range(60, 66):
        learner.step(random_batch(0, [1, 1]), step)
    assert sizes.count(len(learner.gradient)) == 2


def test_a_failing_compiler_does_not_fail_the_run(monkeypatch):
    def broken(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    with pytest.warns(UserWarning, match="without torch.compile"):
        assert Accelerated(model, compiled=True, graphs=False)(x).equal(model(x))
