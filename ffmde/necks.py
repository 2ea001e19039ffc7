"""The two necks, each (..., C3, C4, Y5) -> (O3, O4, O5): RT-DETR's PAN, and FF-MDE's MFFN."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common.detector import NeckBlock
from common.layers import ParallelUnits, Unit, depthwise_unit, linear_unit
from ffmde import lohcs
from ffmde.atup import AtUP
from ffmde.lohcs import LOHCS, ShiftUp
from ffmde.transformer import WIDTH


class RepBlock(nn.Module):
    """The PAN's block: (B, inputs, H, W) -> (B, outputs, H, W)."""

    def __init__(self, inputs: int, outputs: int, hidden: int) -> None:
        super().__init__()
        self.enter = Unit(inputs, hidden)
        self.bypass = Unit(inputs, hidden)
        self.blocks = nn.Sequential(*(ParallelUnits(hidden, 3, 1) for _ in range(3)))
        self.leave = Unit(hidden, outputs) if hidden != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(self.blocks(self.enter(x)) + self.bypass(x))


class PAN(nn.Module):
    width = WIDTH
    levels = 3  # of the backbone's, that it reads

    def __init__(self, widths: Sequence[int], atup: bool, block: NeckBlock) -> None:
        super().__init__()
        c3, c4, _ = widths
        self.lateral3 = linear_unit(c3, WIDTH)
        self.lateral4 = linear_unit(c4, WIDTH)
        self.up5 = AtUP(WIDTH) if atup else nn.Upsample(scale_factor=2)
        self.up4 = AtUP(WIDTH) if atup else nn.Upsample(scale_factor=2)
        self.down3 = Unit(WIDTH, WIDTH, 3, 2)
        self.down4 = Unit(WIDTH, WIDTH, 3, 2)
        self.y4 = block("y4", 2 * WIDTH, WIDTH)
        self.o3 = block("o3", 2 * WIDTH, WIDTH)
        self.o4 = block("o4", 2 * WIDTH, WIDTH)
        self.o5 = block("o5", 2 * WIDTH, WIDTH)
        self.after_y4 = Unit(WIDTH, WIDTH)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        *_, c3, c4, y5 = maps
        y4 = self.after_y4(self.y4(torch.cat([self.up5(y5), self.lateral4(c4)], 1)))
        o3 = self.o3(torch.cat([self.up4(y4), self.lateral3(c3)], 1))
        o4 = self.o4(torch.cat([self.down3(o3), y4], 1))
        o5 = self.o5(torch.cat([self.down4(o4), y5], 1))
        return [o3, o4, o5]


class MFFN(nn.Module):
    """Our reading, and the least sure one: this graph is fitted to the paper's counts, not recovered from it."""

    width = lohcs.WIDTH
    levels = 4

    def __init__(self, widths: Sequence[int], atup: bool, block: NeckBlock) -> None:
        super().__init__()
        c2, c3, c4, _ = widths
        width = self.width

        def down() -> nn.Module:
            return nn.Sequential(depthwise_unit(width, 3, 2, nn.Identity), Unit(width, width))

        self.from_c2 = Unit(c2, width, 3, 2)
        self.lateral3 = Unit(c3, width)
        self.lateral4 = Unit(c4, width)
        self.lateral5 = Unit(WIDTH, width)
        self.up5 = AtUP(width) if atup else ShiftUp(width)
        self.up4 = AtUP(width) if atup else ShiftUp(width)
        self.down_l3 = down()
        self.down_l4 = down()
        self.down_a3 = down()
        self.down_a4 = down()
        self.down_o3 = down()
        self.down_o4 = down()
        self.a5 = LOHCS(block("a5", width, width), inputs=2)
        self.a4 = LOHCS(block("a4", width, width), inputs=3)
        self.a3 = LOHCS(block("a3", width, width), inputs=3)
        self.o3 = LOHCS(block("o3", width, width), inputs=2)
        self.o4 = LOHCS(block("o4", width, width), inputs=4)
        self.o5 = LOHCS(block("o5", width, width), inputs=3)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        *_, c2, c3, c4, y5 = maps
        l3 = self.lateral3(c3)
        l4 = self.lateral4(c4)
        l5 = self.lateral5(y5)

        a5 = self.a5(self.down_l4(l4), l5)  # top-down
        v4 = self.up5(a5)
        a4 = self.a4(self.down_l3(l3), v4, l4)
        v3 = self.up4(a4)
        a3 = self.a3(self.from_c2(c2), v3, l3)

        o3 = self.o3(v3, a3)  # bottom-up
        o4 = self.o4(self.down_o3(o3), self.down_a3(a3), a4, v4)
        o5 = self.o5(self.down_o4(o4), self.down_a4(a4), a5)
        return [o3, o4, o5]
