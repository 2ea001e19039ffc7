"""The other YOLOs of the PPFS-YOLO paper's Table 6: YOLOv8, YOLO11 and YOLOv10. The main model needs none."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.detector import Targets
from common.layers import Aggregate, Foldable, ParallelUnits, Unit, depthwise_unit
from ppfs.blocks import AreaAttention, AttentionBlock, Bottleneck, c3k2
from ppfs.head import Cells, Head
from ppfs.loss import PPFSLoss, detection_losses
from ppfs.model import YOLO, Neck, Outputs, Pair


def c2f(inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> Aggregate:
    hidden = outputs // 2
    return Aggregate(inputs, outputs, hidden, [Bottleneck(hidden, hidden, residual) for _ in range(depth)], split=True)


class SPPF(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter, self.merge = Unit(channels, channels // 2), Unit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        return self.merge(torch.cat([x] + [x := F.max_pool2d(x, 5, 1, 2) for _ in range(3)], 1))


class PSA(nn.Module):
    """Attention over all tokens, on half of the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter, self.merge = Unit(channels, channels), Unit(channels, channels)
        self.block = AttentionBlock(channels // 2, AreaAttention(channels // 2, 1, value_width=64, position_kernel=3))

    def forward(self, x: Tensor) -> Tensor:
        kept, attended = self.enter(x).chunk(2, 1)
        return self.merge(torch.cat([kept, self.block(attended)], 1))


class CIB(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        large = ParallelUnits(2 * c, 7, 3, groups=2 * c)
        self.chain = nn.Sequential(depthwise_unit(c, 3), Unit(c, 2 * c), large, Unit(2 * c, c), depthwise_unit(c, 3))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.chain(x)


class SeparableDown(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = Unit(inputs, outputs), depthwise_unit(outputs, 3, 2, nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x))


def _down(inputs: int, outputs: int) -> nn.Module:
    return Unit(inputs, outputs, 3, 2)


def _c2f_backbone(w: int, deep_down: Callable[[int, int], nn.Module]) -> list[nn.Module]:
    layers = [_down(3, w)]
    for width, depth, down in zip((2 * w, 4 * w, 8 * w, 16 * w), (1, 2, 2, 1), (_down, _down, deep_down, deep_down)):
        layers += [down(width // 2, width), c2f(width, width, depth, residual=True)]
    return [*layers, SPPF(16 * w)]


def yolov8(w: int, num_classes: int, pair: Callable[[int], Pair]) -> YOLO:
    neck = [c2f(24 * w, 8 * w), c2f(12 * w, 4 * w), c2f(12 * w, 8 * w), c2f(24 * w, 16 * w)]
    return YOLO(
        _c2f_backbone(w, _down), Neck(w, neck, pair), Head([4 * w, 8 * w, 16 * w], num_classes, separable=False)
    )


def yolo11(w: int, num_classes: int, pair: Callable[[int], Pair]) -> YOLO:
    backbone = [_down(3, w), _down(w, 2 * w), c3k2(2 * w, 4 * w, 0.25), _down(4 * w, 4 * w), c3k2(4 * w, 8 * w, 0.25)]
    for width in (8 * w, 16 * w):
        backbone += [_down(8 * w, width), c3k2(width, width, 0.5, deep=True)]
    neck = [
        c3k2(24 * w, 8 * w, 0.5),
        c3k2(16 * w, 4 * w, 0.5),
        c3k2(12 * w, 8 * w, 0.5),
        c3k2(24 * w, 16 * w, 0.5, deep=True),
    ]
    return YOLO([*backbone, SPPF(16 * w), PSA(16 * w)], Neck(w, neck, pair), Head([4 * w, 8 * w, 16 * w], num_classes))


def yolov10(w: int, num_classes: int, pair: Callable[[int], Pair]) -> YOLO:
    last = Aggregate(24 * w, 16 * w, 8 * w, [CIB(8 * w)], split=True)
    neck = Neck(
        w, [c2f(24 * w, 8 * w), c2f(12 * w, 4 * w), c2f(12 * w, 8 * w), last], pair, SeparableDown(8 * w, 8 * w)
    )
    return TwoHeadYOLO([*_c2f_backbone(w, SeparableDown), PSA(16 * w)], neck, Head([4 * w, 8 * w, 16 * w], num_classes))


class TwoHeadOutputs(NamedTuple):
    cells: Cells  # of the one-to-one head
    physics: Tensor
    many: Cells


class TwoHeadYOLO(YOLO, Foldable):
    """YOLOv10: the usual head trains the features; a copy learns to find each box once, and is deployed without NMS."""

    def __init__(self, backbone: Sequence[nn.Module], neck: Neck, head: Head) -> None:
        super().__init__(backbone, neck, head)
        self.single_head, self.nms_iou = copy.deepcopy(head), None

    def forward(self, images: Tensor) -> TwoHeadOutputs:  # type: ignore[override]
        levels, physics = self.pyramid(images)
        single = self.single_head([x.detach() for x in levels] if self.training else levels)
        return TwoHeadOutputs(single, physics, self.head(levels))

    def head_module(self) -> nn.Module:
        return self.single_head

    def folded(self) -> nn.Module:
        deployed = YOLO(list(self.backbone), self.neck, self.single_head)
        deployed.nms_iou = None
        return deployed


class TwoHeadLoss(PPFSLoss):
    def __call__(self, outputs: TwoHeadOutputs, targets: Targets) -> dict[str, Tensor]:  # type: ignore[override]
        single = detection_losses(outputs.cells, targets, picks=7, keep_best=True)
        losses = super().__call__(Outputs(outputs.many, outputs.physics), targets)
        return losses | {"single": torch.stack(list(single.values())).sum()}


def two_head_factor(loss_name: str, progress: float) -> float:
    """The usual head's weight falls from 0.8 to 0.1 over the run; the single head has the rest."""
    many = 0.8 - 0.7 * progress
    return {"single": 1 - many, "physics": 1.0}.get(loss_name, many)
