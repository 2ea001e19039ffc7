"""The transformer parts that the encoder and the decoder share. Tokens are (B, N, 256)."""

import itertools
import math

from torch import Tensor, nn

from common.layers import Branch, attend

WIDTH, HEADS, HIDDEN = 256, 8, 1024


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> Branch:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return Branch(*layers[:-1])


def split_heads(tokens: Tensor, heads: int) -> Tensor:
    """(B, N, heads·C) -> (B, heads, N, C)."""
    return tokens.unflatten(-1, (heads, -1)).transpose(1, 2)


def xavier(layer: nn.Module) -> None:
    for module in layer.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(module.weight)


class SelfAttention(nn.Module):
    """Multi-head attention in which the positions are added to the queries and keys, but not to the values."""

    def __init__(self) -> None:
        super().__init__()
        self.query_key = nn.Linear(WIDTH, 2 * WIDTH)
        self.value = nn.Linear(WIDTH, WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        for layer in (self.query_key, self.value):  # as PyTorch starts its one matrix for all three
            nn.init.uniform_(layer.weight, -math.sqrt(1.5 / WIDTH), math.sqrt(1.5 / WIDTH))
        for layer in (self.query_key, self.value, self.output):
            nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor, positions: Tensor, bias: Tensor | None = None) -> Tensor:
        query, key = split_heads(self.query_key(tokens + positions), 2 * HEADS).chunk(2, 1)
        value = split_heads(self.value(tokens), HEADS)
        attended = attend(query, key, value, bias)
        return self.output(attended.transpose(1, 2).flatten(2))
