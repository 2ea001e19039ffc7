"""ResNet-18: the -d form that RT-DETR uses, or the plain form that ImageNet weights come in."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Unit, constant, linear_unit
from ffmde.bbdes import BBDES

WIDTHS = (64, 128, 256, 512)


class Backbone(nn.Module):
    """Images -> C2, C3, C4, C5, at strides 4 to 32."""

    def __init__(self, stem: nn.Module, stages: list[nn.Module], widths: tuple[int, ...]) -> None:
        super().__init__()
        self.stem, self.stages, self.widths = stem, nn.ModuleList(stages), widths

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.stem(images)
        return [x := stage(x) for stage in self.stages]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, shortcut: nn.Module, bbdes: bool) -> None:
        super().__init__()
        unit = BBDES if bbdes else _plain_unit
        self.first, self.second = unit(inputs, outputs, stride, nn.ReLU), unit(outputs, outputs, 1, nn.Identity)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(self.first(x)) + self.shortcut(x), inplace=True)


def _plain_unit(inputs: int, outputs: int, stride: int, activation: type[nn.Module]) -> Unit:
    return Unit(inputs, outputs, 3, stride, activation=activation)


def resnet18(bbdes_stages: int = 0, plain: bool = False) -> Backbone:
    """The first `bbdes_stages` stages use BBDES for their 3×3 units."""

    def shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
        if stride == 1:
            return nn.Identity() if plain else linear_unit(inputs, outputs)
        if plain:
            return linear_unit(inputs, outputs, 1, stride)
        return nn.Sequential(nn.AvgPool2d(2, ceil_mode=True), linear_unit(inputs, outputs))

    stem: list[nn.Module]
    if plain:
        stem = [ImageNetScaling(), Unit(3, 64, 7, 2, activation=nn.ReLU)]
    else:
        stem = [_plain_unit(*shape, nn.ReLU) for shape in ((3, 32, 2), (32, 32, 1), (32, 64, 1))]
    stages: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(zip((64, *WIDTHS), WIDTHS)):
        stride, bbdes = 2 if index else 1, index < bbdes_stages
        first = ResidualBlock(inputs, outputs, stride, shortcut(inputs, outputs, stride), bbdes)
        stages.append(nn.Sequential(first, ResidualBlock(outputs, outputs, 1, nn.Identity(), bbdes)))
    backbone = Backbone(nn.Sequential(*stem, nn.MaxPool2d(3, 2, 1)), stages, WIDTHS)
    for module in backbone.modules():
        if plain and isinstance(module, nn.BatchNorm2d):
            module.eps = 1e-5  # as pretrained; some of its variances are far below our 1e-3
    return backbone


class ImageNetScaling(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        mean, deviation = _imagenet_statistics(images.device)
        return ((images - mean) / deviation).to(images.dtype)


@constant
def _imagenet_statistics(device: torch.device) -> Tensor:
    return torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)[..., None, None]
