"""Muon (Jordan et al., 2024): momentum whose update matrix is made orthogonal before it is applied."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Muon(Optimizer):
    """Updates are scaled to AdamW's typical size (Liu et al., 2025), so that the two share a learning rate.

    PyTorch's own Muon takes only 2-D weights, one at a time; here convolutions of one shape go as a batch.
    """

    found_inf: Tensor | None = None  # 1 to skip the step, as in PyTorch's fused optimisers

    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                by_shape[len(weight), weight.numel() // len(weight)].append(weight)
            go = 1.0 if self.found_inf is None else 1 - self.found_inf
            for shape, weights in by_shape.items():
                matrices = [_as_matrix(weight) for weight in weights]
                gradient = torch.stack([_as_matrix(weight.grad) for weight in weights])
                state = self.state[weights[0]]
                if not state:
                    state["average"] = torch.zeros_like(gradient)
                average = state["average"].lerp_(gradient, (1 - group["momentum"]) * go)
                update = orthogonalise(gradient.lerp_(average, group["momentum"])) * (0.2 * math.sqrt(max(shape)))
                update.add_(torch.stack(matrices), alpha=group["weight_decay"]).mul_(group["lr"] * go)
                torch._foreach_sub_(matrices, update.unbind())


def _as_matrix(weight: Tensor) -> Tensor:
    """A view with a row for each output, in memory order: the order of the columns does not matter."""
    return weight.as_strided((len(weight), weight.numel() // len(weight)), (weight.numel() // len(weight), 1))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in (N, rows, columns) close to 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):  # the caller's autocast runs these in half precision
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.to(matrices.dtype)
