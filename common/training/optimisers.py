"""Which parameters learn how, and the optimisers that move them."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from common.detector import Detector
from common.experiment import Experiment
from common.settings import Optimisation
from common.training.muon import Muon
from common.training.schedule import Schedule

DECAYED_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.Embedding)
BOX_NUMBERS = 4  # a layer with no more outputs than a box has is not a hidden one
Group = dict[str, Any]


def named_parameters(model: Detector, criterion: Any) -> dict[str, nn.Parameter]:
    """The model's by their own names, and the criterion's under `criterion.`"""
    named = dict(model.named_parameters())
    if isinstance(criterion, nn.Module):
        named |= criterion.named_parameters("criterion")
    return named


class Optimisers:
    """One optimiser; or Muon for the hidden matrices and AdamW for the rest. Frozen parameters are in none."""

    def __init__(self, model: Detector, criterion: Any, experiment: Experiment) -> None:
        named = named_parameters(model, criterion)
        self.names = {parameter: name for name, parameter in named.items() if parameter.requires_grad}
        self.parameters = list(self.names)
        groups = _groups(model, criterion, self.names, experiment)
        custom = experiment.build_optimizer([dict(group) for group in groups])
        self.are_ours = custom is None
        self.members = _ours(groups, experiment) if custom is None else [_scheduled(custom, experiment.lr)]

    def step_unless(self, broken: Tensor, schedule: Schedule, step: int) -> None:
        """Ours skip on the device, as PyTorch's fused optimisers do for its scaler, so the host need not wait."""
        if not self.are_ours and broken.item():
            return
        for optimizer in self.members:
            schedule.apply(optimizer, step)
            if self.are_ours:
                optimizer.found_inf = broken.float()  # type: ignore[attr-defined]
            optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        """By the parameters' names, so that it does not depend on how they are grouped."""
        by_name: dict[str, Any] = {}
        for optimizer in self.members:
            state = optimizer.state_dict()["state"]
            by_name |= {name: state.get(index, {}) for index, name in enumerate(self._names_in(optimizer))}
        # Some optimisers that users bring keep running values in their groups.
        groups = [] if self.are_ours else self.members[0].state_dict()["param_groups"]
        return {"parameters": by_name, "groups": groups}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        for optimizer in self.members:
            states = [stored["parameters"][name] for name in self._names_in(optimizer)]
            groups = stored["groups"] or optimizer.state_dict()["param_groups"]
            by_index = {index: state for index, state in enumerate(states) if state}
            optimizer.load_state_dict({"state": by_index, "param_groups": groups})

    def _names_in(self, optimizer: Optimizer) -> list[str]:
        return [self.names[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _groups(model: Detector, criterion: Any, names: dict[nn.Parameter, str], experiment: Experiment) -> list[Group]:
    """By `lr_factor` and by kind: a hidden `matrix`, another `weight`, a `bias`, or `other`. The first two decay."""
    modules = [*model.modules(), *(criterion.modules() if isinstance(criterion, nn.Module) else ())]
    weights = {
        parameter for module in modules if isinstance(module, DECAYED_LAYERS) for parameter in module.parameters()
    }
    by_class = {parameter for layer in model.class_layers() for parameter in layer.parameters()}
    members = defaultdict(list)
    for parameter, name in names.items():
        if name.rpartition(".")[2] == "bias":
            kind = "bias"
        elif parameter not in weights:
            kind = "other"
        elif _is_a_matrix(parameter) and parameter not in by_class:
            kind = "matrix"
        else:
            kind = "weight"
        members[kind, experiment.lr_factor(name)].append(parameter)
    decay = {"matrix": experiment.weight_decay, "weight": experiment.weight_decay, "bias": 0.0, "other": 0.0}
    return [
        {"params": parameters, "kind": kind, "lr_factor": factor, "weight_decay": decay[kind]}
        for (kind, factor), parameters in members.items()
    ]


def _is_a_matrix(weight: Tensor) -> bool:
    return weight.ndim > 1 and weight.shape[0] > BOX_NUMBERS and weight.shape[1] > 1


def _ours(groups: list[Group], settings: Optimisation) -> list[Optimizer]:
    if settings.optimizer == "sgd":
        return [_sgd(groups, settings)]
    matrices = [group for group in groups if settings.optimizer == "muon" and group["kind"] == "matrix"]
    rest = [group for group in groups if settings.optimizer != "muon" or group["kind"] != "matrix"]
    optimizers: list[Optimizer] = []
    if rest:
        optimizers.append(AdamW(rest, settings.lr, (settings.momentum, 0.999), fused=True))
    if matrices:
        optimizers.append(Muon(matrices, settings.lr, settings.momentum))
    return optimizers


def _sgd(groups: list[Group], settings: Optimisation) -> SGD:
    sgd = SGD(groups, settings.lr, settings.momentum, nesterov=settings.momentum > 0, fused=True)
    for group in sgd.param_groups:
        group["warms_momentum"] = settings.momentum > 0
        for parameter in group["params"]:  # or a skipped first step would leave the buffers unset
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


def _scheduled(optimizer: Optimizer, lr: float) -> Optimizer:
    """The schedule peaks at the rate that a user's optimiser was given, however they have grouped it."""
    for group in optimizer.param_groups:
        group["lr_factor"] = group.get("lr_factor", 1.0) * group["lr"] / lr
        group.setdefault("kind", "other")
    return optimizer
