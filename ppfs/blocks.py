"""YOLOv12's building blocks. All map (B, C, H, W) to (B, C′, H, W)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common.layers import Aggregate, Unit, attend, depthwise_unit, linear_unit, to_map, to_tokens


class Bottleneck(nn.Module):
    def __init__(self, channels: int, hidden: int, residual: bool = True) -> None:
        super().__init__()
        self.first = Unit(channels, hidden, 3)
        self.second = Unit(hidden, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return x + y if self.residual else y


class C3k(nn.Module):
    """Half of the channels pass two bottlenecks; the other half go round them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.enter = Unit(channels, half)
        self.bypass = Unit(channels, half)
        self.blocks = nn.Sequential(Bottleneck(half, half), Bottleneck(half, half))
        self.merge = Unit(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.blocks(self.enter(x)), self.bypass(x)], 1))


def c3k2(inputs: int, outputs: int, depth: int, expansion: float = 0.5, deep: bool = False) -> Aggregate:
    hidden = int(outputs * expansion)
    blocks = [C3k(hidden) if deep else Bottleneck(hidden, hidden // 2) for _ in range(depth)]
    return Aggregate(inputs, outputs, hidden, blocks, split=True)


def a2c2f(inputs: int, outputs: int, depth: int) -> Aggregate:
    """The neck's form, which has no attention."""
    hidden = outputs // 2
    return Aggregate(inputs, outputs, hidden, [C3k(hidden) for _ in range(depth)], split=False)


def a2c2f_with_attention(channels: int, depth: int, areas: int, gated: bool) -> Aggregate:
    """The backbone's form: `depth` pairs of attention blocks. Scale l is `gated`, and has narrower MLPs."""
    hidden = channels // 2

    def block() -> AttentionBlock:
        attention = AreaAttention(hidden, areas, heads=hidden // 32)
        return _with_small_weights(AttentionBlock(hidden, attention, mlp_ratio=1.2 if gated else 2))

    pairs = [nn.Sequential(block(), block()) for _ in range(depth)]
    if gated:
        return GatedAggregate(channels, hidden, pairs)
    return Aggregate(channels, channels, hidden, pairs, split=False)


class GatedAggregate(Aggregate):
    """x + γ · Aggregate(x), with a small γ for each channel."""

    def __init__(self, channels: int, hidden: int, blocks: Sequence[nn.Module]) -> None:
        super().__init__(channels, channels, hidden, blocks, split=False)
        self.gamma = nn.Parameter(torch.full((channels,), 0.01))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gamma.to(x.dtype)[:, None, None] * super().forward(x)


class AreaAttention(nn.Module):
    """Self-attention inside each of `areas` equal runs of the row-major tokens, plus a convolution for position."""

    def __init__(self, channels: int, areas: int, heads: int, key_width: int = 32, position_kernel: int = 7) -> None:
        super().__init__()
        self.areas = areas
        self.heads = heads
        self.widths = [key_width, key_width, channels // heads]  # of a head's query, key and value
        self.qkv = linear_unit(channels, heads * sum(self.widths))
        self.position = depthwise_unit(channels, position_kernel, activation=nn.Identity)
        self.project = linear_unit(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        runs = to_tokens(self.qkv(x)).reshape(-1, height * width // self.areas, self.heads, sum(self.widths))
        query, key, value = runs.transpose(1, 2).split(self.widths, -1)  # (B·areas, heads, tokens, width)

        def as_map(heads: Tensor) -> Tensor:
            tokens = heads.transpose(1, 2).contiguous().view(-1, height * width, channels)
            return to_map(tokens, height, width)

        attended = as_map(attend(query, key, value))
        return self.project(attended + self.position(as_map(value)))


class AttentionBlock(nn.Module):
    def __init__(self, channels: int, attention: AreaAttention, mlp_ratio: float = 2) -> None:
        super().__init__()
        hidden = int(channels * mlp_ratio)
        self.attention = attention
        self.mlp = nn.Sequential(Unit(channels, hidden), linear_unit(hidden, channels))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


def _with_small_weights(block: AttentionBlock) -> AttentionBlock:
    for module in block.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.trunc_normal_(module.weight, std=0.02)
    return block
