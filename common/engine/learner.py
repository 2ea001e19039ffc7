"""A training step: gradients, their exchange between ranks, clipping, the update and the moving average.

Nothing here reads a value back from the device, so the host runs ahead of it. Even skipping a non-finite step is
decided on the device. Gradients lie in one buffer and cross the ranks in one all-reduce an update, which needs no
hooks, cannot hang on an unused parameter and works under CUDA graphs.
"""

from typing import Any

import torch
from torch import Tensor

from common.data.loader import Batch
from common.detector import Detector, Targets
from common.engine.average import MovingAverage
from common.engine.flat import flatten, flatten_model
from common.engine.graphs import Accelerated
from common.engine.optim import Schedule, build_optimizers
from common.engine.runtime import Runtime, mean_over_ranks

COMPILE_REPAID_AFTER = 30_000  # steps on a GPU
SCALE_GROWTH = 2 ** (1 / 2000)  # fp16's loss scale doubles over 2000 good steps, and halves on an overflow


class Learner:
    def __init__(self, model: Detector, schedule: Schedule, runtime: Runtime) -> None:
        self.schedule, self.runtime, self.experiment = schedule, runtime, schedule.experiment
        self.model = model.to(runtime.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.average = MovingAverage(self.model)
        self.weights, self.statistics = flatten_model(self.model)
        self.good_statistics = self.statistics.clone()

        slots = [torch.zeros_like(parameter) for parameter in self.model.parameters()]
        self.gradient = flatten(slots)
        for parameter, slot in zip(self.model.parameters(), slots):
            parameter.grad = slot
        self.optimizers = build_optimizers(self.model, self.experiment)
        self.criterion = self.experiment.build_criterion()

        long_run = runtime.on_gpu and self.experiment.epochs * schedule.steps_per_epoch >= COMPILE_REPAID_AFTER
        compiled = long_run if self.experiment.compile is None else self.experiment.compile
        self.forward = Accelerated(self.model, compiled, graphs=runtime.on_gpu and self.experiment.cuda_graphs)
        self.loss_scale = torch.tensor(256.0 if runtime.precision == "fp16" else 1.0, device=runtime.device)
        self.skipped = torch.zeros((), device=runtime.device)
        self.skipped_in_a_row = torch.zeros((), device=runtime.device)
        self.pending_batches = self.updates = 0

    def step(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """Learn from one batch. An epoch always ends on an update, so a checkpoint holds no half-made gradient."""
        losses = self.accumulate(batch, self.schedule.progress(step))
        ends_epoch = (step + 1) % self.schedule.steps_per_epoch == 0
        if ends_epoch or self.pending_batches >= self.schedule.batches_per_update(step):
            self.update(step)
        return losses

    def accumulate(self, batch: Batch, progress: float = 0.0) -> dict[str, Tensor]:
        images = self.runtime.to_input(batch.images)
        targets = Targets(*(tensor.to(self.runtime.device, non_blocking=True) for tensor in batch.targets))
        prompts = self.model.prompts(targets, self.experiment.size)
        with self.runtime.autocast():
            outputs = self.forward(images, *prompts)
        losses = self.criterion(outputs, targets)
        total = torch.stack([loss * self.experiment.loss_factor(name, progress) for name, loss in losses.items()]).sum()
        (total * self.loss_scale).backward()
        self.gradient[:1] += 0 * total.detach()  # a non-finite loss must spoil the step even if no gradient shows it
        self.pending_batches += 1
        return {name: loss.detach() for name, loss in losses.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        mean_over_ranks(self.gradient)
        mean_over_ranks(self.statistics)
        finite = self._scale_and_clip() & self.statistics.sum().isfinite()  # the same on every rank
        self.statistics.copy_(self.statistics.where(finite, self.good_statistics))
        self.good_statistics.copy_(self.statistics)

        skip = (~finite).float()
        with self.runtime.autocast():
            for optimizer in self.optimizers:
                self.schedule.apply(optimizer, step)
                optimizer.found_inf = skip  # type: ignore[attr-defined]
                optimizer.step()
        self.gradient.zero_()
        self.skipped += skip
        self.skipped_in_a_row.add_(1).mul_(skip)
        if self.runtime.precision == "fp16":
            self.loss_scale.mul_(torch.where(finite, SCALE_GROWTH, 0.5))

        self.updates += 1
        self.average.update(self.weights, self.statistics, self.pending_batches, self.schedule.ema_decay(self.updates))
        self.pending_batches = 0

    def _scale_and_clip(self) -> Tensor:
        """Turn the accumulated mean over ranks into the step's gradient. Returns whether it was finite."""
        settings = self.experiment
        images = settings.batch_size * self.runtime.world_size
        weight = (images if settings.loss_reduction == "sum" else 1 / self.pending_batches) / self.loss_scale
        norm = self.gradient.dot(self.gradient).sqrt() * weight
        self.gradient.mul_(weight * (settings.clip_norm / (norm + 1e-6)).clamp(max=1)).nan_to_num_(0, 0, 0)
        return norm.isfinite()

    def state_dict(self) -> dict[str, Any]:
        """All but the moving average, which a checkpoint holds as its weights."""
        return {
            "model": self.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "starting_statistics": self.average.start,
            "updates": self.updates,
            "counters": torch.stack([self.loss_scale, self.skipped, self.skipped_in_a_row]),
        }

    def load_state_dict(self, state: dict[str, Any], average: dict[str, Tensor]) -> None:
        self.model.load_state_dict(state["model"])
        self.average.model.load_state_dict(average)
        self.average.start.copy_(state["starting_statistics"])
        self.good_statistics.copy_(self.statistics)
        for optimizer, stored in zip(self.optimizers, state["optimizers"]):
            optimizer.load_state_dict(stored)
        self.updates = state["updates"]
        loss_scale, self.skipped, self.skipped_in_a_row = state["counters"].to(self.runtime.device)
        if self.runtime.precision == "fp16":
            self.loss_scale = loss_scale
