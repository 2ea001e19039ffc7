"""Frequency-Spatial Fusion: section 3.2, Eqs. 1-6 and Algorithm 1 of the PPFS-YOLO paper."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Unit, bias_of
from ppfs.fourier import irfft2, rfft2

MASK_SIZE = (40, 21)  # the half spectrum of a 40×40 map


class FSF(nn.Module):
    """(B, C, H, W) -> (B, C, H, W): a learned filter in the Fourier domain, gated against its input."""

    def __init__(self, channels: int, gate_bias: float = 1.0) -> None:
        super().__init__()
        self.mask = nn.Parameter(torch.ones(MASK_SIZE))  # M_f
        self.channel_scale = nn.Parameter(torch.ones(channels))  # S_c
        # Our reading: the paper gives the C/4 bottleneck, but not its BatchNorm and SiLU.
        self.squeeze = Unit(2 * channels, channels // 4)
        self.gate = nn.Conv2d(channels // 4, channels, 1)
        nn.init.constant_(bias_of(self.gate), gate_bias)  # Eq. 6

    def forward(self, spatial: Tensor) -> Tensor:
        height, width = spatial.shape[-2:]
        mask = self.mask_for(height, width).to(spatial.dtype)
        channel_scale = self.channel_scale.to(spatial.dtype)[:, None, None]
        # Our reading: scaling the amplitude and keeping the phase is the same as scaling the complex spectrum.
        frequency = channel_scale * irfft2(mask * rfft2(spatial), width)  # Eqs. 1-3
        alpha = self.gate(self.squeeze(torch.cat([spatial, frequency], 1))).sigmoid()  # Eq. 4
        return torch.lerp(frequency, spatial, alpha.to(spatial.dtype))  # Eq. 5: α · spatial + (1 - α) · frequency

    def mask_for(self, height: int, width: int) -> Tensor:
        """Interp(M_f). Our reading: it covers the unshifted half spectrum, (H, W/2 + 1)."""
        return F.interpolate(self.mask[None, None], (height, width // 2 + 1), mode="bilinear")[0, 0]
