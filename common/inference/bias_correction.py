"""Rounding a kernel moves the mean of its output, since its inputs are mostly positive. Its bias can move it back
(Nagel et al., 2019)."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WEIGHT_STEPS = 64  # either side of zero, as ONNX Runtime rounds with `reduce_range`


def correct_biases(network: Any, traced: nn.Module, node_names: Collection[str], inputs: Iterable[Tensor]) -> None:
    """In place, for the convolutions that are about to be rounded. `network` is the ONNX model of `traced`."""
    from onnx.numpy_helper import from_array, to_array

    stored = {tensor.name: tensor for tensor in network.graph.initializer}
    bias_of_kernel = {
        node.input[1]: stored[node.input[2]]
        for node in network.graph.node
        if node.name in node_names and len(node.input) > 2 and node.input[2] in stored
    }
    errors = {name: _rounding_error(torch.tensor(to_array(stored[name]))) for name in bias_of_kernel}
    for name, shift in _mean_shifts(traced, errors, inputs).items():
        bias = bias_of_kernel[name]
        bias.CopyFrom(from_array(to_array(bias) - shift.numpy(), bias.name))


def _rounding_error(kernel: Tensor) -> Tensor:
    step = kernel.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30) / WEIGHT_STEPS
    return (kernel / step).round() * step - kernel


@torch.no_grad()
def _mean_shifts(model: nn.Module, errors: dict[str, Tensor], inputs: Iterable[Tensor]) -> dict[str, Tensor]:
    """What each kernel's error adds to each channel of its output, on average."""
    shifts = defaultdict(list)

    def record(name: str, conv: nn.Conv2d, arguments: tuple[Tensor, ...]) -> None:
        added = F.conv2d(arguments[0], errors[name], None, conv.stride, conv.padding, conv.dilation, conv.groups)
        shifts[name].append(added.mean((0, 2, 3)))

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            kernel = f"{name}.weight"
            if isinstance(module, nn.Conv2d) and kernel in errors:
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(record, kernel)))
        for images in inputs:
            model(images)
    return {name: torch.stack(each).mean(0) for name, each in shifts.items()}
