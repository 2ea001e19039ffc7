"""The training objective, Eq. 14 of the PPFS-YOLO paper: YOLO's three detection losses, plus λ · L_phy."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from common.boxes import complete_iou
from common.detector import Targets
from ppfs.assigner import assign
from ppfs.head import BINS, Cells
from ppfs.model import Outputs

BOX_WEIGHT, CLASS_WEIGHT, DFL_WEIGHT = 7.5, 0.5, 1.5


@dataclass(frozen=True)
class PPFSLoss:
    physics_weight: float  # λ

    def __call__(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        return detection_losses(outputs.cells, targets) | {"physics": self.physics_weight * outputs.physics}


def detection_losses(cells: Cells, targets: Targets, picks: int = 10, keep_best: bool = False) -> dict[str, Tensor]:
    """Background cells are weighted by zero instead of selected away, so no shape has to be read from the device."""
    class_logits, side_log_probabilities = cells.class_logits.float(), cells.side_logits.float().log_softmax(-1)
    boxes = cells.boxes(side_log_probabilities.exp())
    wanted = assign(boxes, class_logits.sigmoid(), cells.centres, targets, picks, keep_best)
    total = wanted.quality.sum().clamp(min=1)

    class_targets = torch.zeros_like(class_logits).scatter_(2, wanted.labels[..., None], wanted.quality[..., None])
    classification = F.binary_cross_entropy_with_logits(class_logits, class_targets, reduction="sum")
    box = (1 - complete_iou(boxes, wanted.boxes)) * wanted.quality
    distances = torch.cat([cells.centres - wanted.boxes[..., :2], wanted.boxes[..., 2:] - cells.centres], -1)
    dfl = distribution_focal_loss(side_log_probabilities, distances / cells.strides).mean(-1) * wanted.quality
    return {
        "box": BOX_WEIGHT * box.sum() / total,
        "class": CLASS_WEIGHT * classification / total,
        "dfl": DFL_WEIGHT * dfl.sum() / total,
    }


def distribution_focal_loss(log_probabilities: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy against the two bins either side of each distance, weighted linearly (Li et al., 2020)."""
    distances = distances.clamp(0, BINS - 1.01)
    below = distances.long()
    lower, upper = log_probabilities.gather(-1, torch.stack([below, below + 1], -1)).unbind(-1)
    return -torch.lerp(lower, upper, distances - below)
