"""The experiments that bring code of their own."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from common.errors import UserError
from common.inference.network import deploy, select
from common.overrides import override
from common.store.experiment_files import load_experiment
from tests.helpers import checkpoint_of, learner_for, random_batch, tiny, update


def losses_of(experiment, batch):
    torch.manual_seed(0)
    return experiment.build_criterion()(experiment.build_model(3)(batch.images), batch)


@pytest.mark.parametrize(("name", "millions"), [("faster_rcnn", 41.4), ("retinanet_r50", 32.3)])
def test_torchvisions_detectors_train_and_find_what_they_find_by_themselves(name, millions):
    experiment = override(load_experiment(name), {"image_size": 160, "device": "cpu"})  # in bf16, where the CPU has it
    learner, batch = learner_for(experiment), random_batch(0, [2, 0], side=160)
    assert sum(map(torch.numel, learner.model.parameters())) / 1e6 == pytest.approx(millions, abs=0.1)
    losses = update(learner, batch, 1000)
    assert all(loss.isfinite() and loss.dtype == torch.float32 for loss in losses.values()) and not learner.skipped

    with pytest.raises(UserError, match="160 or more"):
        update(learner, random_batch(0, [1]), 1001)

    model, runtime = learner.model.eval(), dataclasses.replace(learner.runtime, precision="fp32")
    (ours,) = select(*deploy(model, runtime)(batch.pixels[:1]), nms_iou=None)
    with torch.no_grad():
        (theirs,) = model.network([batch.images[0]])
    assert len(ours) > 3 and ours[:, :4].max() <= 160
    assert_close(ours[:3, 4], theirs["scores"][:3], atol=1e-3, rtol=0)
    assert ours[0, 5] == theirs["labels"][0] - int(name == "faster_rcnn")


def test_an_adaptive_lambda_keeps_its_share():
    losses = losses_of(tiny("ppfs_adaptive", "physics_share=0.2"), random_batch(0, [2, 1]))
    assert losses["physics"].requires_grad
    assert_close(losses["physics"], 0.2 * (losses["box"] + losses["class"] + losses["dfl"]))


def test_the_second_order_prior_sees_bends_and_not_slopes():
    prior = tiny("ppfs_curvature").build_model(3).neck.pair_p3.fim.edge_prior
    y, x = torch.meshgrid(torch.arange(8.0), torch.arange(8.0), indexing="ij")
    surfaces = torch.stack([3 * x - y, 0.1 * x**2, 0.1 * x * y])[None]
    hessian_norms = torch.tensor([0, 0.2, 0.1 * 2**0.5])
    assert_close(prior(surfaces)[0, :, 4, 4], (4 * hessian_norms).sigmoid(), atol=1e-3, rtol=0)
    batch = random_batch(0, [2, 1])
    first, second = (losses_of(tiny(name), batch) for name in ("ppfs", "ppfs_curvature"))
    assert first["physics"] != second["physics"] and first["box"] == second["box"]


def test_a_detr_teaches_a_yolo_by_class_name(tmp_path, monkeypatch):
    checkpoint_of(tiny("rtdetr_r18"), ("Rust", "other", "dent", "hole")).save(tmp_path / "teacher.pt")
    experiment, batch = tiny("distilled", f"teacher={tmp_path / 'teacher.pt'}"), random_batch(0, [3])
    criterion, outputs = experiment.build_criterion(), experiment.build_model(3)(batch.images)
    assert criterion(outputs, batch)["teacher"] > 0

    scores = torch.eye(4)[torch.tensor([2, 3, 0])[batch.labels]]  # of a teacher that finds just the labels
    monkeypatch.setattr(criterion.teacher, "forward", lambda images: (batch.boxes, scores))
    losses = criterion(outputs, batch)
    assert_close(losses["teacher"], losses["box"] + losses["class"] + losses["dfl"])
    checkpoint_of(tiny("ppfs"), ("dent", "hole")).save(tmp_path / "teacher.pt")
    with pytest.raises(UserError, match="does not know the class rust"):
        experiment.build_criterion()
