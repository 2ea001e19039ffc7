"""HGNetv2, the backbone of RT-DETR-l: a baseline in the PPFS-YOLO paper's Table 6. FF-MDE does not use it."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Unit, depthwise_unit, linear_unit
from ffmde.backbone import Backbone

relu_unit = functools.partial(Unit, activation=nn.ReLU)


class Stem(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.enter = relu_unit(3, 32, 3, 2)
        self.narrow = relu_unit(32, 16, 2, padded=False)
        self.widen = relu_unit(16, 32, 2, padded=False)
        self.leave = nn.Sequential(relu_unit(64, 32, 3, 2), relu_unit(32, 48))

    def forward(self, images: Tensor) -> Tensor:
        right_and_below = (0, 1, 0, 1)  # so that a 2×2 window keeps the size
        x = F.pad(self.enter(images), right_and_below)
        pooled = F.max_pool2d(x, 2, 1)
        convolved = self.widen(F.pad(self.narrow(x), right_and_below))
        return self.leave(torch.cat([pooled, convolved], 1))


class HGBlock(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, light: bool) -> None:
        super().__init__()

        def unit(inputs: int) -> nn.Module:
            if light:
                return nn.Sequential(linear_unit(inputs, width), depthwise_unit(width, 5, activation=nn.ReLU))
            return relu_unit(inputs, width, 3)

        self.chain = nn.ModuleList(map(unit, [inputs] + [width] * 5))
        self.merge = nn.Sequential(relu_unit(inputs + 6 * width, outputs // 2), relu_unit(outputs // 2, outputs))
        self.residual = inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        parts = [x]
        for unit in self.chain:
            parts.append(unit(parts[-1]))
        merged = self.merge(torch.cat(parts, 1))
        return x + merged if self.residual else merged


def hgnet() -> Backbone:
    def stage(inputs: int, width: int, outputs: int, depth: int, light: bool) -> nn.Module:
        blocks = (HGBlock(outputs if index else inputs, width, outputs, light) for index in range(depth))
        return nn.Sequential(depthwise_unit(inputs, 3, 2, nn.Identity), *blocks)

    to_c2 = HGBlock(48, 48, 128, light=False)
    to_c3 = stage(128, 96, 512, depth=1, light=False)
    to_c4 = stage(512, 192, 1024, depth=3, light=True)
    to_c5 = stage(1024, 384, 2048, depth=1, light=True)
    return Backbone(Stem(), [to_c2, to_c3, to_c4, to_c5])
