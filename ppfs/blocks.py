"""YOLOv12's building blocks. All map (B, C, H, W) to (B, C′, H, W)."""

import torch
from torch import Tensor, nn

from common.layers import Aggregate, Unit, attend, depthwise_unit, linear_unit, to_map, to_tokens


class Bottleneck(nn.Module):
    def __init__(self, channels: int, hidden: int, residual: bool = True) -> None:
        super().__init__()
        self.first, self.second = Unit(channels, hidden, 3), Unit(hidden, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x))
        return x + y if self.residual else y


class C3k(nn.Module):
    """Half of the channels pass two bottlenecks; the other half go round them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.enter, self.bypass = Unit(channels, half), Unit(channels, half)
        self.blocks = nn.Sequential(Bottleneck(half, half), Bottleneck(half, half))
        self.merge = Unit(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.blocks(self.enter(x)), self.bypass(x)], 1))


def c3k2(inputs: int, outputs: int, expansion: float, deep: bool = False) -> Aggregate:
    hidden = int(outputs * expansion)
    return Aggregate(inputs, outputs, hidden, [C3k(hidden) if deep else Bottleneck(hidden, hidden // 2)], split=True)


def a2c2f(inputs: int, outputs: int, areas: int | None = None) -> Aggregate:
    """With `areas`, the backbone's form of four attention blocks; without, the neck's form of one C3k."""
    hidden = outputs // 2
    if areas is None:
        return Aggregate(inputs, outputs, hidden, [C3k(hidden)], split=False)
    pairs = [nn.Sequential(*(area_attention_block(hidden, areas) for _ in range(2))) for _ in range(2)]
    return Aggregate(inputs, outputs, hidden, pairs, split=False)


class AreaAttention(nn.Module):
    """Self-attention inside each of `areas` equal runs of the row-major tokens, plus a convolution for position."""

    def __init__(self, channels: int, areas: int, value_width: int = 32, position_kernel: int = 7) -> None:
        super().__init__()
        self.areas, self.heads = areas, channels // value_width
        self.widths = [32, 32, value_width]  # of a head's query, key and value
        self.qkv = linear_unit(channels, self.heads * sum(self.widths))
        self.position = depthwise_unit(channels, position_kernel, activation=nn.Identity)
        self.project = linear_unit(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        runs = to_tokens(self.qkv(x)).reshape(-1, height * width // self.areas, self.heads, sum(self.widths))
        query, key, value = runs.transpose(1, 2).split(self.widths, -1)  # (B·areas, heads, tokens, width)

        def as_map(heads: Tensor) -> Tensor:
            return to_map(heads.transpose(1, 2).contiguous().view(-1, height * width, channels), height, width)

        return self.project(as_map(attend(query, key, value)) + self.position(as_map(value)))


class AttentionBlock(nn.Module):
    def __init__(self, channels: int, attention: AreaAttention) -> None:
        super().__init__()
        self.attention = attention
        self.mlp = nn.Sequential(Unit(channels, 2 * channels), linear_unit(2 * channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


def area_attention_block(channels: int, areas: int) -> AttentionBlock:
    block = AttentionBlock(channels, AreaAttention(channels, areas))
    for module in block.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.trunc_normal_(module.weight, std=0.02)
    return block
