"""The anchor-free head: for every cell, class logits and a distribution over the distance to each side of its box."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from common.layers import Branch, Unit, bias_of, cell_centres, constant, depthwise_unit, to_tokens

# The papers' three levels. Ours for tiny defects comes last, so that theirs keep their weights.
STRIDES = (8, 16, 32, 4)
BINS = 16  # a side lies 0 to 15 cells from the centre


class Cells(NamedTuple):
    """Predictions for the A cells of all levels."""

    side_logits: Tensor  # (B, A, 4, BINS): left, top, right, bottom
    class_logits: Tensor  # (B, A, K)
    centres: Tensor  # (A, 2) pixel (x, y)
    strides: Tensor  # (A, 1)

    def boxes(self, side_probabilities: Tensor) -> Tensor:
        """(B, A, 4) pixel xyxy. A side's distance is the mean of its distribution."""
        bins = torch.arange(BINS, device=self.centres.device, dtype=torch.float32)
        distances = (side_probabilities * bins).sum(-1) * self.strides
        before, after = distances.chunk(2, -1)
        return torch.cat([self.centres - before, self.centres + after], -1)

    def distances_to(self, boxes: Tensor) -> Tensor:
        """The inverse: (B, A, 4), in cells, from each centre to the sides of its box."""
        low, high = boxes.chunk(2, -1)
        return torch.cat([self.centres - low, high - self.centres], -1) / self.strides


class Head(nn.Module):
    """(P3, P4, P5), and perhaps P2 -> `Cells`. Each level has a box branch and a class branch of its own."""

    def __init__(self, widths: Sequence[int], num_classes: int, separable: bool = True) -> None:
        super().__init__()
        self.strides = STRIDES[: len(widths)]

        def class_stage(inputs: int, outputs: int) -> nn.Module:
            if separable:
                return nn.Sequential(depthwise_unit(inputs, 3), Unit(inputs, outputs))
            return Unit(inputs, outputs, 3)

        self.box_branches = nn.ModuleList()
        self.class_branches = nn.ModuleList()
        for width, stride in zip(widths, self.strides):
            box_width = max(4 * BINS, widths[0] // 4)
            class_width = max(widths[0], min(num_classes, 100))
            if stride == 4:  # it has three cells in four, and would take most of the time
                box_width = class_width = width
            boxes = Branch(Unit(width, box_width, 3), Unit(box_width, box_width, 3), nn.Conv2d(box_width, 4 * BINS, 1))
            stages = class_stage(width, class_width), class_stage(class_width, class_width)
            classes = Branch(*stages, nn.Conv2d(class_width, num_classes, 1))
            chance = 5 / num_classes / (640 / stride) ** 2  # of a class in a cell, were there five boxes at 640 px
            nn.init.constant_(bias_of(boxes.output), 2.0)
            nn.init.constant_(bias_of(classes.output), math.log(chance))
            self.box_branches.append(boxes)
            self.class_branches.append(classes)

    def forward(self, levels: Sequence[Tensor]) -> Cells:
        sides = torch.cat([to_tokens(branch(x)) for branch, x in zip(self.box_branches, levels)], 1)
        classes = torch.cat([to_tokens(branch(x)) for branch, x in zip(self.class_branches, levels)], 1)
        height, width = (side * STRIDES[0] for side in levels[0].shape[-2:])
        centres, strides = grid(height, width, self.strides, sides.device)
        return Cells(sides.unflatten(-1, (4, BINS)), classes, centres, strides)

    def box_outputs(self) -> list[nn.Module]:
        return [cast(Branch, branch).output for branch in self.box_branches]

    def class_outputs(self) -> list[nn.Module]:
        return [cast(Branch, branch).output for branch in self.class_branches]


@constant
def grid(height: int, width: int, level_strides: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The centres and strides of the cells of an image."""
    levels = [cell_centres(height // stride, width // stride, device) * stride for stride in level_strides]
    strides = [torch.full_like(centres[:, :1], stride) for centres, stride in zip(levels, level_strides)]
    return torch.cat(levels), torch.cat(strides)


@constant
def opposite_cells(height: int, width: int, level_strides: tuple[int, ...], device: torch.device) -> Tensor:
    """Where a half turn takes each cell: it reverses the order within a level."""
    counts = [(height // stride) * (width // stride) for stride in level_strides]
    return torch.cat([level.flip(0) for level in torch.arange(sum(counts), device=device).split(counts)])
