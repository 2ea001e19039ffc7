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
        self.value, self.output = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        xavier(self)
        for tensor in (self.offsets.weight, self.weights.weight, self.weights.bias, self.value.bias, self.output.bias):
            nn.init.zeros_(tensor)
        # Each head starts by looking along its own direction, from near the centre to the side of the box.
        angles = torch.arange(HEADS) * (2 * math.pi / HEADS)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], -1), math.inf)
        start = directions[:, None, None] * torch.arange(1, POINTS + 1)[:, None]
        self.offsets.bias = nn.Parameter(start.repeat(1, LEVELS, 1, 1).flatten())

    def forward(self, queries: Tensor, boxes: Tensor, memory: Tensor, shapes: Sequence[tuple[int, int]]) -> Tensor:
        """Queries (B, Q, 256) with boxes (B, Q, 4) as (cx, cy, w, h) in [0, 1] read memory (B, N, 256)."""
        precise = boxes.dtype  # half precision is too coarse for positions
        offsets = self.offsets(queries).to(precise).unflatten(-1, (HEADS, LEVELS, POINTS, 2))
        centre, size = boxes[:, :, None, None, None].chunk(2, -1)
        grids = (2 * centre - 1 + offsets * (size / POINTS)).transpose(1, 2).flatten(0, 1)  # in [-1, 1]
        weights = self.weights(queries).to(precise).unflatten(-1, (HEADS, -1)).softmax(-1)
        weights = weights.transpose(1, 2).flatten(0, 1).unflatten(-1, (LEVELS, POINTS))  # (B·heads, Q, levels, points)

        values = self.value(memory).transpose(1, 2).split([height * width for height, width in shapes], -1)
        read = []
        for level, (value, shape) in enumerate(zip(values, shapes)):
            maps = value.reshape(-1, WIDTH // HEADS, *shape).to(precise)  # (B·heads, 32, H, W)
            samples = F.grid_sample(maps, grids[:, :, level].transpose(1, 2), align_corners=False)
            read.append((samples * weights[:, None, :, level].transpose(2, 3)).sum(2))  # (B·heads, 32, Q)
        return self.output((read[0] + read[1] + read[2]).view(-1, WIDTH, queries.shape[1]).transpose(1, 2))
