"""Keeping many tensors in one buffer, so that an operation on all of them is one kernel or one message."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

ALIGNMENT = 64  # elements; vectorised kernels need aligned addresses


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Move the tensors into one new buffer, keeping their values, layouts and identities."""
    sizes = [-(-tensor.numel() // ALIGNMENT) * ALIGNMENT for tensor in tensors]
    buffer = tensors[0].new_zeros(sum(sizes)) if tensors else torch.zeros(0)
    with torch.no_grad():
        for tensor, part in zip(tensors, buffer.split(sizes)):
            tensor.data = part.as_strided(tensor.shape, tensor.stride()).copy_(tensor)
    return buffer


def flatten_model(model: nn.Module) -> tuple[Tensor, Tensor]:
    """The buffers that now hold the model's parameters and its running statistics."""
    weights = flatten(list(model.parameters()))
    return weights, flatten([buffer for buffer in model.buffers() if buffer.is_floating_point()]).to(weights.device)
