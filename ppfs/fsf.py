"""Frequency-Spatial Fusion: section 3.2, Eqs. 1-5 and Algorithm 1 of the PPFS-YOLO paper."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Unit, constant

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
        assert self.gate.bias is not None
        nn.init.constant_(self.gate.bias, gate_bias)  # Eq. 6

    def mask_for(self, height: int, width: int) -> Tensor:
        """Interp(M_f). Our reading: it covers the unshifted half spectrum, (H, W/2 + 1)."""
        return F.interpolate(self.mask[None, None], (height, width // 2 + 1), mode="bilinear")[0, 0]

    def forward(self, spatial: Tensor) -> Tensor:
        filtered = filter_spectrum(spatial, self.mask_for(*spatial.shape[-2:]))  # Eqs. 1-3 ...
        frequency = filtered * self.channel_scale.to(filtered.dtype)[:, None, None]  # ... S_c commutes with them
        alpha = self.gate(self.squeeze(torch.cat([spatial, frequency], 1))).sigmoid()  # Eq. 4
        return torch.lerp(frequency, spatial.to(frequency.dtype), alpha)  # Eq. 5


def filter_spectrum(x: Tensor, mask: Tensor) -> Tensor:
    """irfft2(mask · rfft2(x)) for x (B, C, H, W) and a real mask (H, W/2 + 1).

    Scaling the amplitude and keeping the phase (Eq. 2) is the same as scaling the complex spectrum. The transforms
    are real matrix products, which unlike FFTs run in half precision at any size and export to ONNX.
    """
    _, channels, height, width = x.shape
    columns = width // 2 + 1
    along_rows, along_columns, back_along_rows = fourier_tables(height, width, x.device, x.dtype)

    def apply(table: Tensor, batch: Tensor) -> Tensor:
        return torch.bmm(table.expand(batch.shape[0], -1, -1), batch)

    rows = apply(along_rows, x.permute(0, 2, 3, 1).reshape(-1, width, channels))  # (B·H, re|im · columns, C)
    spectrum = apply(along_columns, rows.view(-1, 2 * height, columns * channels))  # (B, H · re|im, columns · C)
    masked = spectrum.view(-1, height, 2, columns, channels) * mask.to(spectrum.dtype)[:, None, :, None]
    rows = apply(along_columns.T, masked.view(-1, 2 * height, columns * channels))
    pixels = apply(back_along_rows, rows.view(-1, 2 * columns, channels))
    return pixels.view(-1, height, width, channels).permute(0, 3, 1, 2)


@constant
def fourier_tables(height: int, width: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Orthonormal transforms as real matrices: real to half spectrum (2·columns, W); complex to complex (2H, 2H),
    whose transpose is its inverse; and half spectrum to real (W, 2·columns)."""

    def waves(frequencies: int, length: int) -> tuple[Tensor, Tensor]:
        turns = torch.outer(torch.arange(frequencies, device=device), torch.arange(length, device=device)) % length
        angle = turns.to(torch.promote_types(dtype, torch.float32)) * (2 * math.pi / length)
        return angle.cos() / math.sqrt(length), angle.sin() / math.sqrt(length)

    cos, sin = waves(width // 2 + 1, width)
    along_rows = torch.cat([cos, -sin])
    # Each column also stands for its mirror image, but for the first and the Nyquist column. There the sines are
    # zero, which drops the imaginary part just as an inverse real FFT does.
    column = torch.arange(width // 2 + 1, device=device)
    copies = torch.where(2 * column % width == 0, 1, 2).repeat(2)
    cos, sin = waves(height, height)
    along_columns = torch.stack([torch.stack([cos, sin], -1), torch.stack([-sin, cos], -1)], 1)
    tables = along_rows, along_columns.view(2 * height, 2 * height), along_rows.T * copies
    return tuple(table.to(dtype).contiguous() for table in tables)
