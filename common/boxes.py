"""Box geometry. Boxes are xyxy along the last axis; the other axes broadcast, so pairs and matrices share the code."""

import math

import torch
from torch import Tensor

from common.detector import BoxLoss
from common.errors import UserError

EPS = 1e-7


def to_corners(boxes: Tensor) -> Tensor:
    """(cx, cy, w, h) -> xyxy."""
    centre, size = boxes.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def to_centre_size(boxes: Tensor) -> Tensor:
    """xyxy -> (cx, cy, w, h)."""
    low, high = boxes.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def iou(a: Tensor, b: Tensor) -> Tensor:
    shared, union = _intersection_and_union(a, b)
    return shared / union


def generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less the share of the enclosing box that neither box covers (Rezatofighi et al., 2019)."""
    shared, union = _intersection_and_union(a, b)
    width, height = _enclosing_sides(a, b)
    enclosing = width * height + EPS
    return shared / union - (enclosing - union) / enclosing


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less penalties for the distance between centres and for unlike aspect ratios (Zheng et al., 2020)."""
    ax0, ay0, ax1, ay1 = _sides(a)
    bx0, by0, bx1, by1 = _sides(b)
    overlap = iou(a, b)
    width, height = _enclosing_sides(a, b)
    distance = ((ax0 + ax1) / 2 - (bx0 + bx1) / 2).square() + ((ay0 + ay1) / 2 - (by0 + by1) / 2).square()
    angle = ((ax1 - ax0) / (ay1 - ay0 + EPS)).atan() - ((bx1 - bx0) / (by1 - by0 + EPS)).atan()
    aspect = 4 / math.pi**2 * angle.square()
    trade_off = (aspect / (aspect - overlap + (1 + EPS))).detach()
    return overlap - distance / (width.square() + height.square() + EPS) - trade_off * aspect


def loss_of_pairs(box_loss: BoxLoss, predicted: Tensor, labelled: Tensor, paired: Tensor) -> Tensor:
    """`box_loss` where a prediction is `paired` with a label, and zero elsewhere.

    Selecting the pairs would make the host wait for their number. So all go through the loss, and the others, whose
    labels are padding, are cut off on both sides: a NaN there reaches neither the sum nor the gradient.
    """
    predicted = predicted.where(paired[..., None], predicted.detach())
    losses = box_loss(predicted.reshape(-1, 4), labelled.expand_as(predicted).reshape(-1, 4))
    if losses.numel() != predicted.numel() // 4:
        raise UserError("box_loss must return one value for each pair of boxes, not their sum or mean.")
    return losses.view(predicted.shape[:-1]).where(paired, 0)


def _sides(boxes: Tensor) -> tuple[Tensor, ...]:
    # Contiguous coordinates let the broadcast arithmetic vectorise on a CPU.
    return boxes.movedim(-1, 0).contiguous().unbind()


def _intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    ax0, ay0, ax1, ay1 = _sides(a)
    bx0, by0, bx1, by1 = _sides(b)
    width = (torch.minimum(ax1, bx1) - torch.maximum(ax0, bx0)).clamp(min=0)
    height = (torch.minimum(ay1, by1) - torch.maximum(ay0, by0)).clamp(min=0)
    shared = width * height
    return shared, ((ax1 - ax0) * (ay1 - ay0) + EPS) + (bx1 - bx0) * (by1 - by0) - shared


def _enclosing_sides(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    ax0, ay0, ax1, ay1 = _sides(a)
    bx0, by0, bx1, by1 = _sides(b)
    return torch.maximum(ax1, bx1) - torch.minimum(ax0, bx0), torch.maximum(ay1, by1) - torch.minimum(ay0, by0)
