"""BBDES, Eq. 1 of the FF-MDE paper: seven parallel branches in training that fold into one 3×3 convolution.

Our reading: the paper's branches, joined with those of the Diverse Branch Block (Ding et al., 2021) that it builds on.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.layers import Foldable, FoldedUnit, Unit, batch_norm, centred, constant, linear_unit, norm_as_affine

Affine = tuple[Tensor, Tensor]  # a kernel (O, I, k, k) and a bias (O,)


class BBDES(Foldable):
    """(B, I, H, W) -> (B, O, H / stride, W / stride)."""

    def __init__(self, inputs: int, outputs: int, stride: int, activation: type[nn.Module]) -> None:
        super().__init__()
        self.main = linear_unit(inputs, outputs, 3, stride)
        self.local = linear_unit(inputs, outputs, 1, stride)
        self.vertical = linear_unit(inputs, outputs, (3, 1), stride)
        self.horizontal = linear_unit(inputs, outputs, (1, 3), stride)
        # The scale branch's first kernel is I + D. Learning D makes weight decay pull towards the identity.
        self.scale_mix = linear_unit(inputs, inputs)
        nn.init.zeros_(self.scale_mix.conv.weight)
        self.scale = linear_unit(inputs, outputs, 3, stride, padded=False)
        self.context_mix = linear_unit(inputs, outputs)
        self.context_pool = nn.AvgPool2d(3, stride)
        self.context_norm = batch_norm(outputs)
        self.identity = batch_norm(outputs) if inputs == outputs and stride == 1 else None
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        """Eq. 1."""
        total = self.main(x) + self.local(x) + self.vertical(x) + self.horizontal(x)
        total = total + self._scale_branch(x) + self._context_branch(x)
        if self.identity:
            total = total + self.identity(x)
        return self.activation(total)

    def _scale_branch(self, x: Tensor) -> Tensor:
        mixed = self.scale_mix.norm(F.conv2d(x, self._scale_kernel()))
        return self.scale(ring(mixed, self.scale_mix.norm))

    def _context_branch(self, x: Tensor) -> Tensor:
        mixed = self.context_mix(x)
        return self.context_norm(self.context_pool(ring(mixed, self.context_mix.norm)))

    def folded(self) -> nn.Module:
        unit_matrix = _unit_kernel(self.main.conv.out_channels, self.main.conv.weight)
        scale_mix = _normalised(self._scale_kernel(), self.scale_mix.norm)
        context_pool = _normalised(unit_matrix.expand(-1, -1, 3, 3) / 9, self.context_norm)
        branches = [unit.kernel_and_bias() for unit in self._simple_units()]
        branches.append(_chained(scale_mix, self.scale.kernel_and_bias()))
        branches.append(_chained(self.context_mix.kernel_and_bias(), context_pool))
        if self.identity:
            branches.append(_normalised(unit_matrix, self.identity))
        kernel = torch.stack([centred(kernel, 3) for kernel, _ in branches]).sum(0)
        bias = torch.stack([bias for _, bias in branches]).sum(0)
        return FoldedUnit(self.main.conv, kernel, bias, self.activation)

    def silence_side_branches(self) -> None:
        """The block then computes its main branch alone, and the others grow from zero."""
        last_norms = [self.local.norm, self.vertical.norm, self.horizontal.norm, self.scale.norm, self.context_norm]
        if self.identity:
            last_norms.append(self.identity)
        for norm in last_norms:
            nn.init.zeros_(norm.weight)

    def _simple_units(self) -> list[Unit]:
        return [self.main, self.local, self.vertical, self.horizontal]

    def _scale_kernel(self) -> Tensor:
        deviation = self.scale_mix.conv.weight
        return deviation + _unit_kernel(len(deviation), deviation)


def ring(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Pad by one pixel with what `norm` makes of zero. Padding with zeros would fold wrongly at the border."""
    _, shift = norm_as_affine(norm)
    value = shift.detach().to(x.dtype)[:, None, None]
    return torch.addcmul(F.pad(x, (1, 1, 1, 1)), value, _border(x.shape[2], x.shape[3], x.device, x.dtype))


@constant
def _border(height: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return F.pad(torch.zeros(height, width, device=device, dtype=dtype), (1, 1, 1, 1), value=1)


def _unit_kernel(channels: int, like: Tensor) -> Tensor:
    return torch.eye(channels, device=like.device, dtype=like.dtype)[..., None, None]


def _normalised(kernel: Tensor, norm: nn.BatchNorm2d) -> Affine:
    scale, shift = norm_as_affine(norm)
    return kernel * scale[:, None, None, None], shift


def _chained(pointwise: Affine, spatial: Affine) -> Affine:
    """One 3×3 that equals a 1×1 followed by a 3×3."""
    first, first_bias = pointwise
    second, second_bias = spatial
    kernel = torch.einsum("omyx,mi->oiyx", second, first[:, :, 0, 0])
    return kernel, second_bias + torch.einsum("omyx,m->o", second, first_bias)
