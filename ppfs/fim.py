"""The edge-guided auxiliary supervision module (FIM): section 3.3, Eqs. 8-13 and Algorithm 2 of the PPFS-YOLO paper."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Unit, constant, depthwise_unit

EdgePrior = Callable[[Tensor], Tensor]  # F -> P


class FIM(nn.Module):
    """(B, C, H, W) -> the refined map F′ of the same shape, and L_phy (zero outside training)."""

    def __init__(
        self, channels: int, gamma: float = 0.1, dense_predictor: bool = False, prior: EdgePrior | None = None
    ) -> None:
        super().__init__()
        self.edge_prior = prior or edge_prior
        if dense_predictor:  # Our reading of Tables 8 and 9, whose parameter counts Eq. 10 does not reach.
            self.predictor = nn.Sequential(Unit(channels, channels // 4, 3), nn.Conv2d(channels // 4, channels, 1))
        else:
            self.predictor = separable(channels)
        self.refine = nn.Sequential(separable(channels), separable(channels))
        self.gamma = nn.Parameter(torch.tensor(gamma))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        edges = self.predictor(features).sigmoid()  # Q, Eq. 10; as in Algorithm 2, its input is not detached
        residual = self.refine(edges * features)
        refined = torch.addcmul(features, self.gamma.to(edges.dtype), residual)  # Eq. 13: F + γ · residual
        if not self.training:
            return refined, self.gamma.new_zeros(())
        prior = self.edge_prior(features.detach())  # P
        return refined, (edges - prior).abs().mean(dtype=self.gamma.dtype)  # Eq. 11


def separable(channels: int) -> nn.Sequential:
    """PW(SiLU(BN(DW(·))))."""
    return nn.Sequential(depthwise_unit(channels, 3), nn.Conv2d(channels, channels, 1))


def edge_prior(features: Tensor) -> Tensor:
    """P, Eqs. 8-9. As printed it is the sigmoid of a magnitude, so it lies in [0.5, 1]."""
    channels = features.shape[1]
    kernels = sobel_kernels(channels, features.device, features.dtype)
    along_x, along_y = (F.conv2d(features, kernel, padding=1, groups=channels) for kernel in kernels)  # Eq. 8
    return (along_x * along_x + along_y * along_y + 1e-6).sqrt().sigmoid()  # Eq. 9


@constant
def sobel_kernels(channels: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """K_x and K_y, (C, 1, 3, 3) each. Our reading: unnormalised, with zero padding."""
    slope = torch.arange(-1, 2, device=device, dtype=dtype)
    kernel = torch.outer(2 - slope.abs(), slope)
    return kernel.repeat(channels, 1, 1, 1), kernel.T.repeat(channels, 1, 1, 1)
