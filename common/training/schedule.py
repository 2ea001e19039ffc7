"""Everything that changes over a run, as functions of the step, which counts batches. No rank count enters here."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch.optim import Optimizer

from common.settings import Optimisation


@dataclass(frozen=True)
class Schedule:
    settings: Optimisation
    steps_per_epoch: int

    def progress(self, step: int) -> float:
        return step / (self.settings.epochs * self.steps_per_epoch)

    def warmed(self, step: int) -> float:
        """From 0 to 1 over the warm-up."""
        length = max(self.settings.warmup_epochs * self.steps_per_epoch, self.settings.warmup_steps)
        return min(1.0, step / length) if length else 1.0

    def lr(self, step: int, factor: float = 1.0, bias: bool = False) -> float:
        settings = self.settings
        remaining = (1 + math.cos(math.pi * self.progress(step))) / 2
        cosine = factor * settings.lr * _between(settings.final_lr, 1, remaining)
        start = settings.warmup_bias_lr * min(1, factor) if bias else 0  # a part that is slowed starts slowly too
        return _between(start, cosine, self.warmed(step))

    def momentum(self, step: int) -> float:
        return _between(self.settings.warmup_momentum, self.settings.momentum, self.warmed(step))

    def batches_per_update(self, step: int) -> int:
        full = self.settings.images_per_step / self.settings.batch_size
        return max(1, round(_between(1, full, self.warmed(step))))

    def updates(self, epoch: int) -> Iterator[range]:
        """The steps of each update. An epoch always ends on one, so a checkpoint holds no half-made gradient."""
        first = epoch * self.steps_per_epoch
        end = first + self.steps_per_epoch
        for step in range(first, end):
            steps = range(first, step + 1)
            if len(steps) >= self.batches_per_update(step) or steps.stop == end:
                yield steps
                first = steps.stop

    def ema_decay(self, updates: int) -> float:
        if self.settings.ema_horizon:
            return 1 - 1 / (1 + self.settings.ema_horizon * updates)
        return self.settings.ema_decay * (1 - math.exp(-updates / self.settings.ema_ramp))

    def apply(self, optimizer: Optimizer, step: int) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.lr(step, group["lr_factor"], group["kind"] == "bias")
            if group.get("warms_momentum"):
                group["momentum"] = self.momentum(step)


def _between(start: float, end: float, share: float) -> float:
    return start + (end - start) * share
