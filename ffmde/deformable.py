"""Multi-scale deformable attention (Zhu et al., 2021): each query reads a few learned points round its box."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ffmde.transformer import HEADS, WIDTH, xavier

LEVELS, POINTS = 3, 4


class DeformableAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.offsets = nn.Linear(WIDTH, HEADS * LEVELS * POINTS * 2)
        self.weights = nn.Linear(WIDTH, HEADS * LEVELS * POINTS)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        xavier(self)
        for tensor in (self.offsets.weight, self.weights.weight, self.weights.bias, self.value.bias, self.output.bias):
            nn.init.zeros_(tensor)
        self.offsets.bias = nn.Parameter(starting_offsets().flatten())

    def forward(self, queries: Tensor, boxes: Tensor, memory: Tensor, shapes: Sequence[tuple[int, int]]) -> Tensor:
        """Queries (B, Q, 256) with boxes (B, Q, 4) as (cx, cy, w, h) in [0, 1] read memory (B, N, 256)."""
        precise = boxes.dtype  # half precision is too coarse for positions
        offsets = self.offsets(queries).to(precise).unflatten(-1, (HEADS, LEVELS, POINTS, 2))
        centre, size = boxes[:, :, None, None, None].chunk(2, -1)
        # From -1 to 1 across the image, as sampling wants them. An offset of POINTS reaches the side of the box.
        points = 2 * centre - 1 + offsets * (size / POINTS)  # (B, Q, heads, levels, points, 2)

        logits = self.weights(queries).to(precise).unflatten(-1, (HEADS, LEVELS * POINTS))
        weights = logits.softmax(-1).unflatten(-1, (LEVELS, POINTS))  # (B, Q, heads, levels, points)

        values = self.value(memory).split([height * width for height, width in shapes], 1)
        read = [
            weighted_samples(values[level], shapes[level], points[:, :, :, level], weights[:, :, :, level])
            for level in range(LEVELS)
        ]
        return self.output(sum(read[1:], start=read[0]))


def weighted_samples(values: Tensor, shape: tuple[int, int], points: Tensor, weights: Tensor) -> Tensor:
    """One level's values (B, H·W, 256), read bilinearly at points (B, Q, heads, points, 2) -> (B, Q, 256)."""

    def by_head(x: Tensor) -> Tensor:
        """(B, Q, heads, points, ...) -> (B·heads, points, Q, ...)."""
        return x.movedim(1, 3).flatten(0, 1)

    maps = values.transpose(1, 2).reshape(-1, WIDTH // HEADS, *shape).to(points.dtype)  # (B·heads, 32, H, W)
    samples = F.grid_sample(maps, by_head(points), align_corners=False)  # (B·heads, 32, points, Q)
    summed = (samples * by_head(weights)[:, None]).sum(2)
    return summed.view(-1, WIDTH, points.shape[1]).transpose(1, 2)


def starting_offsets() -> Tensor:
    """(heads, levels, points, 2): each head looks along its own direction, from near the centre to the box's side."""
    angles = torch.arange(HEADS) * (2 * math.pi / HEADS)
    directions = F.normalize(torch.stack([angles.cos(), angles.sin()], -1), math.inf)
    distances = torch.arange(1, POINTS + 1)
    return (directions[:, None, None] * distances[:, None]).repeat(1, LEVELS, 1, 1)
