"""The training loop: the same one for a CPU, a GPU, and torchrun on any number of either."""

import sys
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from common import ranks
from common.data.loader import Batches
from common.data.workers import stream
from common.detector import Batch
from common.errors import UserError
from common.experiment import Experiment
from common.inference.detecting import detect_in_shares
from common.inference.network import batch_that_fits, deploy
from common.inference.predictor import Predictor
from common.scoring.operating import choose_thresholds
from common.scoring.scores import score
from common.settings import Wishes
from common.training.inputs import TrainingData
from common.training.logbook import Logbook
from common.training.run import Line, is_finished
from common.training.step import Learner

MAX_SKIPPED_IN_A_ROW = 20
CHECK_EVERY = 50  # updates between looks at the device, for the progress bar and for divergence


def fit(experiment: Experiment, learner: Learner, batches: Batches, data: TrainingData, logbook: Logbook) -> None:
    """From wherever the logbook stands until the run is finished."""
    runtime = learner.runtime
    first_epoch = len(logbook.history)
    first_step = logbook.epochs_trained * batches.per_epoch
    arriving = stream(batches, first_step, runtime.workers(experiment.workers), pinned=runtime.on_gpu)

    while not is_finished(logbook.history, experiment.epochs, experiment.patience):
        epoch = len(logbook.history)
        started = time.perf_counter()
        line = logbook.unvalidated or train_epoch(learner, arriving, epoch, logbook.verbose)
        if epoch == first_epoch:  # if validation is going to fail, it is now, and it must not cost the epoch
            logbook.save_unvalidated(line)

        wishes = Wishes() if experiment.is_final_of_folds else experiment.wishes  # which waits for its folds
        metrics, thresholds = validate(learner, data, logbook, batches.share, wishes)
        line = line | metrics | {"seconds": time.perf_counter() - started}
        logbook.save_epoch(line, thresholds)
        if ranks.leads():
            experiment.after_epoch(dict(line), learner.average.model, logbook.run.folder)


def train_epoch(learner: Learner, batches: Iterator[Batch], epoch: int, verbose: bool) -> Line:
    schedule = learner.schedule
    ranks.seed_epoch(schedule.settings.seed, epoch, learner.runtime.device)
    updates = list(schedule.updates(epoch))
    skipped_before = learner.skipped.item()
    losses: list[dict[str, Tensor]] = []
    started = time.perf_counter()

    shown = verbose and ranks.leads() and sys.stderr.isatty()
    with tqdm(updates, f"epoch {epoch + 1}", leave=False, unit="update", disable=not shown) as progress:
        for count, steps in enumerate(progress, 1):
            losses += learner.update(batches, steps)
            if count % CHECK_EVERY == 0 or count == len(updates):
                progress.set_postfix({name: loss.item() for name, loss in losses[-1].items()})
                _stop_if_diverged(learner, epoch)

    return {
        "epoch": epoch + 1,
        "updates": learner.updates,
        **{f"loss/{name}": mean for name, mean in _mean_of_finite(losses).items()},
        "lr": schedule.lr(updates[-1][-1]),
        "skipped_steps": int(learner.skipped.item() - skipped_before),
        "images_per_s": schedule.steps_per_epoch * schedule.settings.batch_size / (time.perf_counter() - started),
    }


def validate(
    learner: Learner, data: TrainingData, logbook: Logbook, share: int, wishes: Wishes
) -> tuple[Line, list[float]]:
    """The averaged model's metrics and thresholds. A rank takes no more images at a time than it trains on."""
    description = logbook.description
    batch_size = batch_that_fits(share, description.preprocessing.size, learner.runtime.on_gpu)
    network = deploy(learner.average.model, learner.runtime, half_turn=description.half_turn)
    predictor = Predictor(network, description, batch_size)
    detections = detect_in_shares(predictor, data.validation)
    matches, metrics = score(data.validation, detections, data.dataset.classes, data.leaked)
    return metrics, choose_thresholds(data.validation, detections, matches, wishes)


def _mean_of_finite(losses: list[dict[str, Tensor]]) -> dict[str, float]:
    """Over the epoch and the ranks. A criterion may leave a loss out of some batches."""
    own_names = [name for batch in losses for name in batch]
    names = dict.fromkeys(name for rank_names in ranks.gather([*dict.fromkeys(own_names)]) for name in rank_names)
    absent = next(iter(losses[0].values())).new_full((), torch.nan)
    table = torch.stack([torch.stack([batch.get(name, absent) for batch in losses]) for name in names])
    means = table.where(table.isfinite(), torch.nan).nanmean(1).nan_to_num(0)
    return dict(zip(names, ranks.mean(means).tolist()))


def _stop_if_diverged(learner: Learner, epoch: int) -> None:
    count = int(learner.skipped_in_a_row.item())
    if count >= MAX_SKIPPED_IN_A_ROW:
        raise UserError(
            f"The loss or its gradient was not finite for {count} steps in a row in epoch {epoch + 1}; the "
            "checkpoints of earlier epochs are intact. Try a lower lr, or precision=fp32."
        )
