"""ResNet-18: the -d form that RT-DETR uses, or the plain form that ImageNet weights come in."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Unit, constant, linear_unit
from ffmde.bbdes import BBDES

WIDTHS = (64, 128, 256, 512)


class Backbone(nn.Module):
    """Images -> C2, C3, C4, C5, at strides 4 to 32."""

    def __init__(self, stem: nn.Module, stages: list[nn.Module]) -> None:
        super().__init__()
        self.stem = stem
        self.stages = nn.ModuleList(stages)

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stem(images)
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, shortcut: nn.Module, bbdes: bool) -> None:
        super().__init__()
        unit = BBDES if bbdes else _plain_unit
        self.first = unit(inputs, outputs, stride, nn.ReLU)
        self.second = unit(outputs, outputs, 1, nn.Identity)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(self.first(x)) + self.shortcut(x), inplace=True)


def resnet18(bbdes_stages: int = 0, plain: bool = False) -> Backbone:
    """The first `bbdes_stages` stages use BBDES for their 3×3 units."""
    stem = _stem(plain)
    stages: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(zip((64, *WIDTHS), WIDTHS)):
        stride = 2 if index else 1
        bbdes = index < bbdes_stages
        first = ResidualBlock(inputs, outputs, stride, _shortcut(inputs, outputs, stride, plain), bbdes)
        second = ResidualBlock(outputs, outputs, 1, nn.Identity(), bbdes)
        stages.append(nn.Sequential(first, second))
    backbone = Backbone(stem, stages)
    for module in backbone.modules():
        if plain and isinstance(module, nn.BatchNorm2d):
            module.eps = 1e-5  # as pretrained; some of its variances are far below our 1e-3
    return backbone


def _stem(plain: bool) -> nn.Sequential:
    pool = nn.MaxPool2d(3, 2, 1)
    if plain:
        return nn.Sequential(ImageNetScaling(), Unit(3, 64, 7, 2, activation=nn.ReLU), pool)
    return nn.Sequential(_plain_unit(3, 32, 2), _plain_unit(32, 32, 1), _plain_unit(32, 64, 1), pool)


def _shortcut(inputs: int, outputs: int, stride: int, plain: bool) -> nn.Module:
    if plain:
        return nn.Identity() if stride == 1 else linear_unit(inputs, outputs, 1, stride)
    if stride == 1:
        return linear_unit(inputs, outputs)
    return nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), linear_unit(inputs, outputs))


def _plain_unit(inputs: int, outputs: int, stride: int, activation: type[nn.Module] = nn.ReLU) -> Unit:
    return Unit(inputs, outputs, 3, stride, activation=activation)


class ImageNetScaling(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        mean, deviation = _imagenet_statistics(images.device)
        return ((images - mean) / deviation).to(images.dtype)


@constant
def _imagenet_statistics(device: torch.device) -> Tensor:
    return torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)[..., None, None]
