"""The layers that both detectors are made of, and folding them for inference."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.detector import Detector

Model = TypeVar("Model", bound=nn.Module)
Function = TypeVar("Function", bound=Callable[..., Any])


class Foldable(nn.Module):
    """A layer with a cheaper equivalent in inference."""

    def folded(self) -> nn.Module:
        raise NotImplementedError

    def folds_faithfully(self) -> bool:
        """Not if a subclass, or a swap of its norms, has changed what it computes since `folded` was written."""
        author = next(base for base in type(self).__mro__ if "folded" in vars(base))
        norms = (child for name, child in self.named_modules() if name.endswith("norm"))
        has_our_norms = isinstance(self, Detector) or all(isinstance(norm, nn.BatchNorm2d) for norm in norms)
        return type(self).forward is author.forward and has_our_norms  # type: ignore[attr-defined]


def fold(model: Model) -> Model:
    """A copy of the model for inference: the same function, without BatchNorms or parallel branches."""

    def replace(module: nn.Module) -> Any:
        if isinstance(module, Foldable):
            if not module.folds_faithfully():
                return module
            module = module.folded()
        for name, child in module.named_children():
            setattr(module, name, replace(child))
        return module

    with torch.no_grad():
        return replace(copy.deepcopy(model)).eval().requires_grad_(False)


class Mergeable(nn.Module):
    """A block whose folded layers can run as fewer and larger ones. Their padding is no part of the model's size."""

    def merged(self) -> nn.Module:
        raise NotImplementedError


def merge_blocks(folded: Model) -> Model:
    """In place."""
    for name, child in folded.named_children():
        setattr(folded, name, child.merged() if isinstance(child, Mergeable) else merge_blocks(child))
    return folded


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def norm_as_affine(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """The (scale, shift) that a BatchNorm applies in inference."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - scale * norm.running_mean


class FoldedUnit(nn.Module):
    """A convolution with a bias, then an activation: what units and re-parameterised blocks become."""

    def __init__(
        self, like: nn.Conv2d | nn.ConvTranspose2d, kernel: Tensor, bias: Tensor, activation: nn.Module
    ) -> None:
        super().__init__()
        self.conv = like
        self.conv.weight = nn.Parameter(kernel)
        self.conv.bias = nn.Parameter(bias)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.conv(x))


class Unit(Foldable):
    """Convolution without bias, BatchNorm, activation."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int | tuple[int, int] = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        activation: type[nn.Module] = nn.SiLU,
        padded: bool = True,
    ) -> None:
        super().__init__()
        height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
        padding = (height // 2, width // 2) if padded else (0, 0)
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
        self.norm = batch_norm(outputs)
        self.activation = activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))

    def kernel_and_bias(self) -> tuple[Tensor, Tensor]:
        scale, shift = norm_as_affine(self.norm)
        return self.conv.weight * scale[:, None, None, None], shift

    def folded(self) -> nn.Module:
        return FoldedUnit(self.conv, *self.kernel_and_bias(), self.activation)


def linear_unit(inputs: int, outputs: int, kernel: int | tuple[int, int] = 1, stride: int = 1, **more: Any) -> Unit:
    return Unit(inputs, outputs, kernel, stride, activation=nn.Identity, **more)


def depthwise_unit(channels: int, kernel: int, stride: int = 1, activation: type[nn.Module] = nn.SiLU) -> Unit:
    return Unit(channels, channels, kernel, stride, groups=channels, activation=activation)


def centred(kernel: Tensor, side: int) -> Tensor:
    """A small kernel in the middle of a side × side one of zeros."""
    rows, columns = (side - kernel.shape[-2]) // 2, (side - kernel.shape[-1]) // 2
    return F.pad(kernel, (columns, columns, rows, rows))


class ParallelUnits(Foldable):
    """SiLU of the sum of a large-kernel and a small-kernel linear unit, which fold into one (RepVGG)."""

    def __init__(self, channels: int, large: int, small: int, groups: int = 1) -> None:
        super().__init__()
        self.large = linear_unit(channels, channels, large, groups=groups)
        self.small = linear_unit(channels, channels, small, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.large(x) + self.small(x))

    def folded(self) -> nn.Module:
        large, large_bias = self.large.kernel_and_bias()
        small, small_bias = self.small.kernel_and_bias()
        return FoldedUnit(self.large.conv, large + centred(small, large.shape[-1]), large_bias + small_bias, nn.SiLU())


class Aggregate(nn.Module):
    """Chain blocks of width `hidden` and merge all that they produced; `split` adds a part that skips them."""

    def __init__(self, inputs: int, outputs: int, hidden: int, blocks: Sequence[nn.Module], split: bool) -> None:
        super().__init__()
        self.hidden = hidden
        first_parts = 2 if split else 1
        self.enter = Unit(inputs, first_parts * hidden)
        self.blocks = nn.ModuleList(blocks)
        self.merge = Unit((first_parts + len(blocks)) * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        latest = parts[0][:, -self.hidden :].contiguous(memory_format=torch.channels_last)
        for block in self.blocks:
            latest = block(latest)
            parts.append(latest)
        return self.merge(torch.cat(parts, 1))


class Branch(nn.Sequential):
    """Layers in a row that end in a convolution or a linear layer, whose starting values often matter."""

    @property
    def output(self) -> nn.Conv2d | nn.Linear:
        return cast(nn.Conv2d | nn.Linear, self[-1])


def bias_of(layer: nn.Module) -> Tensor:
    return layer.get_parameter("bias")


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """Scaled dot-product attention over (batch, heads, tokens, channels); `bias` is added to the logits."""
    if query.is_cuda:
        return F.scaled_dot_product_attention(query, key, value, None if bias is None else bias.to(query.dtype))
    # Plain products beat the built-in kernel on a CPU. Scaling first keeps them in range in half precision.
    logits = (query * query.shape[-1] ** -0.5) @ key.transpose(-2, -1)
    return (logits if bias is None else logits + bias.to(logits.dtype)).softmax(-1) @ value


def upsample(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="nearest")


def to_tokens(x: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, H·W, C), row by row. It is free in the channels-last layout."""
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def to_map(tokens: Tensor, height: int, width: int) -> Tensor:
    """(B, H·W, C) -> (B, C, H, W), channels last."""
    return tokens.reshape(-1, height, width, tokens.shape[-1]).permute(0, 3, 1, 2)


def cell_centres(height: int, width: int, device: torch.device) -> Tensor:
    """(H·W, 2): the (x, y) of each cell's centre, in cells, row by row."""
    y, x = torch.meshgrid(torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij")
    return torch.stack([x, y], -1).flatten(0, 1) + 0.5


def constant(build: Function) -> Function:
    """Remember tensors that depend on shapes alone, so that a step neither rebuilds nor uploads them."""

    @functools.cache
    def remembered(*arguments: Any) -> Any:
        with torch.inference_mode(False):  # or a later training step could not use them
            return build(*arguments)

    @functools.wraps(build)
    def lookup(*arguments: Any) -> Any:
        return build(*arguments) if torch.compiler.is_compiling() else remembered(*arguments)

    return cast(Function, lookup)
