"""Muon (Jordan et al., 2024): momentum whose update matrix is made orthogonal before it is applied."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

NEWTON_SCHULZ_STEPS = 5
A, B, C = 3.4445, -4.775, 2.0315  # a step maps each singular value s to A·s + B·s³ + C·s⁵
ADAMW_SIZE = 0.2  # the typical root mean square of AdamW's update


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
                if weight.grad is not None:
                    by_shape[_as_matrix(weight).shape].append(weight)
            for weights in by_shape.values():
                self._step_alike(weights, group["lr"], group["momentum"], group["weight_decay"])

    def _step_alike(self, weights: list[Any], lr: float, momentum: float, weight_decay: float) -> None:
        taken = 1.0 if self.found_inf is None else 1 - self.found_inf
        gradient = torch.stack([_as_matrix(weight.grad) for weight in weights]).nan_to_num_(0, 0, 0)
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["average"] = torch.zeros_like(gradient[0])
        averages = [self.state[weight]["average"] for weight in weights]

        average = torch.stack(averages).lerp_(gradient, (1 - momentum) * taken)
        torch._foreach_copy_(averages, average.unbind())
        nesterov = gradient.lerp_(average, momentum)
        update = orthogonalise(nesterov) * (ADAMW_SIZE * math.sqrt(max(gradient.shape[1:])))
        update.add_(torch.stack([_as_matrix(weight) for weight in weights]), alpha=weight_decay).mul_(lr * taken)
        torch._foreach_sub_(weights, [_as_weight(matrix, weight) for matrix, weight in zip(update, weights)])


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in (N, rows, columns) close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):  # the caller's autocast runs these in half precision
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=B, alpha=C)
        x = torch.baddbmm(x, polynomial, x, beta=A)
    return x.to(matrices.dtype)


def _as_matrix(weight: Tensor) -> Tensor:
    """A row for each output. The order of the columns does not matter, and this one is free in channels-last."""
    return weight.movedim(1, -1).flatten(1)


def _as_weight(matrix: Tensor, like: Tensor) -> Tensor:
    return matrix.reshape(like.movedim(1, -1).shape).movedim(-1, 1)
