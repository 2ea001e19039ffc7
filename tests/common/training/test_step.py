import copy
import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from common import graphs
from common.data.records import Record
from common.errors import UserError
from common.graphs import Accelerated
from common.inference.network import deploy
from common.layers import Unit, fold
from common.store.experiment_files import EXPERIMENTS, load_experiment
from common.training.muon import Muon, orthogonalise
from common.training.planner import Planner
from common.training.schedule import Schedule
from ppfs.experiment import PPFSExperiment
from tests.helpers import as_vector, learner_for, random_batch, randomise_norms, snapshot, tiny, update

DETECTORS = ["ppfs", "ffmde"]


def subclass(base, **methods):
    return type("Mine", (type(base),), methods)(**vars(base))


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
    batches = [random_batch(step, [1, 2, 0, 3]) for step in range(2)]
    learner.update(iter(batches), range(2))
    for batch in batches:
        (4 * sum(experiment.build_criterion()(model(batch.images), batch).values())).backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 300) > 300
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
    learner = learner_for(tiny("ppfs", "precision=fp32", "lr=1e-9", "warmup_bias_lr=0"))
    batch = random_batch(0, [1] * 4)
    for step in range(3):
        update(learner, batch, step)
    stem = learner.average.model.backbone[0]
    assert_close(stem.norm.running_var, stem.conv(batch.images).var((0, 2, 3)), rtol=0.01, atol=1e-5)


TESTED_APART = {"tables", "distilled", "faster_rcnn", "retinanet_r50"}
PARTS_OF_FFMDE_FULL = {"ffmde_mffn_atup", "ffmde_mffn_bbdes", "ffmde_mffn_tssa", "ffmde_mffn_tssa_atup"}
TRAINED_HERE = {path.stem for path in EXPERIMENTS.glob("*.py")} - TESTED_APART - PARTS_OF_FFMDE_FULL


@pytest.mark.parametrize("name", sorted(TRAINED_HERE))
def test_every_experiment_lowers_its_loss(name):
    """Down the gradient alone and with the same noise each time, so that nothing else can pass for learning."""
    words = "optimizer=sgd momentum=0 weight_decay=0 warmup_epochs=0 warmup_steps=0 clip_norm=1 lr=0.01 precision=fp32"
    every_token = (
        ["queries=300", "lr=0.002"] if "ffmde" in name or "detr" in name else []
    )  # or the choice among them would jump
    records = [Record.of(Path("absent.png"), (64, 64), [[0, 0, 6, 6]], [0])]
    experiment, _ = Planner(tiny(name, *words.split(), *every_token), records, [], ["a"], on_gpu=False).settle()
    learner, batch = learner_for(experiment), random_batch(0, [1, 2, 2, 3])
    losses = []
    for step in range(4):
        torch.manual_seed(0)
        losses.append(sum(update(learner, batch, step).values()).item())
    assert min(losses) < 0.997 * losses[0] and learner.skipped == 0


@pytest.mark.parametrize("name", DETECTORS)
def test_each_loss_has_its_weight(name):
    keys = {"ppfs": ("box", "class", "dfl", "physics"), "ffmde": ("class", "l1", "giou")}[name]
    base, batch = tiny(name), random_batch(0, [1, 2])
    outputs = base.build_model(3)(batch.images)
    plain = base.build_criterion()(outputs, batch)
    for key in keys:
        tripled = tiny(name, f"{key}_weight={3 * getattr(base, f'{key}_weight')}").build_criterion()(outputs, batch)
        assert_close(tripled, plain | {key: 3 * plain[key]})


@pytest.mark.parametrize("name", DETECTORS)
def test_a_box_loss_gets_pixels_and_may_be_nan_on_padding(name):
    seen = []

    def box_loss(self, predicted, labelled):
        seen.append(labelled)
        return ((predicted[:, 2:] - predicted[:, :2]) / (labelled[:, 2:] - labelled[:, :2])).sum(1)

    learner, batch = learner_for(subclass(tiny(name), box_loss=box_loss)), random_batch(0, [2, 0])
    assert all(loss.isfinite() for loss in update(learner, batch, 60).values()) and learner.skipped == 0
    assert all((seen[0] == box).all(1).any() for box in batch.boxes.flatten(0, 1))
    with pytest.raises(UserError, match="not their sum"):
        update(learner_for(subclass(tiny(name), box_loss=lambda _, a, b: (a - b).mean())), batch, 60)


def without_gradients(self, num_classes):
    model = PPFSExperiment.build_model(self, num_classes)
    model.backbone.requires_grad_(False)
    return model


FREEZINGS = {
    "setting": lambda words: tiny("ppfs", *words, "freeze=backbone"),
    "patterns": lambda words: tiny("ppfs", *words, "freeze=backbone.[0-3], *bone.[4-8]"),
    "lr_factor": lambda words: subclass(tiny("ppfs", *words), lr_factor=lambda _, name: float("backbone" not in name)),
    "requires_grad": lambda words: subclass(tiny("ppfs", *words), build_model=without_gradients),
}


@pytest.mark.parametrize(("way", "optimizer"), list(zip(FREEZINGS, ["sgd", "muon", "sgd", "adamw"])))
def test_what_is_frozen_does_not_change_at_all(way, optimizer):
    learner = learner_for(FREEZINGS[way]([f"optimizer={optimizer}", "weight_decay=0.5"]))
    before = snapshot(learner.model)
    for step in range(3):
        update(learner, random_batch(step, [1, 2]), step)
    for model in (learner.model, learner.average.model):
        changed = {name.partition(".")[0] for name, value in snapshot(model).items() if not value.equal(before[name])}
        assert changed == {"neck", "head"}


@pytest.mark.parametrize(("pattern", "cause"), [("backbon", "backbone, neck, head"), ("*", "nothing to train")])
def test_freezing_nothing_or_everything_is_refused(pattern, cause):
    with pytest.raises(UserError, match=cause):
        learner_for(tiny("ppfs", f"freeze={pattern}"))


def test_a_slowed_part_starts_its_biases_slowly_too():
    schedule = Schedule(load_experiment("ppfs"), 100)
    assert [schedule.lr(0, factor, bias=True) for factor in (0.01, 1, 5)] == pytest.approx([0.001, 0.1, 0.1])


def test_a_users_optimiser_keeps_its_rate_and_skips_broken_steps():
    base = tiny("ppfs", "warmup_epochs=0", "final_lr=1")
    learner = learner_for(subclass(base, build_optimizer=lambda _, groups: torch.optim.RMSprop(groups, 1e-4)))
    before = snapshot(learner.model)
    with learner.model.backbone[0].register_forward_hook(lambda _, __, x: x * torch.nan):
        update(learner, random_batch(0, [1, 2]), 0)
    assert_close(snapshot(learner.model), before, atol=0, rtol=0)
    update(learner, random_batch(0, [1, 2]), 1)
    assert {round(group["lr"], 9) for group in learner.optimisers.members[0].param_groups} == {1e-4, 5e-4}


def test_fp16_lowers_its_scale_on_an_overflow_and_then_updates_as_fp32_does():
    changes = []
    for precision in ("fp32", "fp16"):
        learner = learner_for(tiny("yolov8s", f"precision={precision}", "clip_norm=1e9", "freeze=backbone,neck"))
        randomise_norms(learner.model.backbone), randomise_norms(learner.model.neck)
        before = as_vector(learner.model.parameters())
        if precision == "fp16":
            learner.scaler.load_state_dict(learner.scaler.state_dict() | {"scale": 2.0**18})
        while learner.updates == learner.skipped < 20:
            update(learner, random_batch(0, [1, 2]), 60)
        changes.append(as_vector(learner.model.parameters()) - before)
    assert learner.skipped > 0 and learner.scaler.get_scale() == 2 ** (18 - learner.skipped)
    assert changes[1].norm().item() == pytest.approx(changes[0].norm().item(), rel=0.2)


def test_the_papers_schedules():
    yolo, detr = Schedule(load_experiment("ppfs"), 100), Schedule(load_experiment("ffmde"), 360)
    assert [yolo.lr(0), yolo.lr(0, bias=True), yolo.momentum(0), yolo.momentum(300)] == pytest.approx(
        [0, 0.1, 0.8, 0.937]
    )
    assert [yolo.lr(10_000), yolo.lr(20_000), yolo.lr(20_000, 5)] == pytest.approx([0.00505, 1e-4, 5e-4])
    assert [yolo.batches_per_update(step) for step in (0, 100, 300)] == [1, 2, 4]
    assert [len(steps) for steps in Schedule(load_experiment("ppfs"), 10).updates(5)] == [4, 4, 2]
    assert [step for epoch in range(4) for steps in yolo.updates(epoch) for step in steps] == list(range(400))
    assert [detr.lr(1000), detr.lr(30_000), detr.batches_per_update(9000)] == pytest.approx([5e-5, 1e-4, 1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "optimizer"), [("ppfs", "sgd"), ("ppfs", "muon"), ("ffmde", "adamw")])
def test_a_non_finite_step_changes_nothing(name, optimizer, device):
    learner = learner_for(tiny(name, f"optimizer={optimizer}", "images_per_step=0", f"device={device}"))
    before = snapshot(learner.model)
    object.__setattr__(learner.runtime, "to_input", lambda x, good=learner.runtime.to_input: good(x) * torch.nan)
    update(learner, random_batch(0, [1, 2]), 60)
    assert_close(snapshot(learner.model), before, atol=0, rtol=0)
    assert learner.skipped_in_a_row == 1
    object.__delattr__(learner.runtime, "to_input")
    update(learner, random_batch(0, [1, 2]), 61)
    after = as_vector(snapshot(learner.model).values())
    assert after.isfinite().all() and not after.equal(as_vector(before.values()))
    assert (learner.skipped, learner.skipped_in_a_row) == (1, 0)


def test_a_non_finite_loss_without_a_gradient_spoils_the_step_too():
    base = tiny("ppfs")
    criterion = lambda outputs, batch: base.build_criterion()(outputs, batch) | {"odd": torch.tensor(math.inf)}  # noqa: E731
    learner = learner_for(subclass(base, build_criterion=lambda _: criterion))
    update(learner, random_batch(0, [1, 2]), 60)
    assert learner.skipped == 1


def test_muons_step_is_its_definition_and_pytorchs():
    shapes = [(8, 4, 3, 3), (8, 4, 3, 3), (8, 36), (12, 5)]
    weights = [torch.randn(shape) for shape in shapes]
    weights[0] = weights[0].contiguous(memory_format=torch.channels_last)
    literal, theirs = ([weight.flatten(1).clone() for weight in weights] for _ in range(2))
    start, momenta = as_vector(theirs), [torch.zeros_like(weight) for weight in literal]
    ours = Muon([{"params": weights, "weight_decay": 0.1}], lr=0.02, momentum=0.9)
    pytorchs = torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for weight, other, matrix, momentum in zip(weights, theirs, literal, momenta):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.flatten(1).clone()
            momentum.mul_(0.9).add_(other.grad)
            u, s, v = torch.linalg.svd(other.grad + 0.9 * momentum, full_matrices=False)
            s = s / s.norm()
            for _ in range(5):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            matrix -= 0.02 * (0.2 * math.sqrt(max(matrix.shape)) * (u * s) @ v + 0.1 * matrix)
        ours.step(), pytorchs.step()
    assert_close([weight.flatten(1) for weight in weights], literal, atol=1e-5, rtol=0)
    assert (as_vector(weights) - as_vector(theirs)).norm() < 0.05 * (as_vector(theirs) - start).norm()  # theirs is bf16


def test_muon_leaves_the_box_heads_outputs_to_adamw():
    optimisers = learner_for(tiny("rtdetr_r18", "optimizer=muon")).optimisers
    adamw, muon = ({x.shape for group in each.param_groups for x in group["params"]} for each in optimisers.members)
    assert (4, 256) in adamw - muon and (256, 256) in muon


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
        update(learner, batch, 60)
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
        compiled(batch.images, *model.prompts(batch.targets, (64, 64)))
    assert len(graphs) == 1


def test_a_failed_capture_stops_and_names_the_setting(monkeypatch):
    def broken(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(graphs, "Graphed", broken)
    accelerated = Accelerated(torch.nn.Linear(2, 2), compiled=False, graphs=False)
    accelerated.capture = ("pool", "stream")
    with pytest.raises(UserError, match="cuda_graphs=false"):
        accelerated(torch.ones(2))


def test_a_failing_compiler_does_not_fail_the_run(monkeypatch):
    def broken(*_):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    model, x = torch.nn.Linear(2, 2), torch.ones(2)
    with pytest.warns(UserWarning, match="without torch.compile"):
        assert Accelerated(model, compiled=True, graphs=False)(x).equal(model(x))


class Awkward(Unit):
    """As researchers write them: its own forward pass, a part in fp32, and buffers of all kinds."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.gate = torch.nn.Conv2d(outputs, outputs, 1)
        for name, value in {"level": 0.0, "calls": 0, "mask": -math.inf}.items():
            self.register_buffer(name, torch.tensor(value))

    def forward(self, x):
        x = super().forward(x)
        if self.training:
            self.level, self.calls = self.level + 1, self.calls + 1
        with torch.autocast("cpu", enabled=False):
            return (x * self.gate(x.float()).sigmoid()).to(x.dtype)


def test_a_users_block_is_validated_as_it_was_trained():
    learner = learner_for(subclass(tiny("ppfs", "precision=bf16"), build_neck_block=lambda _, __, *c: Awkward(*c)))
    batch = random_batch(0, [1, 2])
    for step in range(2):
        update(learner, batch, step)
    average = learner.average.model
    assert (learner.skipped, average.neck.p3.level, average.neck.p3.calls) == (0, 2, 2)
    average.neck.down3.norm = torch.nn.GroupNorm(4, average.neck.down3.norm.num_features)
    assert_close(fold(average)(batch.images), average(batch.images), atol=2e-3, rtol=1e-3)
    assert deploy(average, learner.runtime)(batch.pixels)[1].isfinite().all()


def test_a_loss_may_have_the_shape_one_but_no_other():
    def learner_with(extra):
        base = tiny("ppfs")
        criterion = lambda outputs, batch: base.build_criterion()(outputs, batch) | {"extra": extra}  # noqa: E731
        return learner_for(subclass(base, build_criterion=lambda _: criterion))

    assert update(learner_with(torch.ones(1)), random_batch(0, [1, 2]), 0)["extra"] == 1
    with pytest.raises(UserError, match="one number"):
        update(learner_with(torch.ones(2)), random_batch(0, [1, 2]), 0)
