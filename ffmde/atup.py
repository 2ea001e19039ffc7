"""AtUP, Eqs. 15-17 of the FF-MDE paper: a learned and an interpolating up-sampler under one channel gate."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Foldable, FoldedUnit, Unit, batch_norm, norm_as_affine


class AtUP(nn.Module):
    """(B, C, H, W) -> (B, C, 2H, 2W)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = nn.Conv2d(channels, channels, 1)  # our reading: the counts leave no room for a bottleneck
        self.learned = TransposedUnit(channels, channels // 2)
        self.interpolated = BilinearUnit(channels, channels // 2)
        self.merge = Unit(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        gate = F.hardsigmoid(self.gate(x.mean((2, 3), keepdim=True)))  # Eqs. 15-16
        enlarged = torch.cat([self.learned(x), self.interpolated(x)], 1)
        return self.merge(enlarged * gate)  # Eq. 17


class TransposedUnit(Foldable):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(inputs, outputs, 2, 2, bias=False)
        self.norm = batch_norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.norm(self.conv(x)))

    def folded(self) -> nn.Module:
        scale, shift = norm_as_affine(self.norm)  # a transposed kernel is (inputs, outputs, k, k)
        return FoldedUnit(self.conv, self.conv.weight * scale[:, None, None], shift, nn.SiLU())


class BilinearUnit(Unit):
    """A 1×1 unit on the bilinearly doubled map. The convolution commutes with the doubling, so it goes first."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.enlarge = nn.Upsample(scale_factor=2, mode="bilinear")

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.enlarge(self.conv(x))))

    def folded(self) -> nn.Module:
        return FoldedUnit(self.conv, *self.kernel_and_bias(), nn.Sequential(self.enlarge, self.activation))
