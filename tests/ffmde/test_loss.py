import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou, generalized_box_iou

from common.boxes import to_corners
from ffmde.denoising import noisy_queries
from ffmde.experiment import DETRExperiment
from ffmde.loss import matchability_aware_loss
from ffmde.model import Denoised, Outputs
from tests.helpers import random_batch, tiny


def literal_loss(logits, boxes, truth, labels, queries=None):
    """One image of one set; without `queries`, under the cheapest of all possible matchings."""
    corners, p = box_convert(boxes, "cxcywh", "xyxy"), logits.sigmoid()
    geometry = 5 * torch.cdist(boxes, box_convert(truth, "xyxy", "cxcywh"), p=1) + 2 * (
        1 - generalized_box_iou(corners, truth)
    )
    cost = geometry + 2 * (0.25 * (1 - p) ** 2 * -(p + 1e-8).log() - 0.75 * p**2 * -(1 - p + 1e-8).log())[:, labels]
    if queries is None:
        options = itertools.permutations(range(len(boxes)), len(truth))
        queries = min(options, key=lambda option: sum(cost[query, box] for box, query in enumerate(option)))
    target, weight, total = torch.zeros_like(p), 0.75 * p.detach() ** 2, 0
    for box, query in enumerate(queries):
        target[query, labels[box]] = weight[query, labels[box]] = box_iou(corners.detach(), truth)[query, box]
        total = total + geometry[query, box]
    return total + (weight * F.binary_cross_entropy_with_logits(logits, target, reduction="none")).sum()


@pytest.mark.parametrize("seed", range(4))
def test_the_loss_and_its_gradient_equal_the_definition(seed):
    torch.manual_seed(seed)
    batch, extent = random_batch(seed, [3, 0, 1]), torch.full((4,), 64.0)
    targets = batch.targets
    inputs = [torch.randn(2, 3, 5, 3), torch.rand(2, 3, 5, 4), torch.randn(1, 3, 14, 3), torch.rand(1, 3, 14, 4)]
    logits, boxes, noisy_logits, noisy_boxes = (x.requires_grad_() for x in inputs)
    denoised = Denoised(noisy_logits, noisy_boxes, noisy_queries(targets, extent, 3, queries=5, budget=7))
    ours = sum(DETRExperiment().build_criterion()(Outputs(logits, boxes, extent, denoised), batch).values())
    literal = 0
    for image, valid in enumerate(targets.valid):
        truth, labels = targets.boxes[image][valid] / 64, targets.labels[image][valid]
        literal += sum(literal_loss(logits[s, image], boxes[s, image], truth, labels) for s in range(2)) / 4
        slots = [6 * group + box for group in range(2) for box in range(len(truth))]  # G = 7 // 3
        noisy = noisy_logits[0, image, :12], noisy_boxes[0, image, :12]
        literal += literal_loss(*noisy, truth.repeat(2, 1), labels.repeat(2), slots) / 8
    assert_close(
        (ours, torch.autograd.grad(ours, inputs)), (literal, torch.autograd.grad(literal, inputs)), atol=1e-4, rtol=1e-4
    )


def test_the_matchability_aware_loss_is_deims_equation():
    logits, q, y = torch.randn(200), torch.rand(200), torch.rand(200) < 0.5
    p = logits.sigmoid()
    literal = torch.where(y, -(q**1.5) * p.log() - (1 - q**1.5) * (1 - p).log(), -(p**1.5) * (1 - p).log())
    assert_close(matchability_aware_loss(logits, y, q), literal)
    outputs, batch = (
        Outputs(torch.randn(1, 1, 5, 3), torch.rand(1, 1, 5, 4), torch.full((4,), 64.0)),
        random_batch(0, [2]),
    )
    plain, deim = (tiny(name).build_criterion()(outputs, batch) for name in ("rtdetr_r18", "rtdetr_deim"))
    assert plain["class"] != deim["class"] and plain["giou"] == deim["giou"]


def test_noise_stays_in_its_bands_and_groups_are_hidden_from_each_other():
    targets = random_batch(0, [3] * 50).targets
    targets = targets._replace(boxes=0.4 + targets.boxes / 320)  # far from the border, so that nothing is clipped
    noisy = noisy_queries(targets, torch.ones(4), num_classes=3, queries=5, budget=10)
    assert noisy.labels.shape == (50, 20) and (noisy.labels[:, 18:] == 3).all()
    slots, truth = torch.tensor([0, 1, 2, 6, 7, 8, 12, 13, 14]), targets.boxes.repeat(1, 3, 1)
    assert noisy.positive[0].nonzero()[:, 0].equal(slots) and noisy.true_boxes[:, slots].equal(truth)
    half = (truth[..., 2:] - truth[..., :2]).repeat(1, 1, 2) / 2
    moved = (to_corners(noisy.boxes[:, slots]) - truth).abs() / half
    assert moved.max() < 1.001 and 0.45 < moved.mean() < 0.55
    growth = noisy.boxes[:, slots + 3, 2:] / half[..., :2]  # in half sides: 2, plus or minus two moves of 1 to 2
    assert ((growth < 0.01) | ((growth - 2).abs() <= 1.001) | (growth > 3.999)).all() and (growth > 4).any()
    assert 0.1 < (noisy.labels[:, slots] != targets.labels.repeat(1, 3)).float().mean() < 0.25
    visible = noisy.attention_bias == 0
    assert visible[:, 20:].all() and not visible[20:, :20].any()
    assert visible[:, :20][:20].equal(torch.block_diag(*(torch.ones(n, n) for n in (6, 6, 6, 2))).bool())


def test_a_crowded_image_gets_no_more_noisy_copies_than_there_are_queries():
    targets = random_batch(0, [1200, 3]).targets
    noisy = noisy_queries(targets, torch.full((4,), 64.0), num_classes=3, queries=300, budget=100)
    assert noisy.attention_bias.shape == (900, 900) and noisy.positive.sum(1).tolist() == [300, 3]
    assert noisy.true_boxes[0, noisy.positive[0]].equal(targets.boxes[0, :300])


def test_labels_do_not_leak_into_the_ordinary_queries():
    model, batch = tiny("ffmde", "cem=false", "bbdes_stages=0").build_model(3), random_batch(0, [2, 1])
    images = batch.images
    assert_close(model(images, *model.prompts(batch.targets, (64, 64))).logits, model(images).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("counts", [[0, 0], [20, 1]])
def test_no_boxes_and_more_boxes_than_queries_both_train(counts):
    experiment, batch = tiny("ffmde"), random_batch(0, counts)
    model = experiment.build_model(3)
    outputs = model(batch.images, *model.prompts(batch.targets, (64, 64)))
    losses = experiment.build_criterion()(outputs, batch)
    sum(losses.values()).backward()
    assert losses["class"] > 0 and (losses["denoising"] > 0) == any(counts)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
