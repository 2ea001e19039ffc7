"""The two necks, each (C2, C3, C4, Y5) -> (O3, O4, O5): RT-DETR's PAN, and FF-MDE's MFFN."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common.layers import ParallelUnits, Unit, depthwise_unit, linear_unit
from ffmde import lohcs
from ffmde.atup import AtUP
from ffmde.lohcs import LOHCS, ShiftUp
from ffmde.transformer import WIDTH


class RepBlock(nn.Module):
    """Two maps (B, 256, H, W) -> one."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.enter, self.bypass = Unit(2 * WIDTH, hidden), Unit(2 * WIDTH, hidden)
        self.blocks = nn.Sequential(*(ParallelUnits(hidden, 3, 1) for _ in range(3)))
        self.leave = Unit(hidden, WIDTH) if hidden != WIDTH else nn.Identity()

    def forward(self, *maps: Tensor) -> Tensor:
        x = torch.cat(maps, 1)
        return self.leave(self.blocks(self.enter(x)) + self.bypass(x))


class PAN(nn.Module):
    width = WIDTH

    def __init__(self, widths: Sequence[int], atup: bool, hidden: int) -> None:
        super().__init__()
        self.lateral3, self.lateral4 = linear_unit(widths[1], WIDTH), linear_unit(widths[2], WIDTH)
        self.up5, self.up4 = (AtUP(WIDTH) if atup else nn.Upsample(scale_factor=2) for _ in range(2))
        self.down3, self.down4 = (Unit(WIDTH, WIDTH, 3, 2) for _ in range(2))
        self.y4, self.o3, self.o4, self.o5 = (RepBlock(hidden) for _ in range(4))
        self.after_y4 = Unit(WIDTH, WIDTH)

    def forward(self, c2: Tensor, c3: Tensor, c4: Tensor, y5: Tensor) -> list[Tensor]:
        y4 = self.after_y4(self.y4(self.up5(y5), self.lateral4(c4)))
        o3 = self.o3(self.up4(y4), self.lateral3(c3))
        o4 = self.o4(self.down3(o3), y4)
        return [o3, o4, self.o5(self.down4(o4), y5)]


class MFFN(nn.Module):
    """Our reading, and the least sure one: this graph is fitted to the paper's counts, not recovered from it."""

    width = lohcs.WIDTH

    def __init__(self, widths: Sequence[int], atup: bool) -> None:
        super().__init__()
        c = self.width
        self.from_c2 = Unit(widths[0], c, 3, 2)
        self.lateral3, self.lateral4, self.lateral5 = Unit(widths[1], c), Unit(widths[2], c), Unit(WIDTH, c)
        self.up5, self.up4 = (AtUP(c) if atup else ShiftUp(c) for _ in range(2))
        self.down_l3, self.down_l4, self.down_a3, self.down_a4, self.down_o3, self.down_o4 = (
            nn.Sequential(depthwise_unit(c, 3, 2, nn.Identity), Unit(c, c)) for _ in range(6)
        )
        self.a5, self.a4, self.a3 = LOHCS(5, inputs=2), LOHCS(4, inputs=3), LOHCS(3, inputs=3)
        self.o3, self.o4, self.o5 = LOHCS(3, inputs=2), LOHCS(4, inputs=4), LOHCS(5, inputs=3)

    def forward(self, c2: Tensor, c3: Tensor, c4: Tensor, y5: Tensor) -> list[Tensor]:
        l3, l4, l5 = self.lateral3(c3), self.lateral4(c4), self.lateral5(y5)
        a5 = self.a5(self.down_l4(l4), l5)
        v4 = self.up5(a5)
        a4 = self.a4(self.down_l3(l3), v4, l4)
        v3 = self.up4(a4)
        a3 = self.a3(self.from_c2(c2), v3, l3)
        o3 = self.o3(v3, a3)
        o4 = self.o4(self.down_o3(o3), self.down_a3(a3), a4, v4)
        return [o3, o4, self.o5(self.down_o4(o4), self.down_a4(a4), a5)]
