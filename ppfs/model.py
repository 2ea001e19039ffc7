"""PPFS-YOLO: a backbone, a neck with three FSF-FIM pairs, and a head (section 3.1 of the paper).

What the blocks are, and how wide, is in `yolo12.py`.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from common.backbones import pyramid_of
from common.detector import Detector, NeckBlock
from common.layers import upsample
from ppfs.fim import FIM
from ppfs.fsf import FSF
from ppfs.head import Cells, Head, opposite_cells


class Outputs(NamedTuple):
    cells: Cells
    physics: Tensor  # L_phy, summed over the FIMs


class Backbone(nn.ModuleList):
    """Images -> the output of each stage. The layers are numbered straight through, as in Table 2."""

    def __init__(self, *stages: Sequence[nn.Module]) -> None:
        super().__init__(chain(*stages))
        self.stage_ends = list(accumulate(len(stage) for stage in stages))

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for count, layer in enumerate(self, 1):
            x = layer(x)
            if count in self.stage_ends:
                maps.append(x)
        return maps


class Pair(nn.Module):
    """FSF, then FIM; either may be absent. Returns the features and L_phy."""

    def __init__(self, fsf: FSF | None = None, fim: FIM | None = None) -> None:
        super().__init__()
        self.fsf = fsf
        self.fim = fim

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.fsf:
            x = self.fsf(x)
        if self.fim:
            return self.fim(x)
        return x, x.new_zeros((), dtype=torch.float32)


class Neck(nn.Module):
    """A top-down, then bottom-up feature pyramid: (C3, C4, C5) -> (P3, P4, P5) and L_phy."""

    def __init__(
        self,
        inputs: Sequence[int],
        outputs: Sequence[int],
        block: NeckBlock,
        down: Callable[[int, int], nn.Module],
        pair: Callable[[int], Pair],
    ) -> None:
        """`inputs` and `outputs` are the levels' channels. `down(level, channels)` halves a map of that level."""
        super().__init__()
        c3, c4, c5 = inputs
        p3, p4, p5 = outputs
        self.n4 = block("n4", c5 + c4, p4)
        self.p3 = block("p3", p4 + c3, p3)
        self.p4 = block("p4", p3 + p4, p4)
        self.p5 = block("p5", p4 + c5, p5)
        self.down3 = down(3, p3)
        self.down4 = down(4, p4)
        self.pair_n4 = pair(p4)
        self.pair_p3 = pair(p3)
        self.pair_p4 = pair(p4)

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> tuple[list[Tensor], Tensor]:
        n4 = self.n4(torch.cat([upsample(c5), c4], 1))  # Table 2, layers 9-11
        n4, physics_n4 = self.pair_n4(n4)  # 12-13
        p3 = self.p3(torch.cat([upsample(n4), c3], 1))  # 14-16
        p3, physics_p3 = self.pair_p3(p3)  # 17-18
        p4 = self.p4(torch.cat([self.down3(p3), n4], 1))  # 19-21
        p4, physics_p4 = self.pair_p4(p4)  # 22-23
        p5 = self.p5(torch.cat([self.down4(p4), c5], 1))  # 24-26
        return [p3, p4, p5], physics_n4 + physics_p3 + physics_p4


class YOLO(Detector):
    nms_iou: float | None = 0.7

    def __init__(self, backbone: nn.Module, neck: Neck, head: Head, fine_level: nn.Module | None = None) -> None:
        """`fine_level` is not the paper's: it takes the top-down path one step further, to P2."""
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.fine_level = fine_level
        self.head = head

    def forward(self, images: Tensor) -> Outputs:
        levels, physics = self.pyramid(images)
        return Outputs(self.head(levels), physics)

    def pyramid(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        *finer, c3, c4, c5 = pyramid_of(self.backbone, images)
        levels, physics = self.neck(c3, c4, c5)
        if self.fine_level is not None:
            levels.append(self.fine_level(torch.cat([upsample(levels[0]), finer[-1]], 1)))
        return levels, physics

    def decode(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        cells = outputs.cells
        boxes = cells.boxes(cells.side_logits.float().softmax(-1))
        return boxes, cells.class_logits.float().sigmoid()

    def opposite_candidates(self, size: tuple[int, int], device: torch.device) -> Tensor:
        return opposite_cells(*size, self.head.strides, device)

    def head_module(self) -> nn.Module:
        return self.head

    def heads(self) -> list[Head]:
        return [module for module in self.children() if isinstance(module, Head)]

    def precise_modules(self) -> list[nn.Module]:
        return [layer for head in self.heads() for layer in head.box_outputs() + head.class_outputs()]

    def class_layers(self) -> list[nn.Module]:
        return [layer for head in self.heads() for layer in head.class_outputs()]
