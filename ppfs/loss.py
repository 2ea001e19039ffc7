"""The training objective, Eq. 14 of the PPFS-YOLO paper: YOLO's three detection losses, plus λ · L_phy."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import ranks
from common.boxes import loss_of_pairs
from common.detector import Batch, BoxLoss, Targets
from ppfs.assigner import assign
from ppfs.head import BINS, Cells
from ppfs.model import Outputs


class PPFSLoss(nn.Module):
    def __init__(self, weights: dict[str, float], box_loss: BoxLoss, least_quality: float = 0.0) -> None:
        """`weights` has `box`, `class`, `dfl` and `physics`, which is λ."""
        super().__init__()
        self.weights = weights
        self.box_loss = box_loss
        self.least_quality = least_quality

    def forward(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        losses = self.detection_losses(outputs.cells, batch.targets)
        return self.weighted(losses | {"physics": outputs.physics})

    def weighted(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.weights[name] * loss for name, loss in losses.items()}

    def detection_losses(
        self, cells: Cells, targets: Targets, picks: int = 10, keep_best: bool = False
    ) -> dict[str, Tensor]:
        """Each cell counts by its quality q, so the background, whose q is 0, is left only in the class loss."""
        side_log_probabilities = cells.side_logits.log_softmax(-1)
        boxes = cells.boxes(side_log_probabilities.exp())
        scores = cells.class_logits.sigmoid()
        wanted = assign(boxes, scores, cells.centres, targets, picks, keep_best, self.least_quality)
        quality = wanted.quality

        class_targets = torch.zeros_like(cells.class_logits).scatter_(2, wanted.labels[..., None], quality[..., None])
        classification = F.binary_cross_entropy_with_logits(cells.class_logits, class_targets, reduction="sum")
        box = loss_of_pairs(self.box_loss, boxes, wanted.boxes, paired=quality > 0)
        dfl = distribution_focal_loss(side_log_probabilities, cells.distances_to(wanted.boxes)).mean(-1)

        total_quality = ranks.normaliser(quality.sum())
        return {
            "box": (quality * box).sum() / total_quality,
            "class": classification / total_quality,
            "dfl": (quality * dfl).sum() / total_quality,
        }


def distribution_focal_loss(log_probabilities: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy against the two bins either side of each distance, weighted linearly (Li et al., 2020)."""
    distances = distances.clamp(0, BINS - 1.01)
    below = distances.long()
    lower, upper = log_probabilities.gather(-1, torch.stack([below, below + 1], -1)).unbind(-1)
    return -torch.lerp(lower, upper, distances - below)
