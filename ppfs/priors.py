"""Starting the head from the data's own box sizes and class frequencies. Neither paper does this.

A new head's side distributions are flat, so all its first boxes are 15 cells wide, whatever the defects' size.
"""

import torch

from common.data.source import ImageSource
from ppfs.head import BINS, STRIDES, Head

POSITIVES_A_BOX = 3.0  # about the sum of a box's class targets, once it is found


def set_priors(head: Head, source: ImageSource, size: tuple[int, int]) -> None:
    rows = torch.from_numpy(source.rows).float()
    fitted = torch.from_numpy(source.fitted).repeat_interleave(torch.from_numpy(source.row_starts).diff(), 0)
    half_sides = (rows[:, 2:4] - rows[:, :2]) * fitted.flip(1) / 2
    cells = sum(size[0] * size[1] / stride**2 for stride in STRIDES)
    with torch.no_grad():
        for stride, boxes, classes in zip(STRIDES, head.box_branches, head.class_branches):
            distances = (half_sides / stride).clamp(max=BINS - 1)
            histogram = (1 - (distances[..., None] - torch.arange(BINS)).abs()).relu().mean(0)  # (x | y, BINS)
            boxes.get_parameter("2.bias").copy_((histogram + 0.003).log().repeat(2, 1).flatten())
            bias = classes.get_parameter("2.bias")
            per_image = rows[:, 4].long().bincount(minlength=len(bias)).clamp(min=1) / len(source)
            bias.copy_((POSITIVES_A_BOX * per_image / cells).logit(1e-6))
