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
        self.context_pool, self.context_norm = nn.AvgPool2d(3, stride), batch_norm(outputs)
        self.identity = batch_norm(outputs) if inputs == outputs and stride == 1 else None
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        y = self.main(x) + self.local(x) + self.vertical(x) + self.horizontal(x)
        mixed = self.scale_mix.norm(F.conv2d(x, self._scale_kernel()))
        y = y + self.scale(ring(mixed, self.scale_mix.norm))
        y = y + self.context_norm(self.context_pool(ring(self.context_mix(x), self.context_mix.norm)))
        return self.activation(y + self.identity(x) if self.identity else y)

    def folded(self) -> nn.Module:
        unit_matrix = _unit_kernel(self.main.conv.out_channels, self.main.conv.weight)
        pool = _normalised(unit_matrix.expand(-1, -1, 3, 3) / 9, self.context_norm)
        branches = [unit.kernel_and_bias() for unit in self._simple_units()] + [
            _chained(_normalised(self._scale_kernel(), self.scale_mix.norm), self.scale.kernel_and_bias()),
            _chained(self.context_mix.kernel_and_bias(), pool),
        ]
        if self.identity:
            branches.append(_normalised(unit_matrix, self.identity))
        kernels, biases = zip(*((centred(kernel, 3), bias) for kernel, bias in branches))
        return FoldedUnit(self.main.conv, torch.stack(kernels).sum(0), torch.stack(biases).sum(0), self.activation)

    def silence_side_branches(self) -> None:
        """The block then computes its main branch alone, and the others grow from zero."""
        norms = [unit.norm for unit in (*self._simple_units()[1:], self.scale)] + [self.context_norm, self.identity]
        for norm in filter(None, norms):
            nn.init.zeros_(norm.weight)

    def _simple_units(self) -> list[Unit]:
        return [self.main, self.local, self.vertical, self.horizontal]

    def _scale_kernel(self) -> Tensor:
        deviation = self.scale_mix.conv.weight
        return deviation + _unit_kernel(len(deviation), deviation)


def ring(x: Tensor, norm: nn.BatchNorm2d) -> Tensor:
    """Pad by one pixel with what `norm` makes of zero. Padding with zeros would fold wrongly at the border."""
    value = norm_as_affine(norm)[1].detach().to(x.dtype)[:, None, None]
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
    (first, first_bias), (second, second_bias) = pointwise, spatial
    kernel = torch.einsum("omyx,mi->oiyx", second, first[:, :, 0, 0])
    return kernel, second_bias + torch.einsum("omyx,m->o", second, first_bias)
