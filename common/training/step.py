"""One update: gradients over one or more batches, clipping, the optimiser's step and the moving average.

Nothing here reads a value back from the device, so the host runs ahead of it. Even skipping a non-finite update is
decided on the device.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from common.detector import Batch, Criterion, Detector
from common.errors import UserError
from common.experiment import Experiment
from common.graphs import Accelerated
from common.runtime import Runtime
from common.store.blueprint import Blueprint
from common.training import parallel
from common.training.average import MovingAverage
from common.training.freezing import start_training
from common.training.optimisers import Optimisers
from common.training.schedule import Schedule
from common.training.statistics import RunningStatistics

FIRST_LOSS_SCALE = 256.0  # for fp16


class Objective(nn.Module):
    """A batch -> its named losses. Holding the criterion beside the model lets DDP exchange the gradients of both."""

    def __init__(self, model: Detector, criterion: Criterion, runtime: Runtime, compiled: bool, graphs: bool) -> None:
        super().__init__()
        self.model = model
        self.criterion = criterion
        self.runtime = runtime
        self.run_model = Accelerated(model, compiled, graphs)
        self.norm_context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        images = self.runtime.to_input(batch.pixels)
        prompts = self.model.prompts(batch.targets, (images.shape[2], images.shape[3]))
        with self.runtime.autocast(), self.norm_context():
            outputs = self.run_model(images, *prompts)
        losses = self.criterion(tree_map_only(Tensor, _in_fp32, outputs), batch)
        if not isinstance(losses, dict) or not all(torch.is_tensor(x) and x.numel() == 1 for x in losses.values()):
            raise UserError("A criterion must return a dict of named losses, each a tensor with one number.")
        return {name: loss.reshape(()) for name, loss in losses.items()}


class Learner:
    def __init__(self, model: Detector, experiment: Experiment, schedule: Schedule, runtime: Runtime) -> None:
        self.model = model
        self.schedule = schedule
        self.runtime = runtime
        self.graphs = runtime.uses_graphs(experiment.cuda_graphs, Blueprint.of_model(experiment).is_tested)

        self.criterion = experiment.build_criterion()
        objective = Objective(model, self.criterion, runtime, bool(experiment.compile), self.graphs)
        objective.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        start_training(model, self.criterion, experiment)
        self.average = MovingAverage(model)
        self.statistics = RunningStatistics(model)
        self.optimisers = Optimisers(model, self.criterion, experiment)
        if parallel.synchronises(experiment.sync_batchnorm, experiment.batch_size):
            objective.norm_context = parallel.synchronise_norms(model, runtime.device)
        self.objective = parallel.distribute(objective, runtime.device, Blueprint.of_experiment(experiment).is_tested)

        first_scale = FIRST_LOSS_SCALE / self._loss_weight(batches=1)
        self.scaler = torch.amp.GradScaler(runtime.device.type, first_scale, enabled=runtime.precision == "fp16")
        if self.graphs:  # a captured backward pass adds into gradients that stay where they are
            for parameter in self.optimisers.parameters:
                parameter.grad = torch.zeros_like(parameter)
        self.updates = 0
        self.skipped = torch.zeros((), device=runtime.device)
        self.skipped_in_a_row = torch.zeros((), device=runtime.device)

    def update(self, batches: Iterator[Batch], steps: range) -> list[dict[str, Tensor]]:
        """Learn from a batch for each step, and return their losses."""
        losses = []
        for step in steps:
            with parallel.exchanging(self.objective, gradients=step == steps[-1]):
                losses.append(self.backward(next(batches), self._loss_weight(len(steps))))

        for optimizer in self.optimisers.members:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(self.optimisers.parameters, self.schedule.settings.clip_norm, foreach=True)
        self.statistics.average_over_ranks()
        broken = ~(norm.isfinite() & self.statistics.are_finite())  # the same on every rank
        with self.runtime.autocast() if self.optimisers.are_ours else contextlib.nullcontext():  # for Muon's products
            self.optimisers.step_unless(broken, self.schedule, steps[-1])
        self.scaler.update()
        for optimizer in self.optimisers.members:
            optimizer.zero_grad(set_to_none=not self.graphs)
        self.statistics.keep_unless(broken)

        self.updates += 1
        self.skipped += broken
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * broken
        self.average.update(self.statistics.values, len(steps), self.schedule.ema_decay(self.updates))
        return losses

    def backward(self, batch: Batch, weight: float) -> dict[str, Tensor]:
        losses = self.objective(batch.map(self.runtime.to_device))
        total = torch.stack(list(losses.values())).sum()
        spoiler = 0 * total.detach()  # NaN if the loss is not finite, which must show even where no gradient does
        self.scaler.scale(total * (weight + spoiler)).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def state_dict(self) -> dict[str, Any]:
        """All but the averaged model, which a checkpoint holds as its weights."""
        return {
            "model": self.model.state_dict(),
            "criterion": self.criterion.state_dict() if isinstance(self.criterion, nn.Module) else {},
            "optimizers": self.optimisers.state_dict(),
            "average": self.average.state_dict(),
            "scaler": self.scaler.state_dict(),
            "updates": self.updates,
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
        }

    def load_state_dict(self, state: dict[str, Any], average: dict[str, Tensor]) -> None:
        self.model.load_state_dict(state["model"])
        if state["criterion"] and isinstance(self.criterion, nn.Module):
            self.criterion.load_state_dict(state["criterion"])
        self.optimisers.load_state_dict(state["optimizers"])
        self.average.load_state_dict(state["average"], average)
        self.statistics.last_good.copy_(self.statistics.values)
        if state["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(state["scaler"])
        self.updates = state["updates"]
        self.skipped.copy_(state["skipped"])
        self.skipped_in_a_row.copy_(state["skipped_in_a_row"])

    def _loss_weight(self, batches: int) -> float:
        """A criterion gives the mean over a batch's images."""
        settings = self.schedule.settings
        return settings.batch_size if settings.loss_reduction == "sum" else 1 / batches


def _in_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
