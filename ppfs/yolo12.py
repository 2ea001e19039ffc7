"""YOLOv12's layers at each scale: Table 2 of the PPFS-YOLO paper, which prints the widths before they are scaled."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from torch import nn

from common.layers import Unit
from ppfs.blocks import a2c2f, a2c2f_with_attention, c3k2
from ppfs.head import Head
from ppfs.model import YOLO, Backbone


class Scale(NamedTuple):
    widths: tuple[int, int, int, int, int]  # channels at strides 2, 4, 8, 16 and 32
    depth: int  # how often a block repeats its inner part
    large: bool = False  # the larger scales also choose heavier forms of some blocks


def step_down(inputs: int, outputs: int) -> nn.Module:
    return Unit(inputs, outputs, 3, 2)


class YOLO12:
    """Makes the parts of the network. The other YOLOs, in `baselines.py`, override what they do differently."""

    detector: ClassVar[type[YOLO]] = YOLO
    SCALES: ClassVar[dict[str, Scale]] = {
        "n": Scale((16, 32, 64, 128, 256), depth=1),
        "s": Scale((32, 64, 128, 256, 512), depth=1),
        "m": Scale((64, 128, 256, 512, 512), depth=1, large=True),
        "l": Scale((64, 128, 256, 512, 512), depth=2, large=True),
    }

    def __init__(self, scale: str) -> None:
        self.scale = scale
        self.widths, self.depth, self.large = self.SCALES[scale]
        self.pyramid_widths = self.widths[2:]  # of P3, P4 and P5

    def backbone(self) -> Backbone:
        *_, width4, width5 = self.widths
        gated = self.scale == "l"
        to_c2, to_c3 = self.first_stages()
        to_c4 = [step_down(width4, width4), a2c2f_with_attention(width4, 2 * self.depth, areas=4, gated=gated)]
        to_c5 = [step_down(width4, width5), a2c2f_with_attention(width5, 2 * self.depth, areas=1, gated=gated)]
        return Backbone(to_c2, to_c3, to_c4, to_c5)

    def first_stages(self) -> tuple[list[nn.Module], list[nn.Module]]:
        width1, width2, width3, width4, _ = self.widths
        to_c2 = [
            step_down(3, width1),
            step_down(width1, width2),
            c3k2(width2, width3, self.depth, expansion=0.25, deep=self.large),
        ]
        to_c3 = [step_down(width3, width3), c3k2(width3, width4, self.depth, expansion=0.25, deep=self.large)]
        return to_c2, to_c3

    def neck_block(self, name: str, inputs: int, outputs: int) -> nn.Module:
        # Our reading: Table 2 prints the last block as A2C2f, but the paper's counts and weights need YOLOv12's C3k2.
        if name == "p5":
            return c3k2(inputs, outputs, self.depth, deep=True)
        return a2c2f(inputs, outputs, self.depth)

    def neck_down(self, level: int, channels: int) -> nn.Module:
        return step_down(channels, channels)

    def head(self, widths: Sequence[int], num_classes: int) -> Head:
        return Head(widths, num_classes)
