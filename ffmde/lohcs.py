"""LOHCS, the node of the MFFN neck: weighted fusion, multi-scale depthwise convolution (MSDC) and shift (Eqs. 6-10)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common.layers import Aggregate, Mergeable, Unit, depthwise_unit, linear_unit
from ffmde.merged_msdc import MergedMSDC, can_merge

WIDTH = 192
KERNELS = {3: (1, 3, 5), 4: (3, 5, 7), 5: (5, 7, 9)}  # by level: our reading of the paper's "kernel selection"
SHIFTS = ((1, 1), (-1, 1), (1, 2), (-1, 2))  # (steps, axis of (B, H, W, C)): down, up, right, left


def shift(x: Tensor, parts: int = 1) -> Tensor:
    """Eqs. 6-10: roll the four quarters of the channels by one pixel in four directions, within each of `parts`."""
    quarters = x.permute(0, 2, 3, 1).unflatten(-1, (parts, 4, -1)).unbind(-2)
    rolled = [quarter.roll(steps, axis) for quarter, (steps, axis) in zip(quarters, SHIFTS)]
    return torch.cat(rolled, -1).flatten(-2).permute(0, 3, 1, 2)


class MSDC(Mergeable):
    """(B, C, H, W) -> the same: widen, give each third its own kernel size, shift, narrow again.

    The paper shuffles the thirds together before the shift. Shifting within each third moves the same channels the
    same way, and their order means nothing to the learned 1×1 that follows, so the shuffle's copy is saved.
    """

    def __init__(self, channels: int, kernels: Sequence[int]) -> None:
        super().__init__()
        self.widen = Unit(channels, 2 * channels)
        self.scales = nn.ModuleList(depthwise_unit(2 * channels // len(kernels), kernel) for kernel in kernels)
        self.narrow = linear_unit(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.widen(x).chunk(len(self.scales), 1)
        scaled = torch.cat([unit(part) for unit, part in zip(self.scales, parts)], 1)
        return x + self.narrow(shift(scaled, len(self.scales)))

    def merged(self) -> nn.Module:
        units = [self.widen, *self.scales, self.narrow]
        return MergedMSDC(units, shift) if type(self) is MSDC and can_merge(units) else self


def msdc_blocks(level: int, inputs: int, outputs: int) -> Aggregate:
    """What a node does with its fused inputs: three MSDC blocks in a row, on half of the channels."""
    hidden = outputs // 2
    return Aggregate(inputs, outputs, hidden, [MSDC(hidden, KERNELS[level]) for _ in range(3)], split=True)


class LOHCS(nn.Module):
    """Several maps (B, 192, H, W) -> one. They are fused by BiFPN's normalised weights, and then pass `body`."""

    def __init__(self, body: nn.Module, inputs: int) -> None:
        super().__init__()
        self.fusion = nn.Parameter(torch.ones(inputs))
        self.body = body

    def forward(self, *maps: Tensor) -> Tensor:
        weights = self.fusion.relu()
        shares = weights / (weights.sum() + 1e-4)
        first, *others = (share * x for share, x in zip(shares, maps))
        return self.body(sum(others, start=first))


class ShiftUp(nn.Sequential):
    """The neck's own ×2 up-sampler, which AtUP replaces."""

    def __init__(self, channels: int) -> None:
        super().__init__(
            nn.Upsample(scale_factor=2), depthwise_unit(channels, 3), Shift(), nn.Conv2d(channels, channels, 1)
        )


class Shift(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return shift(x)
