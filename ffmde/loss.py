"""RT-DETR's loss: varifocal, L1 and GIoU, summed over the encoder's, the layers' and the denoising predictions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import ranks
from common.boxes import iou, loss_of_pairs, to_centre_size, to_corners
from common.detector import Batch, BoxLoss, Targets
from ffmde.matcher import match
from ffmde.model import Denoised, Outputs

BACKGROUND_WEIGHT, FOCUS = 0.75, 2  # the varifocal loss's α and γ
MATCHABILITY_FOCUS = 1.5  # DEIM's γ

ClassLoss = Callable[[Tensor, Tensor, Tensor], Tensor]  # logits, whether each is a true class, and its box's IoU


class DETRLoss(nn.Module):
    """Every rank takes the same path and makes the same collective calls, with or without boxes."""

    def __init__(self, weights: dict[str, float], box_loss: BoxLoss, class_loss: ClassLoss) -> None:
        """`weights` has `class`, `l1` and `giou`."""
        super().__init__()
        self.weights = weights
        self.box_loss = box_loss
        self.class_loss = class_loss

    def forward(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        wanted = match(outputs.logits, outputs.boxes, batch.targets, outputs.extent)
        pairs_a_set = ranks.normaliser(wanted.valid[0].sum())
        sums = self.sums(outputs.logits, outputs.boxes, wanted, outputs.extent)
        losses = {name: total / pairs_a_set for name, total in sums.items()}
        if outputs.denoised:
            losses["denoising"] = self.denoising_loss(outputs.denoised, outputs.extent)
        return losses

    def denoising_loss(self, denoised: Denoised, extent: Tensor) -> Tensor:
        """The same three losses, with no matching: a positive copy answers for the box that it was made from."""
        queries = denoised.queries
        sums = self.sums(denoised.logits, denoised.boxes, queries.wanted, extent, counted=queries.in_a_group[:, None])
        positives = queries.positive.sum()
        batch_has_boxes = ranks.total(positives) > 0
        return torch.stack(list(sums.values())).sum() * batch_has_boxes / ranks.normaliser(positives)

    def sums(
        self, logits: Tensor, boxes: Tensor, wanted: Targets, extent: Tensor, counted: Tensor | float = 1.0
    ) -> dict[str, Tensor]:
        """Over logits (S, B, Q, K) and boxes (S, B, Q, 4). `wanted` has each query's box, valid if there is one."""
        corners = to_corners(boxes) * extent
        overlap = iou(corners.detach(), wanted.boxes)
        classes = torch.arange(logits.shape[-1], device=logits.device)
        is_true_class = (wanted.labels[..., None] == classes) & wanted.valid[..., None]
        losses = {
            "class": self.class_loss(logits, is_true_class, overlap[..., None]) * counted,
            "l1": (boxes - to_centre_size(wanted.boxes / extent)).abs().sum(-1) * wanted.valid,
            "giou": loss_of_pairs(self.box_loss, corners, wanted.boxes, paired=wanted.valid),
        }
        return {name: self.weights[name] * loss.sum() for name, loss in losses.items()}


def varifocal_loss(logits: Tensor, is_true_class: Tensor, overlap: Tensor) -> Tensor:
    """A paired query's true class aims at its IoU; all else at zero, weighted by its score (Zhang et al., 2021)."""
    aim = overlap * is_true_class
    weight = torch.where(is_true_class, aim, BACKGROUND_WEIGHT * logits.detach().sigmoid() ** FOCUS)
    return weight * F.binary_cross_entropy_with_logits(logits, aim, reduction="none")


def matchability_aware_loss(logits: Tensor, is_true_class: Tensor, overlap: Tensor) -> Tensor:
    """DEIM's, not FF-MDE's: a poor match counts in full, and aims at less than its IoU (Huang et al., 2025)."""
    aim = overlap.where(is_true_class, 0) ** MATCHABILITY_FOCUS
    weight = torch.where(is_true_class, 1, logits.detach().sigmoid() ** MATCHABILITY_FOCUS)
    return weight * F.binary_cross_entropy_with_logits(logits, aim, reduction="none")
