import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import complete_box_iou, complete_box_iou_loss, generalized_box_iou

from common.boxes import complete_iou, generalised_iou, iou
from common.data.loader import pad_targets
from common.detector import Batch
from ppfs.assigner import assign
from ppfs.head import grid
from tests.helpers import PLAINEST, learner_for, random_batch, tiny, update


def literal_assignment(boxes, scores, centres, truth, labels):
    """cell -> (box, q), one loop for each sentence of the method."""
    u = complete_box_iou(truth, boxes).clamp(min=0)
    t = scores[:, labels].T ** 0.5 * u**6
    candidates, claims = [], {}
    for index, (x0, y0, x1, y1) in enumerate(truth.tolist()):
        w, h = max(x1 - x0, 16) / 2, max(y1 - y0, 16) / 2
        inside = [
            i for i, (x, y) in enumerate(centres.tolist()) if abs(x - (x0 + x1) / 2) < w and abs(y - (y0 + y1) / 2) < h
        ]
        candidates.append(inside)
        for cell in sorted(inside, key=lambda cell: -t[index, cell])[:10]:
            claims.setdefault(cell, []).append(index)
    owners = {}
    for cell, claimants in claims.items():
        rivals = claimants if len(claimants) == 1 else [box for box, own in enumerate(candidates) if cell in own]
        owners[cell] = max(rivals, key=lambda box: u[box, cell])
    result = {}
    for cell, box in owners.items():
        own = [other for other in owners if owners[other] == box]
        result[cell] = box, t[box, cell] * u[box, own].max() / (t[box, own].max() + 1e-9)
    return result


@pytest.mark.parametrize("seed", range(8))
def test_the_assigner_equals_its_description(seed, monkeypatch):
    if seed % 2:  # two images at a time, as if they were crowded
        monkeypatch.setattr("ppfs.assigner.LARGEST_MATRIX", 2 * 6 * 84)
    torch.manual_seed(seed)
    targets, (centres, _) = random_batch(seed, [6, 0, 2]).targets, grid(64, 64, (8, 16, 32), torch.device("cpu"))
    reach = 6 + 12 * torch.rand(3, len(centres), 4)
    boxes, scores = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1), torch.rand(3, len(centres), 3)
    ours = assign(boxes, scores, centres, targets)
    for image, valid in enumerate(targets.valid):
        truth, labels = targets.boxes[image][valid], targets.labels[image][valid]
        quality = torch.zeros(len(centres))
        for cell, (box, q) in literal_assignment(boxes[image], scores[image], centres, truth, labels).items():
            quality[cell] = q
            assert q == 0 or (ours.boxes[image, cell].equal(truth[box]) and ours.labels[image, cell] == labels[box])
        assert_close(ours.quality[image], quality, atol=1e-4, rtol=1e-3)


def test_a_speck_beside_a_large_box_gets_weight_only_with_a_least_quality():
    targets = pad_targets([[(10, 10, 100, 100, 0), (113, 113, 119, 119, 0)]])
    centres, _ = grid(128, 128, (8, 16, 32), torch.device("cpu"))
    guesses, scores = torch.cat([centres - 45, centres + 45], -1)[None], torch.full((1, len(centres), 1), 0.01)
    best = {}
    for least in (0, 0.3):
        found = assign(guesses, scores, centres, targets, least_quality=least)
        best[least] = [found.quality[(found.boxes == box).all(-1)].max().item() for box in targets.boxes[0]]
    assert best[0][1] < 1e-4 and best[0.3] == pytest.approx([best[0][0], 0.3], abs=1e-3)


def test_overlaps_equal_torchvisions():
    a, b = (random_batch(seed, [30]).targets.boxes[0].requires_grad_() for seed in (1, 2))
    assert_close(generalised_iou(a[:, None], b), generalized_box_iou(a, b))
    ours, theirs = (1 - complete_iou(a, b)).sum(), complete_box_iou_loss(a, b, "sum")
    assert_close((ours, torch.autograd.grad(ours, a)), (theirs, torch.autograd.grad(theirs, a)))


def test_a_hairline_between_cell_centres_is_learnt_from_one_image():
    images, hairline = torch.full((2, 64, 64, 3), 120, dtype=torch.uint8), torch.tensor([7.0, 5, 9, 60])
    images[:, 5:60, 7:9] = 255
    learner = learner_for(tiny("ppfs", *PLAINEST, "images_per_step=0", "optimizer=adamw", "lr=0.003"))
    for step in range(120):
        update(learner, Batch(images, *pad_targets([[(*hairline, 0)]] * 2)), step)
    with learner.runtime.autocast():
        boxes, scores = learner.model.decode(learner.model(learner.runtime.to_input(images)))
    # A box always holds its cell's centre, so from the cells at x = 4 and x = 12 the most that can be had is 0.4.
    assert iou(boxes[0, scores[0, :, 0].argmax()], hairline) > 0.3


def test_backgrounds_train_the_classifier_alone():
    experiment = tiny("ppfs")
    losses = experiment.build_criterion()(experiment.build_model(3)(torch.rand(2, 3, 64, 64)), random_batch(0, [0, 0]))
    assert losses["box"] == losses["dfl"] == 0 and losses["class"] > 0
