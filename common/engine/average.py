"""The moving average of a model, which is what gets validated and saved."""

import copy

import torch
from torch import Tensor

from common.detector import Detector
from common.engine.flat import flatten, flatten_model


class MovingAverage:
    """Of the weights and the BatchNorm statistics.

    After t batches a running statistic still holds (1 - momentum)^t of its starting value, which swamps small
    variances for some 200 steps and would make a short run look useless. That share is taken out, as Adam does.
    """

    def __init__(self, model: Detector) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.weights, self.statistics = flatten_model(self.model)
        retained = [
            torch.full_like(buffer, 1 - (getattr(module, "momentum", None) or 1))
            for module in self.model.modules()
            for buffer in module.buffers(recurse=False)
            if buffer.is_floating_point()
        ]
        self.retained = flatten(retained).to(self.statistics.device)
        self.start = torch.stack([self.statistics, torch.ones_like(self.statistics)])  # its values, and their share

    def update(self, weights: Tensor, statistics: Tensor, batches: int, decay: float) -> None:
        """`batches` have passed through the model since the last update."""
        values, share = self.start
        share *= self.retained**batches
        self.weights.lerp_(weights, 1 - decay)
        self.statistics.lerp_((statistics - share * values) / (1 - share), 1 - decay)
