"""AIFI, RT-DETR's one transformer layer on the coarsest map; and AIFITSSA, FF-MDE's replacement for it."""

import torch
from torch import Tensor, nn

from common.layers import cell_centres, constant, to_map, to_tokens
from ffmde.transformer import HIDDEN, WIDTH, SelfAttention, mlp
from ffmde.tssa import TSSA


class AIFI(nn.Module):
    """(B, 256, H, W) -> the same. With `tssa` there is no position encoding, which is our reading."""

    def __init__(self, tssa: bool) -> None:
        super().__init__()
        self.attention = TSSA() if tssa else SelfAttention()
        self.feed_forward = mlp(WIDTH, HIDDEN, WIDTH, activation=nn.GELU)
        eps = 1e-6 if tssa else 1e-5
        self.attention_norm = nn.LayerNorm(WIDTH, eps)
        self.output_norm = nn.LayerNorm(WIDTH, eps)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        tokens = to_tokens(x)
        if isinstance(self.attention, TSSA):
            attended = self.attention(tokens)
        else:
            attended = self.attention(tokens, sine_positions(height, width, x.device, x.dtype))
        tokens = self.attention_norm(tokens + attended)
        tokens = self.output_norm(tokens + self.feed_forward(tokens))
        return to_map(tokens, height, width)


@constant
def sine_positions(height: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(H·W, 256): the sines and cosines of the row, then of the column."""
    frequencies = 10000 ** -(torch.arange(WIDTH // 4, device=device) / (WIDTH // 4))
    indices = cell_centres(height, width, device) - 0.5
    column, row = (indices[..., None] * frequencies).unbind(1)
    return torch.cat([row.sin(), row.cos(), column.sin(), column.cos()], 1).to(dtype)
