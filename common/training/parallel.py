"""One model on several ranks: PyTorch's DistributedDataParallel, and BatchNorm over the whole batch."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from common import ranks
from common.errors import UserError

SMALL_SHARE = 16  # with fewer images than this, a rank's own statistics are too noisy to stand for the batch's


def distribute(module: nn.Module, device: torch.device, uses_every_parameter: bool) -> nn.Module:
    """Under torchrun, even with one rank. Unless it is known not to, a loss may leave parameters out on any rank."""
    if not dist.is_initialized():
        return module
    # In channels-last, the stride of a kernel's axis of length 1 is arbitrary, and DDP takes that for a mismatch.
    warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    device_ids = [device] if device.type == "cuda" else None
    return DistributedDataParallel(module, device_ids, find_unused_parameters=not uses_every_parameter)


def exchanging(module: nn.Module, gradients: bool) -> contextlib.AbstractContextManager:
    """Gradients that are only being accumulated stay on their rank."""
    if isinstance(module, DistributedDataParallel) and not gradients:
        return module.no_sync()
    return contextlib.nullcontext()


def synchronises(asked: bool | None, batch_size: int) -> bool:
    if ranks.world_size() == 1:
        return False
    return batch_size // ranks.world_size() < SMALL_SHARE if asked is None else asked


def synchronise_norms(model: nn.Module, device: torch.device) -> Callable[[], contextlib.AbstractContextManager]:
    """Returns the context in which to call the model. PyTorch's SyncBatchNorm runs only on GPUs."""
    if device.type != "cuda":
        return _WholeBatchNorm
    convert_to_sync_batchnorm(model)
    return contextlib.nullcontext


def convert_to_sync_batchnorm(model: nn.Module) -> None:
    """PyTorch's converter would drop whatever a subclass adds. timm's does the same job, but keeps its activations."""
    from timm.layers import BatchNormAct2d, convert_sync_batchnorm

    convertible = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, BatchNormAct2d)
    for module in model.modules():
        if isinstance(module, convertible) and type(module) not in convertible:
            raise UserError(f"{type(module).__name__} cannot be synchronised over ranks: pass sync_batchnorm=false.")
    convert_sync_batchnorm(model)


class _WholeBatchNorm(TorchFunctionMode):
    """On CPUs: `F.batch_norm`, in training, takes its statistics over the ranks' equal shares."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is F.batch_norm and keywords["training"]:
            return _whole_batch_norm(*arguments, **keywords)
        return function(*arguments, **(keywords or {}))


def _whole_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    values = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
    own_variance, own_mean = torch.var_mean(values.flatten(0, -2), 0, correction=0)
    own_moments = torch.stack([own_mean.double(), own_variance.double() + own_mean.double() ** 2])
    mean, mean_square = _MeanOverRanks.apply(own_moments)
    variance = (mean_square - mean**2).clamp(min=0).to(values.dtype)
    mean = mean.to(values.dtype)
    if running_mean is not None and running_var is not None:
        count = ranks.world_size() * x.numel() // x.shape[1]
        running_mean.lerp_(mean.detach(), momentum)
        running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    normalised = (values - mean) * (variance + eps).rsqrt()
    if weight is not None:
        normalised = normalised * weight
    if bias is not None:
        normalised = normalised + bias
    return normalised.movedim(-1, 1).to(x.dtype)


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor) -> Tensor:
        return ranks.mean(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return ranks.mean(gradient.contiguous())
