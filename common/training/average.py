"""The moving average of a model, which is what gets validated and saved."""

import copy

import torch
from torch import Tensor, nn

from common.detector import Detector
from common.training.statistics import flatten, flatten_statistics, is_norm, statistics_of


class MovingAverage:
    """Of the weights and the BatchNorm statistics.

    After t batches a running statistic still holds (1 - momentum)^t of its starting value, which swamps small
    variances for some 200 steps and would make a short run look useless. That share is taken out, as Adam does.
    Any other buffer is copied.
    """

    def __init__(self, model: Detector) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.trained_weights: list[Tensor] = list(model.parameters())
        self.weights: list[Tensor] = list(self.model.parameters())
        layers = zip(model.modules(), self.model.modules())
        self.with_other_buffers = [
            pair for pair in layers if not is_norm(pair[0]) and [*pair[0].buffers(recurse=False)]
        ]
        self.statistics = flatten_statistics(self.model)
        self.starting_statistics = self.statistics.clone()
        self.starting_share = torch.ones_like(self.statistics)
        retained = [torch.full_like(buffer, _retained_by(module)) for module, buffer in statistics_of(model)]
        self.retained_a_batch = flatten(retained).to(self.statistics.device)

    @torch.no_grad()
    def update(self, statistics: Tensor, batches: int, decay: float) -> None:
        """`batches` have passed through the model since the last update."""
        torch._foreach_lerp_(self.weights, self.trained_weights, 1 - decay)
        self.starting_share *= self.retained_a_batch**batches
        of_the_data = (statistics - self.starting_share * self.starting_statistics) / (1 - self.starting_share)
        self.statistics.lerp_(of_the_data, 1 - decay)
        for trained, averaged in self.with_other_buffers:
            for name, buffer in trained.named_buffers(recurse=False):
                setattr(averaged, name, buffer.detach().clone())

    def state_dict(self) -> dict[str, Tensor]:
        """All but the averaged model, which a checkpoint holds as its weights."""
        return {"starting_statistics": self.starting_statistics, "share": self.starting_share}

    def load_state_dict(self, state: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
        self.model.load_state_dict(weights)
        self.starting_statistics.copy_(state["starting_statistics"])
        self.starting_share.copy_(state["share"])


def _retained_by(module: nn.Module) -> float:
    """How much of a statistic outlasts a batch. 0 stands for what does not run at all, and so needs no correction."""
    momentum = getattr(module, "momentum", None)
    return 1 - momentum if momentum and module.training else 0.0
