"""Task-aligned assignment (Feng et al., 2021): which cells learn which box, and how strongly.

There are M labelled boxes and A cells an image. Every matrix here is (B, M, A).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common import ranks
from common.boxes import complete_iou, to_centre_size
from common.detector import Targets

ALPHA, BETA = 0.5, 6  # how much the score and the overlap count in a cell's alignment with a box
MIN_SIDE = 16.0  # thinner boxes are widened to this when looking for cells, so that every box has some
LOWEST_FLOOR, HIGHEST_FLOOR = 1e-6, 0.05
LARGEST_MATRIX = 2**23  # entries; a crowded batch is assigned a few images at a time, or it would take gigabytes


class Assignment(NamedTuple):
    boxes: Tensor  # (B, A, 4) each cell's target box
    labels: Tensor  # (B, A)
    quality: Tensor  # (B, A) its class target q; zero for background


@torch.no_grad()
def assign(
    boxes: Tensor,
    scores: Tensor,
    centres: Tensor,
    targets: Targets,
    picks: int = 10,
    keep_best: bool = False,
    least_quality: float = 0.0,
) -> Assignment:
    """From predicted boxes (B, A, 4) and scores (B, A, K). With `keep_best`, a box ends up with one cell at most."""
    at_a_time = max(1, LARGEST_MATRIX // (targets.valid.shape[1] * len(centres)))
    shares = []
    for start in range(0, len(boxes), at_a_time):
        some = slice(start, start + at_a_time)
        labelled = Targets(targets.boxes[some], targets.labels[some], targets.valid[some])
        shares.append(_assign_images(boxes[some], scores[some], centres, labelled, picks, keep_best, least_quality))
    owner, positive, quality = (torch.cat(parts) for parts in zip(*shares))
    return Assignment(
        boxes=targets.boxes.take_along_dim(owner[..., None], 1),
        labels=targets.labels.gather(1, owner),
        quality=torch.maximum(quality, _floor(quality, positive) * positive),
    )


def _assign_images(
    boxes: Tensor, scores: Tensor, centres: Tensor, targets: Targets, picks: int, keep_best: bool, least_quality: float
) -> tuple[Tensor, Tensor, Tensor]:
    """(B, A) each: a cell's box, whether it is a positive, and its quality."""
    candidate = _centre_is_inside(centres, targets)
    fit = complete_iou(targets.boxes[:, :, None], boxes[:, None])
    overlap = (_never_zero(fit) if least_quality else fit.clamp(min=0)) * candidate  # u
    score = scores.transpose(1, 2).take_along_dim(targets.labels[..., None], 1)  # of each box's own class
    alignment = score**ALPHA * overlap**BETA  # t

    picked = _best(alignment, candidate, picks)
    owner = _settle(picked, candidate, overlap)
    positive = torch.zeros_like(picked).scatter_(1, owner[:, None], picked.any(1, keepdim=True))
    if keep_best:
        positive = _best(alignment, positive, 1)

    quality = _quality(alignment * positive, overlap * positive, least_quality)
    return owner, positive.any(1), quality.sum(1)


def _centre_is_inside(centres: Tensor, targets: Targets) -> Tensor:
    x, y, width, height = to_centre_size(targets.boxes).split(1, -1)
    within_x = (centres[:, 0] - x).abs() < width.clamp(min=MIN_SIDE) / 2
    within_y = (centres[:, 1] - y).abs() < height.clamp(min=MIN_SIDE) / 2
    return within_x & within_y & targets.valid[..., None]


def _best(alignment: Tensor, allowed: Tensor, count: int) -> Tensor:
    """Marks each box's `count` best allowed cells."""
    tie_break = torch.linspace(1e-30, 0, alignment.shape[2], device=alignment.device)  # the same on every device
    cells = torch.where(allowed, alignment + tie_break, -1).topk(count, sorted=False).indices
    return torch.zeros_like(allowed).scatter_(2, cells, True) & allowed


def _settle(picked: Tensor, candidate: Tensor, overlap: Tensor) -> Tensor:
    """(B, A): each cell's box. One that several picked goes to the box that it overlaps most, picker or not."""
    contested = picked.sum(1, keepdim=True) > 1
    has_claim = candidate & (picked | contested)
    return torch.where(has_claim, overlap, -1).max(1).indices


def _quality(alignment: Tensor, overlap: Tensor, least: float) -> Tensor:
    """The alignment, rescaled so that each box's best cell aims at that box's best overlap.

    `least` is ours. A box far smaller than the first guesses overlaps none of them, and so gets no weight; among larger
    boxes it then never gets any. With `least`, every box has a share of the loss from the start.
    """
    best_overlap = overlap.amax(2, keepdim=True).clamp(min=least)
    best_alignment = alignment.amax(2, keepdim=True)
    return alignment * (best_overlap / (best_alignment + (1e-30 if least else 1e-9)))


def _never_zero(fit: Tensor) -> Tensor:
    """Like `clamp(min=0)`, but cells that all miss a box can still be ranked."""
    return F.softplus(fit, beta=20).clamp(min=1e-3)


def _floor(quality: Tensor, positive: Tensor) -> Tensor:
    """Our addition. A new model's CIoU with a hairline is below zero, so a batch of hairlines would never learn.

    The floor is negligible unless the whole batch's targets add up to less than 1.
    """
    total_quality, positives = ranks.total(torch.stack([quality.sum(), positive.sum().to(quality.dtype)]))
    return ((1 - total_quality) / positives.clamp(min=1)).clamp(LOWEST_FLOOR, HIGHEST_FLOOR)
