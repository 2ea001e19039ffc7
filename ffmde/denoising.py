"""Contrastive denoising (Zhang et al., 2023): noisy copies of the labels as extra queries, in training only.

With M the batch's largest box count, each of G groups holds M positive copies and then M negative ones, which lie
further off. The groups are padded to a fixed number of slots, so the model's shapes do not change with M.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common.boxes import to_centre_size
from common.detector import Targets

RELABELLED = 0.25


class NoisyQueries(NamedTuple):
    labels: Tensor  # (B, D); K marks an unused slot
    boxes: Tensor  # (B, D, 4)
    bias: Tensor  # (D + Q, D + Q), added to the self-attention logits


def group_count(boxes_per_image: int, budget: int) -> int:
    return max(1, budget // boxes_per_image)


def noisy_queries(targets: Targets, num_classes: int, queries: int, budget: int) -> NoisyQueries:
    """`targets` holds xyxy in [0, 1]; `budget` is about how many positive copies an image may have."""
    count, device = targets.valid.shape[1], targets.valid.device
    copies = 2 * group_count(count, budget)
    corners, labels, valid = targets.boxes.repeat(1, copies, 1), *(x.repeat(1, copies) for x in targets[1:])
    spare = 2 * budget * math.ceil(count / budget) - copies * count
    slots = torch.arange(copies * count + spare + queries, device=device)

    redrawn = torch.rand(labels.shape, device=device) < RELABELLED
    labels = torch.where(redrawn, torch.randint_like(labels, num_classes), labels).where(valid, num_classes)
    negative = (slots[: copies * count, None] // count) % 2
    distance = (torch.rand_like(corners) + negative) * (2 * torch.randint_like(corners, 2) - 1)
    half_sides = (corners[..., 2:] - corners[..., :2]).repeat(1, 1, 2) / 2
    boxes = to_centre_size((corners + distance * half_sides).clamp(0, 1)).clamp(1e-6, 1 - 1e-6)

    # Everyone sees the ordinary queries; a noisy one also sees its own group, and nothing else does.
    group = torch.where(slots < copies * count + spare, slots // (2 * count), -1)
    visible = (group[:, None] == group) | (group == -1)
    return NoisyQueries(
        F.pad(labels, (0, spare), value=num_classes),
        F.pad(boxes.where(valid[..., None], 0.5), (0, 0, 0, spare), value=0.5),
        torch.where(visible, 0.0, -math.inf),
    )


def positive_slots(valid: Tensor, budget: int) -> Tensor:
    """(B, G·M): the slot of each positive copy of each box, or -1 for padding."""
    count = valid.shape[1]
    groups = group_count(count, budget)
    slots = torch.arange(2 * groups * count, device=valid.device).view(groups, 2, count)[:, 0].flatten()
    return slots.where(valid.repeat(1, groups), -1)
