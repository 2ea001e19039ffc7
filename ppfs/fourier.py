"""`rfft2` and `irfft2` (orthonormal) as real matrix products.

Unlike FFTs they run in half precision at any size and export to ONNX; docs/performance.md has their speed. A
spectrum is (B, 2, C, H, W/2 + 1): its real part, then its imaginary part. In memory, channels stay last throughout.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from common.layers import constant


def rfft2(x: Tensor) -> Tensor:
    """(B, C, H, W) -> its half spectrum."""
    _, channels, height, width = x.shape
    columns = width // 2 + 1
    tables = fourier_tables(height, width, x.device, x.dtype)
    rows = x.permute(0, 2, 3, 1).contiguous().view(-1, width, channels)
    row_spectra = _each(tables.along_rows, rows).view(-1, 2 * height, columns * channels)
    spectrum = _each(tables.along_columns, row_spectra).view(-1, height, 2, columns, channels)
    return spectrum.permute(0, 2, 4, 1, 3)


def irfft2(spectrum: Tensor, width: int) -> Tensor:
    """A half spectrum -> (B, C, H, width)."""
    _, _, channels, height, columns = spectrum.shape
    tables = fourier_tables(height, width, spectrum.device, spectrum.dtype)
    stacked = spectrum.permute(0, 3, 1, 4, 2).contiguous().view(-1, 2 * height, columns * channels)
    row_spectra = _each(tables.along_columns.T, stacked).view(-1, 2 * columns, channels)
    rows = _each(tables.back_along_rows, row_spectra)
    return rows.view(-1, height, width, channels).permute(0, 3, 1, 2)


class Tables(NamedTuple):
    along_rows: Tensor  # (2·columns, W): real to half spectrum
    along_columns: Tensor  # (2H, 2H): complex to complex; its transpose is its inverse
    back_along_rows: Tensor  # (W, 2·columns): half spectrum to real


@constant
def fourier_tables(height: int, width: int, device: torch.device, dtype: torch.dtype) -> Tables:
    precise = torch.promote_types(dtype, torch.float32)
    cos, sin = _waves(width // 2 + 1, width, device, precise)
    along_rows = torch.cat([cos, -sin])

    cos, sin = _waves(height, height, device, precise)
    to_real = torch.stack([cos, sin], -1)
    to_imaginary = torch.stack([-sin, cos], -1)
    along_columns = torch.stack([to_real, to_imaginary], 1).view(2 * height, 2 * height)

    # Each column also stands for its mirror image, but for the first and the Nyquist column. There the sines are
    # zero, which drops the imaginary part just as an inverse real FFT does.
    column = torch.arange(width // 2 + 1, device=device)
    copies = torch.where(2 * column % width == 0, 1, 2).repeat(2)
    back_along_rows = along_rows.T * copies
    return Tables(*(table.to(dtype).contiguous() for table in (along_rows, along_columns, back_along_rows)))


def _waves(frequencies: int, length: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The cosines and sines of the discrete Fourier transform, (frequencies, length) each."""
    steps = torch.outer(torch.arange(frequencies, device=device), torch.arange(length, device=device)) % length
    angle = steps.to(dtype) * (2 * math.pi / length)
    return angle.cos() / math.sqrt(length), angle.sin() / math.sqrt(length)


def _each(table: Tensor, matrices: Tensor) -> Tensor:
    """A table with a batch axis of its own keeps OpenVINO from transposing the matrices there and back."""
    return table[None] @ matrices
