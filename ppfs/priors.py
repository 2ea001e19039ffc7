"""Starting the head from the data's own box sizes and class frequencies. Neither paper does this.

A new head's side distributions are flat, so all its first boxes are 15 cells wide, whatever the defects' size.
"""

import torch

from common.detector import BoxCensus
from common.layers import bias_of
from ppfs.head import BINS, Head

POSITIVES_A_BOX = 3.0  # about the sum of a box's class targets, once it is found
SMOOTHING = 0.003  # so that no bin starts out impossible


@torch.no_grad()
def set_priors(head: Head, census: BoxCensus, size: tuple[int, int]) -> None:
    for stride, layer in zip(head.strides, head.box_outputs()):
        distances = (census.sides / 2 / stride).clamp(max=BINS - 1)
        nearness_to_bins = (1 - (distances[..., None] - torch.arange(BINS)).abs()).relu()
        histogram = nearness_to_bins.mean(0)  # (x | y, BINS), which serves left and top, then right and bottom
        bias_of(layer).copy_((histogram + SMOOTHING).log().repeat(2, 1).flatten())

    cells = sum(size[0] * size[1] / stride**2 for stride in head.strides)
    for layer in head.class_outputs():
        bias = bias_of(layer)
        boxes_an_image = census.labels.bincount(minlength=len(bias)).clamp(min=1) / census.images
        bias.copy_((POSITIVES_A_BOX * boxes_an_image / cells).logit(1e-6))
