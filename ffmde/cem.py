"""CEM, Eqs. 11-14 and Fig. 4c of the FF-MDE paper: attention across the channels of C3, C4 and C5.

Our reading, which has the paper's parameter count: UCTransNet's channel transformer with one layer, two heads and
four tokens. It therefore adds one vector to each quadrant of each map. T is the three maps' channels together.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import ranks
from common.layers import Unit, to_map
from ffmde.transformer import mlp, split_heads, xavier

GRIDS = (16, 8, 4)  # what a 5×5 pool leaves of the three maps at 640 px
HEADS, DROPOUT, EPS = 2, 0.1, 1e-6


class CEM(nn.Module):
    """(C3, C4, C5) -> maps of the same shapes, at any size."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        total = sum(widths)
        self.embeddings = nn.ModuleList(Embedding(width, grid) for width, grid in zip(widths, GRIDS))
        self.norm = nn.LayerNorm(total, EPS)
        self.key_value = nn.Linear(total, 2 * HEADS * total, bias=False)
        self.levels = nn.ModuleList(ChannelAttention(width) for width in widths)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        tokens_by_level = [embed(x) for embed, x in zip(self.embeddings, maps)]  # Eq. 11
        all_tokens = self.norm(torch.cat(tokens_by_level, -1))  # (B, 4, T)
        key, value = split_heads(self.key_value(all_tokens), 2 * HEADS).chunk(2, 1)  # Eq. 12: (B, heads, 4, T) each
        enhanced = []
        for x, tokens, attention in zip(maps, tokens_by_level, self.levels):
            quadrants = attention(tokens, key, value)
            enhanced.append(x + F.interpolate(quadrants, x.shape[-2:]).to(x.dtype))
        return enhanced


class Embedding(nn.Module):
    """Eq. 11: (B, C, H, W) -> a token for each quadrant, (B, 4, C)."""

    def __init__(self, width: int, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.patches = nn.Linear(width * (grid // 2) ** 2, width)  # a convolution whose stride is its kernel
        self.positions = nn.Parameter(torch.zeros(4, width))

    def forward(self, x: Tensor) -> Tensor:
        pooled = max_pool_to_grid(x, self.grid)
        return dropout(self.patches(cut_into_quadrants(pooled)) + self.positions, self.training)


class ChannelAttention(nn.Module):
    """Eqs. 13-14 for one level: its tokens (B, 4, C) and all levels' keys and values -> (B, C, 2, 2)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, HEADS * width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.feed_forward = mlp(width, 4 * width, width, activation=nn.GELU)
        self.query_norm = nn.LayerNorm(width, EPS)
        self.feed_forward_norm = nn.LayerNorm(width, EPS)
        self.output_norm = nn.LayerNorm(width, EPS)
        self.rebuild = Unit(width, width, activation=nn.ReLU)  # pointwise, so it may run before the enlarging
        xavier(self.feed_forward)
        for layer in self.feed_forward:
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.bias, std=1e-6)

    def forward(self, tokens: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query = split_heads(self.query(self.query_norm(tokens)), HEADS)  # (B, heads, 4, C)
        with torch.autocast(tokens.device.type, enabled=False):
            similarity = standardised_products(query.to(tokens.dtype), key.to(tokens.dtype))  # (B, heads, C, T)
        attention = dropout(similarity.softmax(-1), self.training)  # Eq. 13
        attended = (value @ attention.transpose(-2, -1)).mean(1)  # the heads are averaged
        tokens = tokens + dropout(self.output(attended), self.training)
        tokens = self.output_norm(tokens + self.feed_forward(self.feed_forward_norm(tokens)))  # Eq. 14
        return self.rebuild(to_map(tokens, 2, 2))


def standardised_products(query: Tensor, key: Tensor) -> Tensor:
    """InstanceNorm(QᵀK / √T), but for its mean, which the softmax that follows ignores.

    The product has rank 4, so its moments come from 4×4 matrices instead of from passes over all its entries.
    """

    def second_moments(x: Tensor) -> Tensor:
        return x @ x.transpose(-2, -1) / x.shape[-1]

    query = query / math.sqrt(key.shape[-1])
    mean = (query.mean(-1) * key.mean(-1)).sum(-1)
    mean_square = (second_moments(query) * second_moments(key)).sum((-2, -1))
    variance = (mean_square - mean * mean).clamp(min=0)
    scaled_query = query * (variance + 1e-5).rsqrt()[..., None, None]
    return scaled_query.transpose(-2, -1) @ key


def max_pool_to_grid(x: Tensor, grid: int) -> Tensor:
    """(B, C, H, W) -> (B, C, grid, grid). Adaptive pooling does not export, so an awkward side is first enlarged."""
    channels_last = x.permute(0, 2, 3, 1)
    windows = [math.ceil(side / grid) for side in x.shape[2:]]
    for axis, side, window in zip((1, 2), x.shape[2:], windows):
        enlarged = window * grid
        if enlarged != side:  # by whole-number indices, because runtimes round a nearest-neighbour resize differently
            nearest = torch.arange(enlarged, device=x.device) * side // enlarged
            channels_last = channels_last.index_select(axis, nearest)
    return F.max_pool2d(channels_last.permute(0, 3, 1, 2), windows)


def cut_into_quadrants(x: Tensor) -> Tensor:
    """(B, C, 2h, 2h) -> (B, 4, h·h·C)."""
    _, channels, side, _ = x.shape
    half = side // 2
    cells = x.permute(0, 2, 3, 1).reshape(-1, 2, half, 2, half, channels)  # (B, up|down, row, left|right, column, C)
    return cells.transpose(2, 3).reshape(-1, 4, half * half * channels)


def dropout(x: Tensor, training: bool) -> Tensor:
    """As `F.dropout`, but an image loses the same entries however the batch is shared among ranks."""
    if not training:
        return x
    return x * (ranks.uniform(x.shape, x.device) >= DROPOUT) / (1 - DROPOUT)
