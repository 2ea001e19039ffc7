"""PPFS-YOLO's future work (section 5.5): a second-order prior. Eq. 9 takes the Hessian's norm for the gradient's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ppfs.experiment import PPFSExperiment
from ppfs.fim import EdgePrior


def curvature_prior(features: Tensor) -> Tensor:
    """(B, C, H, W) -> P of the same shape, by Sobel's kernels of the second order."""
    channels = features.shape[1]
    slope = torch.arange(-1, 2, device=features.device, dtype=features.dtype)
    smooth = 2 - slope.abs()  # 1, 2, 1
    bend = 3 * slope.abs() - 2  # 1, -2, 1
    kernels = torch.outer(smooth, bend), torch.outer(slope, slope), torch.outer(bend, smooth)
    xx, xy, yy = (F.conv2d(features, k.repeat(channels, 1, 1, 1), padding=1, groups=channels) for k in kernels)
    return (xx**2 + 2 * xy**2 + yy**2 + 1e-6).sqrt().sigmoid()


class Curvature(PPFSExperiment):
    def build_edge_prior(self) -> EdgePrior:
        return curvature_prior


experiment = Curvature()
