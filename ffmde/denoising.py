"""Contrastive denoising (Zhang et al., 2023): noisy copies of the labels as extra queries, in training only.

With M the batch's largest box count, up to a limit, each group holds M positive copies and then M negative ones, which
lie further off. Spare slots follow the groups, up to D in all, so that the model's shapes do not change with M.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from common import ranks
from common.boxes import to_centre_size
from common.detector import Targets

RELABELLED = 0.25  # the chance that a copy's label is drawn anew


class NoisyQueries(NamedTuple):
    """What the decoder is given, and what the loss should find in its answers."""

    labels: Tensor  # (B, D); K marks a slot without a box
    boxes: Tensor  # (B, D, 4) as (cx, cy, w, h) in [0, 1]
    attention_bias: Tensor  # (D + Q, D + Q), added to the self-attention logits
    true_labels: Tensor  # (B, D)
    true_boxes: Tensor  # (B, D, 4) pixel xyxy
    positive: Tensor  # (B, D): these should find their true box; all others, nothing
    in_a_group: Tensor  # (D,): false for the spare slots, which the loss ignores

    @property
    def wanted(self) -> Targets:
        return Targets(self.true_boxes, self.true_labels, self.positive)


def noisy_queries(targets: Targets, extent: Tensor, num_classes: int, queries: int, budget: int) -> NoisyQueries:
    """`extent` is the images' (W, H, W, H); `budget` is about how many positive copies an image may have."""
    device = targets.valid.device
    own_count = targets.valid.shape[1]
    # Ours: copies of more boxes than the ordinary queries could find would only fill the memory with attention.
    count = min(ranks.largest(own_count, device), max(budget, queries))  # M
    groups = max(1, budget // count)
    slot = torch.arange(2 * budget * math.ceil(count / budget), device=device)

    group = slot // (2 * count)
    in_a_group = group < groups
    negative = (slot // count) % 2 == 1
    box_of_slot = slot % count
    source = box_of_slot.clamp(max=own_count - 1)  # another rank may have the fullest image
    true_labels = targets.labels[:, source]
    true_boxes = targets.boxes[:, source]
    has_box = targets.valid[:, source] & (box_of_slot < own_count) & in_a_group

    labels = _relabel(true_labels, num_classes).where(has_box, num_classes)
    boxes = _jitter(true_boxes / extent, negative).where(has_box[..., None], 0.5)
    bias = _attention_bias(group, queries)
    return NoisyQueries(labels, boxes, bias, true_labels, true_boxes, has_box & ~negative, in_a_group)


def _relabel(labels: Tensor, num_classes: int) -> Tensor:
    redrawn = ranks.uniform(labels.shape, labels.device) < RELABELLED
    any_class = (ranks.uniform(labels.shape, labels.device) * num_classes).long()
    return torch.where(redrawn, any_class, labels)


def _jitter(corners: Tensor, negative: Tensor) -> Tensor:
    """Each coordinate moves either way: by up to half the box's side, or for a negative, by a half to a whole side."""
    half_sides = (corners[..., 2:] - corners[..., :2]).repeat(1, 1, 2) / 2
    distance = ranks.uniform(corners.shape, corners.device) + negative[:, None]
    direction = torch.where(ranks.uniform(corners.shape, corners.device) < 0.5, -1, 1)
    moved = (corners + direction * distance * half_sides).clamp(0, 1)
    return to_centre_size(moved).clamp(1e-6, 1 - 1e-6)


def _attention_bias(group: Tensor, queries: int) -> Tensor:
    """Everyone sees the ordinary queries, which come last. A noisy one also sees its own group; nothing else does."""
    group = torch.cat([group, group.new_full((queries,), -1)])
    is_ordinary = group == -1
    same_group = group[:, None] == group
    return torch.where(same_group | is_ordinary, 0.0, -math.inf)
