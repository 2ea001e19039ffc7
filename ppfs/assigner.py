"""Task-aligned assignment (Feng et al., 2021): which cells learn which box, and how strongly."""

from typing import NamedTuple

import torch
from torch import Tensor

from common.boxes import complete_iou
from common.detector import Targets

MIN_SIDE = 16.0  # thinner boxes are widened to this when looking for cells, so that every box has some


class Assignment(NamedTuple):
    boxes: Tensor  # (B, A, 4) each cell's target box
    labels: Tensor  # (B, A)
    quality: Tensor  # (B, A) its class target q; zero for background


@torch.no_grad()
def assign(
    boxes: Tensor, scores: Tensor, centres: Tensor, targets: Targets, picks: int = 10, keep_best: bool = False
) -> Assignment:
    """Predicted boxes (B, A, 4) and scores (B, A, K) against M labelled boxes. Every matrix below is (B, M, A)."""
    middle = (targets.boxes[..., :2] + targets.boxes[..., 2:]) / 2
    reach = (targets.boxes[..., 2:] - targets.boxes[..., :2]).clamp(min=MIN_SIDE) / 2
    within_x, within_y = ((centres[:, i] - middle[..., i, None]).abs() < reach[..., i, None] for i in (0, 1))
    candidate = within_x & within_y & targets.valid[..., None]

    overlap = complete_iou(targets.boxes[:, :, None], boxes[:, None]).clamp(min=0) * candidate  # u
    score = scores.sqrt().transpose(1, 2).take_along_dim(targets.labels[..., None], 1)
    alignment = score * overlap.square().pow(3)  # t = score^0.5 · u^6

    picked = _best(alignment, candidate, picks)
    # A contested cell goes to the box that it overlaps most, even one that did not pick it.
    contested = picked.sum(1, keepdim=True) > 1
    owner = torch.where(candidate & (picked | contested), overlap, -1).max(1, keepdim=True).indices
    positive = torch.zeros_like(picked).scatter_(1, owner, picked.any(1, keepdim=True))
    if keep_best:
        positive = _best(alignment, positive, 1)

    alignment, overlap = alignment * positive, overlap * positive
    quality = alignment * (overlap.amax(2, keepdim=True) / (alignment.amax(2, keepdim=True) + 1e-9))
    # Our addition. A new model's CIoU with a hairline is below zero, so a batch of hairlines would never learn.
    # The floor is negligible unless the whole batch's targets add up to less than 1.
    floor = ((1 - quality.sum()) / positive.sum().clamp(min=1)).clamp(1e-6, 0.05)
    quality, owner = torch.maximum(quality, floor * positive), owner[:, 0]
    return Assignment(
        targets.boxes.take_along_dim(owner[..., None], 1), targets.labels.gather(1, owner), quality.sum(1)
    )


def _best(alignment: Tensor, allowed: Tensor, count: int) -> Tensor:
    """Marks each box's `count` best allowed cells."""
    tie_break = torch.linspace(1e-30, 0, alignment.shape[2], device=alignment.device)  # the same on every device
    cells = torch.where(allowed, alignment + tie_break, -1).topk(count, sorted=False).indices
    return torch.zeros_like(allowed).scatter_(2, cells, True) & allowed
