"""Hungarian matching of queries to boxes, for all prediction sets with one transfer to the host."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from common.boxes import generalised_iou, to_centre_size, to_corners
from common.detector import Targets

CLASS_COST, L1_COST, GIOU_COST = 2.0, 5.0, 2.0


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
    """Logits (S, B, Q, K) and boxes (S, B, Q, 4) against xyxy in [0, 1] -> (S, B, M): each box's query, or -1."""
    p = logits.sigmoid().transpose(2, 3).take_along_dim(targets.labels[None, :, :, None], 2)  # (S, B, M, Q)
    focal = 0.75 * p * p * (1 - p + 1e-8).log() - 0.25 * (1 - p) ** 2 * (p + 1e-8).log()
    l1 = (boxes[:, :, None] - to_centre_size(targets.boxes)[:, :, None]).abs().sum(-1)
    giou = generalised_iou(to_corners(boxes)[:, :, None], targets.boxes[:, :, None])
    cost = CLASS_COST * focal + L1_COST * l1 + GIOU_COST * (1 - giou)

    costs = cost.where(targets.valid[..., None], torch.nan).cpu().numpy()
    matched = np.full(costs.shape[:3], -1)
    for index in np.ndindex(costs.shape[:2]):
        # Padding is NaN. So are the costs of a broken step, which the loop then skips: its loss is NaN as well.
        rows = np.flatnonzero(np.isfinite(costs[index]).all(1))
        picked, queries = linear_sum_assignment(costs[index][rows])
        matched[index][rows[picked]] = queries
    return torch.from_numpy(matched).to(logits.device, non_blocking=True)
