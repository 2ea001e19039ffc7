"""MSDC as it is deployed: one depthwise convolution for its three, and one look-up for its four rolls.

The rolls wrap round the map's edge, so they cannot move into the kernels.
"""

import copy
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from common.layers import FoldedUnit, bias_of, centred, constant, to_map, to_tokens

DIRECTIONS = 4
Shift = Callable[[Tensor], Tensor]


def can_merge(units: Sequence[nn.Module]) -> bool:
    """Not if a user has put in layers of another kind or shape, whose channels we could not reorder."""
    widen, *scales, narrow = units
    return (
        _is_plain(widen, nn.SiLU, depthwise=False)
        and all(_is_plain(unit, nn.SiLU, depthwise=True) for unit in scales)
        and _is_plain(narrow, nn.Identity, depthwise=False)
    )


def _is_plain(unit: nn.Module, activation: type[nn.Module], depthwise: bool) -> bool:
    if not (isinstance(unit, FoldedUnit) and type(unit.conv) is nn.Conv2d and type(unit.activation) is activation):
        return False
    conv = unit.conv
    side = conv.kernel_size[0]
    keeps_its_place = conv.kernel_size == (side, side) and conv.padding == (side // 2,) * 2 and side % 2 == 1
    is_dense = conv.stride == conv.dilation == (1, 1) and conv.padding_mode == "zeros"
    is_grouped_so = conv.groups == conv.in_channels == conv.out_channels if depthwise else conv.groups == 1
    return keeps_its_place and is_dense and is_grouped_so


class MergedMSDC(nn.Module):
    """The wide channels are sorted by the direction of their shift, so that each quarter of a pixel moves as one."""

    def __init__(self, units: Sequence[nn.Module], shift: Shift) -> None:
        super().__init__()
        widen, *scales, narrow = cast(Sequence[FoldedUnit], copy.deepcopy(units))  # other blocks may share them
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
