"""RT-DETR's loss: varifocal, L1 and GIoU, summed over the encoder's, the layers' and the denoising predictions."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from common.boxes import generalised_iou, iou, to_centre_size, to_corners
from common.detector import Targets
from common.engine.runtime import mean_over_ranks
from ffmde.denoising import group_count, positive_slots
from ffmde.matcher import match
from ffmde.model import Outputs

L1_WEIGHT, GIOU_WEIGHT = 5.0, 2.0


@dataclass(frozen=True)
class DETRLoss:
    denoising: int

    def __call__(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        """Every rank takes the same path and makes the same one collective call, with or without boxes."""
        targets = targets._replace(boxes=targets.boxes / outputs.extent)
        count, queries = targets.valid.shape[1], outputs.logits.shape[2]
        groups = group_count(count, self.denoising)
        per_image = targets.valid.sum(1).float()
        pairs = mean_over_ranks(torch.stack([per_image.clamp(max=queries).sum(), groups * per_image.sum()])).clamp(
            min=1
        )

        logits = outputs.logits.float()
        matched = set_losses(logits, outputs.boxes, match(logits, outputs.boxes, targets), targets) / pairs[0]
        losses = dict(zip(("class", "l1", "giou"), matched))
        if self.denoising:
            logits, boxes = (x[:, :, : 2 * groups * count].float() for x in (outputs.noisy_logits, outputs.noisy_boxes))
            copies = Targets(targets.boxes.repeat(1, groups, 1), *(x.repeat(1, groups) for x in targets[1:]))
            slots = positive_slots(targets.valid, self.denoising).expand(len(logits), -1, -1)
            losses["denoising"] = set_losses(logits, boxes, slots, copies).sum() * targets.valid.any() / pairs[1]
        return losses


def set_losses(logits: Tensor, boxes: Tensor, queries: Tensor, targets: Targets) -> Tensor:
    """The three weighted sums over S sets. `queries` (S, B, M) names the query that answers for each box, or -1."""
    paired, queries = queries >= 0, queries.clamp(min=0)
    predicted = boxes.take_along_dim(queries[..., None], 2)
    corners = to_corners(predicted)
    l1 = (predicted - to_centre_size(targets.boxes)).abs().sum(-1)
    giou = 1 - generalised_iou(corners, targets.boxes)

    # Varifocal loss: a matched query's true class aims at its IoU; all else at zero, weighted by its confidence.
    logits, places = logits.flatten(2), queries * logits.shape[-1] + targets.labels
    quality = torch.zeros_like(logits).scatter_add_(2, places, iou(corners.detach(), targets.boxes) * paired)
    positive = torch.zeros_like(logits).scatter_add_(2, places, paired.to(logits.dtype)) > 0
    weight = torch.where(positive, quality, 0.75 * logits.detach().sigmoid().square())
    varifocal = F.binary_cross_entropy_with_logits(logits, quality, weight, reduction="sum")
    return torch.stack([varifocal, L1_WEIGHT * (l1 * paired).sum(), GIOU_WEIGHT * (giou * paired).sum()])
