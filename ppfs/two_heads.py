"""YOLOv10's two heads: the usual one trains the features; a copy learns to find each box once, and needs no NMS."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common.detector import Batch
from common.layers import Foldable
from ppfs.head import Cells, Head
from ppfs.loss import PPFSLoss
from ppfs.model import YOLO, Neck

FIRST_MANY_WEIGHT, LAST_MANY_WEIGHT = 0.8, 0.1  # of the usual head, over the run; the single head has the rest


class TwoHeadOutputs(NamedTuple):
    cells: Cells  # of the one-to-one head
    physics: Tensor
    many: Cells


class TwoHeadYOLO(YOLO, Foldable):
    nms_iou = None

    def __init__(self, backbone: nn.Module, neck: Neck, head: Head, fine_level: nn.Module | None = None) -> None:
        super().__init__(backbone, neck, head, fine_level)
        self.single_head = copy.deepcopy(head)

    def forward(self, images: Tensor) -> TwoHeadOutputs:  # type: ignore[override]
        levels, physics = self.pyramid(images)
        single = self.single_head([x.detach() for x in levels] if self.training else levels)
        return TwoHeadOutputs(single, physics, self.head(levels))

    def head_module(self) -> nn.Module:
        return self.single_head

    def folded(self) -> nn.Module:
        deployed = YOLO(self.backbone, self.neck, self.single_head, self.fine_level)
        deployed.nms_iou = None
        return deployed


class TwoHeadLoss(PPFSLoss):
    def forward(self, outputs: TwoHeadOutputs, batch: Batch) -> dict[str, Tensor]:  # type: ignore[override]
        many_weight = FIRST_MANY_WEIGHT + (LAST_MANY_WEIGHT - FIRST_MANY_WEIGHT) * batch.progress
        many = self.weighted(self.detection_losses(outputs.many, batch.targets))
        single = self.weighted(self.detection_losses(outputs.cells, batch.targets, picks=7, keep_best=True))
        losses = {name: many_weight * loss for name, loss in many.items()}
        losses["single"] = (1 - many_weight) * torch.stack(list(single.values())).sum()
        return losses | self.weighted({"physics": outputs.physics})
