"""The training loop: the same one for a CPU, a GPU, and torchrun on any number of either."""

import dataclasses
import hashlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.data.loader import Batch, Batches
from common.data.records import Dataset, Record
from common.data.source import ImageSource, cache_budget
from common.detector import Detector
from common.engine.checkpoint import Checkpoint, load_checkpoint, transfer
from common.engine.learner import Learner
from common.engine.optim import Schedule
from common.engine.run_folder import Plan, RunFolder
from common.engine.runtime import Runtime, mean_over_ranks
from common.errors import UserError
from common.evaluation.evaluate import detect_split, score
from common.evaluation.operating import choose_thresholds
from common.inference.loading import for_inference
from common.inference.predictor import Predictor

MAX_SKIPPED_IN_A_ROW = 20
CHECK_EVERY = 50  # steps between looks at the device, for the progress bar and for divergence


def train(
    plan: Plan,
    dataset: Dataset,
    records: list[Record],
    leaked: np.ndarray,
    model: Detector,
    run: RunFolder,
    runtime: Runtime,
) -> list[dict[str, Any]]:
    """Train on `records`, from the run's last.pt if it has one. Returns a line of metrics for each epoch."""
    experiment, validation = plan.experiment, dataset.split(plan.experiment.validate_on)
    workers = runtime.workers(experiment.workers)
    source = ImageSource(records, experiment, cache_budget(experiment, workers, runtime.local_ranks))
    batches = Batches(source, dataset.classes, experiment, runtime.rank, runtime.world_size)
    learner = Learner(model, Schedule(experiment, batches.per_epoch, runtime.world_size), runtime)

    history, fingerprint = [], _fingerprint(records + validation, dataset.classes)
    if run.last.exists():
        last = load_checkpoint(run.last, experiment)
        if last.training["data"] != fingerprint:
            raise UserError(f"The data changed since {run.last} was written. Start anew with --weights.")
        learner.load_state_dict(last.training["learner"], last.weights)
        history = last.training["history"]
    if runtime.leads:
        run.write_plan(plan)
        run.write_history(history)
        board = SummaryWriter(str(run.path), purge_step=len(history) + 1)
    stream = batches.stream(len(history) * batches.per_epoch, workers, pinned=runtime.on_gpu)

    for epoch in range(len(history), experiment.epochs):
        started = time.perf_counter()
        line = {"epoch": epoch + 1} | train_epoch(learner, stream, epoch)
        line["images_per_s"] = len(batches.order(epoch)) / (time.perf_counter() - started)

        predictor = Predictor.of(learner.average.model, for_inference(experiment), dataset.classes, runtime)
        matches, metrics = score(validation, detect_split(predictor, validation, runtime), dataset.classes, leaked)
        line |= metrics | {"seconds": time.perf_counter() - started}
        is_best = all(fitness(line) > fitness(earlier) for earlier in history)
        history.append(line)
        if not runtime.leads:
            continue
        checkpoint = Checkpoint(
            experiment,
            dataset.classes,
            learner.average.model.state_dict(),
            dataset.category_ids,
            dataset.cut,
            choose_thresholds(matches, experiment.required_recall),
            line,
        )
        if is_best:  # before last.pt: a kill between the two then only repeats the epoch
            checkpoint.save(run.best)
        training = {"learner": learner.state_dict(), "history": history, "data": fingerprint}
        dataclasses.replace(checkpoint, training=training).save(run.last)
        run.write_history(history)
        for name, value in line.items():
            if name != "epoch" and value is not None:
                board.add_scalar(name, value, epoch + 1)
        board.flush()
        print(_summary(line, experiment.epochs, is_best), flush=True)
    if runtime.leads:
        board.close()
    return history


def train_epoch(learner: Learner, stream: Iterator[Batch], epoch: int) -> dict[str, Any]:
    schedule, runtime = learner.schedule, learner.runtime
    # Dropout and denoising draw from this stream. Seeding it by the epoch is what lets a resumed run repeat them.
    torch.manual_seed(np.random.SeedSequence([schedule.experiment.seed, epoch, runtime.rank]).generate_state(1)[0])
    steps = range(epoch * schedule.steps_per_epoch, (epoch + 1) * schedule.steps_per_epoch)
    skipped_before, seen = learner.skipped.item(), list[Tensor]()
    quiet = not (runtime.leads and sys.stderr.isatty())
    with tqdm(steps, f"epoch {epoch + 1}", leave=False, unit="batch", disable=quiet) as progress:
        for step in progress:
            losses = learner.step(next(stream), step)
            seen.append(torch.stack(list(losses.values())))
            if (step + 1) % CHECK_EVERY == 0 or step == steps[-1]:
                progress.set_postfix(dict(zip(losses, seen[-1].tolist())))
                _stop_if_diverged(learner, epoch)
    table = torch.stack(seen)
    means = mean_over_ranks(table.where(table.isfinite(), torch.nan).nanmean(0).nan_to_num(0)).tolist()
    return {f"loss/{name}": mean for name, mean in zip(losses, means)} | {
        "lr": schedule.lr(steps[-1]),
        "skipped_steps": int(learner.skipped.item() - skipped_before),
    }


def starting_model(plan: Plan, classes: list[str], records: list[Record], runtime: Runtime) -> Detector:
    """The same seed gives every rank the same weights."""
    torch.manual_seed(plan.experiment.seed)
    model = plan.experiment.build_model(len(classes))
    plan.experiment.initialise(model, records)
    if plan.weights:
        report = transfer(load_checkpoint(Path(plan.weights), plan.experiment), model, classes)
        if runtime.leads:
            print(f"Weights: {plan.weights}. {report}")
    return model


def fitness(line: dict[str, Any]) -> float:
    """What best.pt is best at."""
    return line["map50"] + line["map"]


def _stop_if_diverged(learner: Learner, epoch: int) -> None:
    if (count := int(learner.skipped_in_a_row.item())) >= MAX_SKIPPED_IN_A_ROW:
        raise UserError(
            f"The loss or its gradient was not finite for {count} steps in a row in epoch {epoch + 1}; the "
            "checkpoints of earlier epochs are intact. Try a lower lr, or precision=fp32."
        )


def _fingerprint(records: list[Record], classes: list[str]) -> str:
    digest = hashlib.sha256(ascii(classes).encode())
    for record in records:
        digest.update(ascii(record.path.name).encode() + record.boxes.tobytes() + record.labels.tobytes())
    return digest.hexdigest()


def _summary(line: dict[str, Any], epochs: int, is_best: bool) -> str:
    losses = "  ".join(f"{name[5:]} {value:.3f}" for name, value in line.items() if name.startswith("loss/"))
    text = f"epoch {line['epoch']:>{len(str(epochs))}}/{epochs}  {losses}"
    text += f"  mAP50 {100 * line['map50']:4.1f}  mAP50:95 {100 * line['map']:4.1f}"
    if line.get("unseen_map50") is not None:
        text += f"  (unseen {100 * line['unseen_map50']:.1f} / {100 * line['unseen_map']:.1f})"
    text += f"  {line['images_per_s']:.0f} images/s"
    if line["skipped_steps"]:
        text += f"  skipped {line['skipped_steps']} non-finite steps"
    return text + ("  best" if is_best else "")
