"""A model's running statistics as one vector, so that an operation on all of them is one kernel or one message."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common import ranks

ALIGNMENT = 64  # elements; vectorised kernels need aligned addresses


class RunningStatistics:
    """Those of the model that trains. A broken batch spoils them on its way forward, so the last good ones are kept."""

    def __init__(self, model: nn.Module) -> None:
        self.values = flatten_statistics(model)
        self.last_good = self.values.clone()

    def average_over_ranks(self) -> None:
        if ranks.world_size() > 1:  # averaging the changes leaves those of frozen layers exactly as they are
            self.values.copy_(self.last_good + ranks.mean(self.values - self.last_good))

    def are_finite(self) -> Tensor:
        return self.values.sum().isfinite()

    def keep_unless(self, broken: Tensor) -> None:
        self.values.copy_(torch.where(broken, self.last_good, self.values))
        self.last_good.copy_(self.values)


def statistics_of(model: nn.Module) -> list[tuple[nn.Module, Tensor]]:
    """Each running mean and variance, with its layer."""
    buffers = [
        (module, buffer) for module in model.modules() if is_norm(module) for buffer in module.buffers(recurse=False)
    ]
    return [(module, buffer) for module, buffer in buffers if buffer.is_floating_point()]


def is_norm(module: nn.Module) -> bool:
    return bool(getattr(module, "track_running_stats", False))


def flatten_statistics(model: nn.Module) -> Tensor:
    device = next(model.parameters()).device
    return flatten([buffer for _, buffer in statistics_of(model)]).to(device)


@torch.no_grad()
def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Move the tensors into one new vector, keeping their values and identities."""
    sizes = [-(-tensor.numel() // ALIGNMENT) * ALIGNMENT for tensor in tensors]
    vector = tensors[0].new_zeros(sum(sizes)) if tensors else torch.zeros(0)
    for tensor, part in zip(tensors, vector.split(sizes)):
        tensor.data = part[: tensor.numel()].view(tensor.shape).copy_(tensor)
    return vector
