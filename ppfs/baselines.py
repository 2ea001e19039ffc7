"""The other YOLOs of the PPFS-YOLO paper's Table 6: YOLOv8, YOLO11 and YOLOv10. The main model needs none."""

from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Aggregate, ParallelUnits, Unit, depthwise_unit
from ppfs.blocks import AreaAttention, AttentionBlock, Bottleneck, c3k2
from ppfs.head import Head
from ppfs.model import Backbone
from ppfs.two_heads import TwoHeadYOLO
from ppfs.yolo12 import YOLO12, Scale, step_down


class YOLO11(YOLO12):
    def backbone(self) -> Backbone:
        *_, width4, width5 = self.widths
        to_c2, to_c3 = self.first_stages()
        to_c4 = [step_down(width4, width4), c3k2(width4, width4, self.depth, deep=True)]
        to_c5 = [step_down(width4, width5), c3k2(width5, width5, self.depth, deep=True)]
        return Backbone(to_c2, to_c3, to_c4, [*to_c5, SPPF(width5), PSA(width5, twice=self.depth == 2)])

    def neck_block(self, name: str, inputs: int, outputs: int) -> nn.Module:
        return c3k2(inputs, outputs, self.depth, deep=self.large or name == "p5")


class YOLOv8(YOLO12):
    SCALES: ClassVar[dict[str, Scale]] = YOLO12.SCALES | {
        "m": Scale((48, 96, 192, 384, 576), depth=2, large=True),
        "l": Scale((64, 128, 256, 512, 512), depth=3, large=True),
    }

    def backbone(self) -> Backbone:
        *_, width3, width4, width5 = self.widths
        to_c2, to_c3 = self.first_stages()
        to_c4 = [step_down(width3, width4), c2f(width4, width4, 2 * self.depth, residual=True)]
        to_c5 = [step_down(width4, width5), c2f(width5, width5, self.depth, residual=True), SPPF(width5)]
        return Backbone(to_c2, to_c3, to_c4, to_c5)

    def first_stages(self) -> tuple[list[nn.Module], list[nn.Module]]:
        width1, width2, width3, *_ = self.widths
        to_c2 = [step_down(3, width1), step_down(width1, width2), c2f(width2, width2, self.depth, residual=True)]
        to_c3 = [step_down(width2, width3), c2f(width3, width3, 2 * self.depth, residual=True)]
        return to_c2, to_c3

    def neck_block(self, name: str, inputs: int, outputs: int) -> nn.Module:
        return c2f(inputs, outputs, self.depth)

    def head(self, widths: Sequence[int], num_classes: int) -> Head:
        return Head(widths, num_classes, separable=False)


class YOLOv10(YOLOv8):
    """Scale s is scale n at twice the width. The published YOLOv10-S also has a CIB in its last stage."""

    detector = TwoHeadYOLO
    BLOCKS_WITH_CIB: ClassVar[dict[str, set[str]]] = {
        "n": {"p5"},
        "s": {"p5"},
        "m": {"c5", "p4", "p5"},
        "l": {"c5", "n4", "p4", "p5"},
    }

    def backbone(self) -> Backbone:
        *_, width3, width4, width5 = self.widths
        to_c2, to_c3 = self.first_stages()
        to_c4 = [SeparableDown(width3, width4), c2f(width4, width4, 2 * self.depth, residual=True)]
        to_c5 = [SeparableDown(width4, width5), self._block("c5", width5, width5, residual=True)]
        return Backbone(to_c2, to_c3, to_c4, [*to_c5, SPPF(width5), PSA(width5)])

    def neck_block(self, name: str, inputs: int, outputs: int) -> nn.Module:
        return self._block(name, inputs, outputs, residual=False)

    def neck_down(self, level: int, channels: int) -> nn.Module:
        return SeparableDown(channels, channels) if level == 4 else step_down(channels, channels)

    def head(self, widths: Sequence[int], num_classes: int) -> Head:
        return Head(widths, num_classes)

    def _block(self, name: str, inputs: int, outputs: int, residual: bool) -> nn.Module:
        if name not in self.BLOCKS_WITH_CIB[self.scale]:
            return c2f(inputs, outputs, self.depth, residual)
        hidden = outputs // 2
        blocks = [CIB(hidden, large_kernel=not self.large) for _ in range(self.depth)]
        return Aggregate(inputs, outputs, hidden, blocks, split=True)


DESIGNS = {"yolo12": YOLO12, "yolov8": YOLOv8, "yolo11": YOLO11, "yolov10": YOLOv10}


def c2f(inputs: int, outputs: int, depth: int, residual: bool = False) -> Aggregate:
    hidden = outputs // 2
    return Aggregate(inputs, outputs, hidden, [Bottleneck(hidden, hidden, residual) for _ in range(depth)], split=True)


class SPPF(nn.Module):
    """A map beside itself max-pooled once, twice and three times."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = Unit(channels, channels // 2)
        self.merge = Unit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        pooled = [self.enter(x)]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        return self.merge(torch.cat(pooled, 1))


class PSA(nn.Module):
    """Attention over all tokens, on half of the channels."""

    def __init__(self, channels: int, twice: bool = False) -> None:
        super().__init__()
        self.enter = Unit(channels, channels)
        self.merge = Unit(channels, channels)
        self.block = self._attention_block(channels // 2)
        self.second_block = self._attention_block(channels // 2) if twice else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        kept, attended = self.enter(x).chunk(2, 1)
        return self.merge(torch.cat([kept, self.second_block(self.block(attended))], 1))

    @staticmethod
    def _attention_block(channels: int) -> AttentionBlock:
        heads = channels // 64
        attention = AreaAttention(channels, areas=1, heads=heads, key_width=channels // heads // 2, position_kernel=3)
        return AttentionBlock(channels, attention)


class CIB(nn.Module):
    """The compact inverted block: depthwise convolutions round a widening and a narrowing."""

    def __init__(self, channels: int, large_kernel: bool) -> None:
        super().__init__()
        wide = 2 * channels
        self.chain = nn.Sequential(
            depthwise_unit(channels, 3),
            Unit(channels, wide),
            ParallelUnits(wide, 7, 3, groups=wide) if large_kernel else depthwise_unit(wide, 3),
            Unit(wide, channels),
            depthwise_unit(channels, 3),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.chain(x)


class SeparableDown(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = Unit(inputs, outputs)
        self.second = depthwise_unit(outputs, 3, 2, nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x))
