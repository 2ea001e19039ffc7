"""Parameter groups, optimisers and the schedule."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from common.detector import Detector
from common.engine.muon import Muon
from common.experiment import Experiment

DECAYED_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear, nn.Embedding)


def build_optimizers(model: Detector, experiment: Experiment) -> list[Optimizer]:
    """One optimiser; or Muon for the hidden matrices and AdamW for the rest. All are fused or batched."""
    class_layers = model.class_layers()

    def kind_of(module: nn.Module, name: str, parameter: nn.Parameter) -> str:
        if name == "weight" and isinstance(module, DECAYED_LAYERS):
            hidden_matrix = min(parameter.shape[:2]) > 1 and module not in class_layers
            return "muon" if hidden_matrix and experiment.optimizer == "muon" else "weight"
        return "bias" if name == "bias" else "other"

    members = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            members[kind_of(module, name, parameter), experiment.lr_factor(f"{path}.{name}")].append(parameter)
    groups = [
        {
            "params": parameters,
            "kind": kind,
            "lr_factor": factor,
            "weight_decay": experiment.weight_decay if kind in ("muon", "weight") else 0.0,
        }
        for (kind, factor), parameters in members.items()
    ]
    if experiment.optimizer == "sgd":
        sgd = SGD(groups, experiment.lr, experiment.momentum, nesterov=experiment.momentum > 0, fused=True)
        for parameter in model.parameters():  # or a skipped first step would leave the buffers unset
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return [sgd]
    matrices, rest = ([group for group in groups if (group["kind"] == "muon") is wanted] for wanted in (True, False))
    adamw = AdamW(rest, experiment.lr, (experiment.momentum, 0.999), fused=True)
    return [adamw, Muon(matrices, experiment.lr, experiment.momentum)] if matrices else [adamw]


@dataclass(frozen=True)
class Schedule:
    """Everything that changes over a run, as functions of the step (counted in batches)."""

    experiment: Experiment
    steps_per_epoch: int
    world_size: int = 1

    def progress(self, step: int) -> float:
        return step / (self.experiment.epochs * self.steps_per_epoch)

    def warmed(self, step: int) -> float:
        """From 0 to 1 over the warm-up."""
        length = max(self.experiment.warmup_epochs * self.steps_per_epoch, self.experiment.warmup_steps)
        return min(1.0, step / length) if length else 1.0

    def lr(self, step: int, factor: float = 1.0, bias: bool = False) -> float:
        settings = self.experiment
        remaining = (1 + math.cos(math.pi * self.progress(step))) / 2
        cosine = factor * settings.lr * _between(settings.final_lr, 1, remaining)
        return _between(settings.warmup_bias_lr if bias else 0, cosine, self.warmed(step))

    def momentum(self, step: int) -> float:
        return _between(self.experiment.warmup_momentum, self.experiment.momentum, self.warmed(step))

    def batches_per_update(self, step: int) -> int:
        full = self.experiment.images_per_step / (self.experiment.batch_size * self.world_size)
        return max(1, round(_between(1, full, self.warmed(step))))

    def ema_decay(self, updates: int) -> float:
        if self.experiment.ema_horizon:
            return 1 - 1 / (1 + self.experiment.ema_horizon * updates)
        return self.experiment.ema_decay * (1 - math.exp(-updates / self.experiment.ema_ramp))

    def apply(self, optimizer: Optimizer, step: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.lr(step, group["lr_factor"], group["kind"] == "bias")
            if isinstance(optimizer, SGD) and self.experiment.momentum:
                group["momentum"] = self.momentum(step)


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share
