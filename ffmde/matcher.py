"""Hungarian matching of queries to boxes, for all S prediction sets with one transfer to the host."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from common.boxes import generalised_iou, to_centre_size, to_corners
from common.detector import Targets

CLASS_COST, L1_COST, GIOU_COST = 2.0, 5.0, 2.0
ALPHA, GAMMA = 0.25, 2  # of the focal loss


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, targets: Targets, extent: Tensor) -> Targets:
    """Logits (S, B, Q, K) and boxes (S, B, Q, 4) -> each query's box and label, valid where it was given one."""
    cost = _cost(logits, boxes, targets.labels, targets.boxes / extent)
    # Padding is NaN. So are the costs of a broken step, which the loop then skips: its loss is NaN as well.
    cost = cost.where(targets.valid[..., None], torch.nan)
    owner = torch.from_numpy(_cheapest_pairs(cost.cpu().numpy())).to(logits.device, non_blocking=True)
    index = owner.clamp(min=0)
    return Targets(
        boxes=targets.boxes[None].take_along_dim(index[..., None], 2),
        labels=targets.labels[None].take_along_dim(index, 2),
        valid=owner >= 0,
    )


def _cost(logits: Tensor, boxes: Tensor, labels: Tensor, corners: Tensor) -> Tensor:
    """(S, B, M, Q), against M labelled boxes as xyxy in [0, 1]."""
    score = logits.sigmoid().transpose(2, 3).take_along_dim(labels[None, :, :, None], 2)  # of each box's own class
    loss_as_positive = -ALPHA * (1 - score) ** GAMMA * (score + 1e-8).log()
    loss_as_negative = -(1 - ALPHA) * score**GAMMA * (1 - score + 1e-8).log()
    l1 = (boxes[:, :, None] - to_centre_size(corners)[:, :, None]).abs().sum(-1)
    giou = generalised_iou(to_corners(boxes)[:, :, None], corners[:, :, None])
    return CLASS_COST * (loss_as_positive - loss_as_negative) + L1_COST * l1 + GIOU_COST * (1 - giou)


def _cheapest_pairs(costs: np.ndarray) -> np.ndarray:
    """(S, B, M, Q) -> (S, B, Q): each query's box, or -1."""
    sets, images, _, queries = costs.shape
    owner = np.full((sets, images, queries), -1)
    for place in np.ndindex(sets, images):
        real_boxes = np.flatnonzero(np.isfinite(costs[place]).all(1))
        chosen_boxes, chosen_queries = linear_sum_assignment(costs[place][real_boxes])
        owner[place][chosen_queries] = real_boxes[chosen_boxes]
    return owner
