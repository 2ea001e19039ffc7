"""PPFS-YOLO: YOLOv12 with three FSF-FIM pairs in its neck (section 3.1 and Table 2 of the paper)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common.detector import Detector
from common.layers import Unit, upsample
from ppfs.blocks import a2c2f, c3k2
from ppfs.fim import FIM
from ppfs.fsf import FSF
from ppfs.head import Cells, Head


class Outputs(NamedTuple):
    cells: Cells
    physics: Tensor  # L_phy, summed over the FIMs


class Pair(nn.Module):
    """FSF, then FIM; either may be absent. Returns the features and L_phy."""

    def __init__(self, fsf: FSF | None = None, fim: FIM | None = None) -> None:
        super().__init__()
        self.fsf, self.fim = fsf, fim

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.fsf(x) if self.fsf else x
        return self.fim(x) if self.fim else (x, x.new_zeros((), dtype=torch.float32))


class Neck(nn.Module):
    """A top-down, then bottom-up feature pyramid: (C3, C4, C5) -> (P3, P4, P5) and L_phy."""

    def __init__(
        self, width: int, blocks: Sequence[nn.Module], pair: Callable[[int], Pair], down4: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.n4, self.p3, self.p4, self.p5 = blocks
        self.down3, self.down4 = Unit(4 * width, 4 * width, 3, 2), down4 or Unit(8 * width, 8 * width, 3, 2)
        self.pair_n4, self.pair_p3, self.pair_p4 = pair(8 * width), pair(4 * width), pair(8 * width)

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> tuple[list[Tensor], Tensor]:
        n4, physics_n4 = self.pair_n4(self.n4(torch.cat([upsample(c5), c4], 1)))  # layers 9-13
        p3, physics_p3 = self.pair_p3(self.p3(torch.cat([upsample(n4), c3], 1)))  # layers 14-18
        p4, physics_p4 = self.pair_p4(self.p4(torch.cat([self.down3(p3), n4], 1)))  # layers 19-23
        p5 = self.p5(torch.cat([self.down4(p4), c5], 1))  # layers 24-26
        return [p3, p4, p5], physics_n4 + physics_p3 + physics_p4


class YOLO(Detector):
    nms_iou: float | None = 0.7

    def __init__(self, backbone: Sequence[nn.Module], neck: Neck, head: Head) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = nn.ModuleList(backbone), neck, head

    def pyramid(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        maps = []
        for layer in self.backbone:
            maps.append(x := layer(x))
        return self.neck(maps[4], maps[6], maps[-1])

    def forward(self, images: Tensor) -> Outputs:
        levels, physics = self.pyramid(images)
        return Outputs(self.head(levels), physics)

    def decode(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        cells = outputs.cells
        return cells.boxes(cells.side_logits.float().softmax(-1)), cells.class_logits.float().sigmoid()

    def head_module(self) -> nn.Module:
        return self.head

    def class_layers(self) -> list[nn.Module]:
        heads = [module for module in self.children() if isinstance(module, Head)]
        return [branch.get_submodule("2") for head in heads for branch in head.class_branches]


def yolo12(w: int, num_classes: int, pair: Callable[[int], Pair]) -> YOLO:
    """`w` is the stem's width: 16 at scale n, 32 at scale s."""
    backbone = [
        Unit(3, w, 3, 2),
        Unit(w, 2 * w, 3, 2),
        c3k2(2 * w, 4 * w, 0.25),
        Unit(4 * w, 4 * w, 3, 2),
        c3k2(4 * w, 8 * w, 0.25),  # C3
        Unit(8 * w, 8 * w, 3, 2),
        a2c2f(8 * w, 8 * w, areas=4),  # C4
        Unit(8 * w, 16 * w, 3, 2),
        a2c2f(16 * w, 16 * w, areas=1),  # C5
    ]
    # Our reading: Table 2 prints the last block as A2C2f, but the paper's counts and weights need YOLOv12's C3k2.
    neck = [a2c2f(24 * w, 8 * w), a2c2f(16 * w, 4 * w), a2c2f(12 * w, 8 * w), c3k2(24 * w, 16 * w, 0.5, deep=True)]
    return YOLO(backbone, Neck(w, neck, pair), Head([4 * w, 8 * w, 16 * w], num_classes))
