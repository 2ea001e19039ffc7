"""MSDC as it is deployed: one depthwise convolution for its three, and one look-up for its four rolls.

The rolls wrap round the map's edge, so they cannot move into the kernels.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from common.layers import FoldedUnit, bias_of, centred, constant, to_map, to_tokens

DIRECTIONS = 4
Shift = Callable[[Tensor], Tensor]


def can_merge(units: Sequence[nn.Module]) -> bool:
    """Not if a user has put in layers or activations of their own, whose channels we could not reorder."""
    activations = [type(unit.activation) if isinstance(unit, FoldedUnit) else None for unit in units]
    return activations == [nn.SiLU] * (len(units) - 1) + [nn.Identity]


class MergedMSDC(nn.Module):
    """The wide channels are sorted by the direction of their shift, so that each quarter of a pixel moves as one."""

    def __init__(self, units: Sequence[nn.Module], shift: Shift) -> None:
        super().__init__()
        widen, *scales, narrow = cast(Sequence[FoldedUnit], units)
        side = max(unit.conv.kernel_size[0] for unit in scales)
        kernels = torch.cat([centred(unit.conv.weight, side) for unit in scales])
        biases = torch.cat([bias_of(unit.conv) for unit in scales])
        wide = len(kernels)
        order = torch.arange(wide, device=kernels.device).view(len(scales), DIRECTIONS, -1).transpose(0, 1).flatten()
        depthwise = nn.Conv2d(wide, wide, side, padding=side // 2, groups=wide, device="meta")

        self.widen = FoldedUnit(widen.conv, widen.conv.weight[order], bias_of(widen.conv)[order], widen.activation)
        self.scales = FoldedUnit(depthwise, kernels[order], biases[order], scales[0].activation)
        self.narrow = FoldedUnit(narrow.conv, narrow.conv.weight[:, order], bias_of(narrow.conv), narrow.activation)
        self.shift = shift

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        scaled = to_tokens(self.scales(self.widen(x)))
        wide = scaled.shape[-1]
        quarters = scaled.reshape(-1, height * width * DIRECTIONS, wide // DIRECTIONS)
        shifted = quarters.index_select(1, origins(self.shift, height, width, x.device))
        return x + self.narrow(to_map(shifted.view(-1, height * width, wide), height, width))


@constant
def origins(shift: Shift, height: int, width: int, device: torch.device) -> Tensor:
    """Where each quarter of each pixel comes from: the shift, applied to their numbers."""
    numbers = torch.arange(height * width * DIRECTIONS, device=device).view(1, height * width, DIRECTIONS)
    return to_tokens(shift(to_map(numbers, height, width))).flatten()
