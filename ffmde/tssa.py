"""Token statistics self-attention, Eqs. 4-5 of the FF-MDE paper (after Wu et al., 2025).

No token is compared with another. Each is damped by second moments over all tokens, so the cost is linear in them.
"""

import torch
from torch import Tensor, nn

from ffmde.transformer import HEADS, WIDTH


class TSSA(nn.Module):
    """(B, N, 256) -> (B, N, 256)."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.temperature = nn.Parameter(torch.ones(HEADS, 1))  # τ

    def forward(self, tokens: Tensor) -> Tensor:
        # Squares overflow in fp16, so the statistics are in the parameters' precision.
        w = self.project(tokens).to(self.temperature.dtype).unflatten(-1, (HEADS, -1))  # (B, N, heads, 32)
        energy = w * w
        share = energy / energy.sum(1, keepdim=True).clamp(min=1e-24)  # ŵ², normalised over the tokens
        # Our reading: the softmax is over the heads, as in the method that the paper cites.
        membership = (self.temperature * share.sum(-1, keepdim=True)).softmax(2)  # π
        moment = (membership * energy).sum(1, keepdim=True) / (membership.sum(1, keepdim=True) + 1e-8)  # Eq. 5
        return self.output((-membership * w / (1 + moment)).flatten(2))  # Eq. 4
