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
        self.narrow, self.widen = relu_unit(32, 16, 2, padded=False), relu_unit(16, 32, 2, padded=False)
        self.leave = nn.Sequential(relu_unit(64, 32, 3, 2), relu_unit(32, 48))

    def forward(self, images: Tensor) -> Tensor:
        x = F.pad(self.enter(images), (0, 1, 0, 1))
        return self.leave(torch.cat([F.max_pool2d(x, 2, 1), self.widen(F.pad(self.narrow(x), (0, 1, 0, 1)))], 1))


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
        latest = x
        merged = self.merge(torch.cat([x] + [latest := unit(latest) for unit in self.chain], 1))
        return x + merged if self.residual else merged


def hgnet() -> Backbone:
    def stage(inputs: int, width: int, outputs: int, depth: int, light: bool) -> nn.Module:
        blocks = (HGBlock(outputs if index else inputs, width, outputs, light) for index in range(depth))
        return nn.Sequential(depthwise_unit(inputs, 3, 2, nn.Identity), *blocks)

    deep = [stage(128, 96, 512, 1, False), stage(512, 192, 1024, 3, True), stage(1024, 384, 2048, 1, True)]
    return Backbone(Stem(), [HGBlock(48, 48, 128, light=False), *deep], (128, 512, 1024, 2048))
