"""CEM, Eqs. 11-14 of the FF-MDE paper: attention across the channels of C3, C4 and C5.

Our reading, which has the paper's parameter count: UCTransNet's channel transformer with one layer, two heads and
four tokens. It therefore adds one vector to each quadrant of each map.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Unit, to_map, to_tokens
from ffmde.transformer import mlp, xavier

GRIDS = (16, 8, 4)  # what a 5×5 pool leaves of the three maps at 640 px
HEADS, DROPOUT, EPS = 2, 0.1, 1e-6


class CEM(nn.Module):
    """(C3, C4, C5) -> maps of the same shapes, at any size."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        total = sum(widths)  # T
        self.embeddings = nn.ModuleList(Embedding(width, grid) for width, grid in zip(widths, GRIDS))
        self.norm, self.key_value = nn.LayerNorm(total, EPS), nn.Linear(total, 2 * HEADS * total, bias=False)
        self.levels = nn.ModuleList(ChannelAttention(width) for width in widths)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        tokens = [embed(x) for embed, x in zip(self.embeddings, maps)]
        key_value = self.key_value(self.norm(torch.cat(tokens, -1)))  # Eq. 12
        key, value = key_value.unflatten(-1, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)  # (B, heads, 4, T) each
        quadrants = [level(own, key, value) for level, own in zip(self.levels, tokens)]
        return [x + F.interpolate(added, x.shape[-2:]).to(x.dtype) for x, added in zip(maps, quadrants)]


class Embedding(nn.Module):
    """Eq. 11: (B, C, H, W) -> (B, 4, C)."""

    def __init__(self, width: int, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.patches = nn.Linear(width * (grid // 2) ** 2, width)  # a convolution whose stride is its kernel
        self.positions = nn.Parameter(torch.zeros(4, width))

    def forward(self, x: Tensor) -> Tensor:
        # Adaptive pooling does not export, so an awkward side is first enlarged to a multiple of the grid. That goes
        # by whole-number indices, because runtimes round a nearest-neighbour resize differently.
        x = x.permute(0, 2, 3, 1)
        for axis, side in enumerate(x.shape[1:3], 1):
            if (enlarged := math.ceil(side / self.grid) * self.grid) != side:
                x = x.index_select(axis, torch.arange(enlarged, device=x.device) * side // enlarged)
        window, half = [side // self.grid for side in x.shape[1:3]], self.grid // 2
        pooled = to_tokens(F.max_pool2d(x.permute(0, 3, 1, 2), window))
        quadrants = pooled.unflatten(1, (2, half, 2, half)).transpose(2, 3).flatten(3).flatten(1, 2)
        return F.dropout(self.patches(quadrants) + self.positions, DROPOUT, self.training)


class ChannelAttention(nn.Module):
    """Eqs. 13-14 for one level: its tokens (B, 4, C) and all levels' keys and values -> (B, C, 2, 2)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.output = nn.Linear(width, HEADS * width, bias=False), nn.Linear(width, width, bias=False)
        self.feed_forward = mlp(width, 4 * width, width, activation=nn.GELU)
        self.query_norm, self.feed_forward_norm, self.output_norm = (nn.LayerNorm(width, EPS) for _ in range(3))
        self.rebuild = Unit(width, width, activation=nn.ReLU)  # pointwise, so it may run before the enlarging
        xavier(self.feed_forward)
        for layer in self.feed_forward[::2]:
            nn.init.normal_(layer.get_parameter("bias"), std=1e-6)

    def forward(self, tokens: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query = self.query(self.query_norm(tokens)).unflatten(-1, (HEADS, -1)).transpose(1, 2)  # (B, heads, 4, C)
        with torch.autocast(tokens.device.type, enabled=False):
            logits = standardised_products(query.to(tokens.dtype), key.to(tokens.dtype))  # (B, heads, C, T)
        attention = F.dropout(logits.softmax(-1), DROPOUT, self.training)  # Eq. 13
        attended = (value @ attention.transpose(-2, -1)).mean(1)
        z = tokens + F.dropout(self.output(attended), DROPOUT, self.training)
        z = self.output_norm(z + self.feed_forward(self.feed_forward_norm(z)))  # Eq. 14
        return self.rebuild(to_map(z, 2, 2))


def standardised_products(query: Tensor, key: Tensor) -> Tensor:
    """S = QᵀK / √T divided by its standard deviation; the softmax that follows ignores its mean.

    S has rank 4, so its moments come from 4×4 matrices instead of from passes over all its entries.
    """
    query = query / math.sqrt(key.shape[-1])
    mean = (query.mean(-1) * key.mean(-1)).sum(-1)
    gram_query, gram_key = (x @ x.transpose(-2, -1) / x.shape[-1] for x in (query, key))
    variance = ((gram_query * gram_key).sum((-2, -1)) - mean * mean).clamp(min=0)
    return (query * (variance + 1e-5).rsqrt()[..., None, None]).transpose(-2, -1) @ key
