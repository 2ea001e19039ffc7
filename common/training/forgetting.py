"""After fine-tuning: each class's score before and after, so that what the model has lost does not go unnoticed."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.data.records import Record, match_classes
from common.errors import UserError
from common.experiment import Experiment
from common.inference.detecting import detect_under
from common.inference.opening import open_split, own_data
from common.inference.predictor import Predictor
from common.scoring.matching import match
from common.scoring.metrics import average_precision
from common.store.checkpoint import load_checkpoint
from common.text import percent
from common.training.inputs import TrainingData

NOTABLE_LOSS = 0.05  # of AP50
EARLIER = "its earlier data"


class Change(NamedTuple):
    where: str
    name: str
    labels: int
    before: float | None  # AP50; None if that model lacks the class
    after: float | None


def changes_since(
    start: Path, tuned: Predictor, data: TrainingData, experiment: Experiment, machine: dict[str, Any]
) -> list[Change]:
    """On this run's validation images, and on the earlier model's if those are elsewhere."""
    checkpoint = load_checkpoint(start)
    if max(match_classes(checkpoint.description.classes, tuned.classes)) < 0:
        return []  # it was a start for another task
    earlier = Predictor.load(start, experiment, **machine)
    seen = data.leaked | data.twins.recognise(data.validation, checkpoint.trained_on)
    changes = _changes("this data", data.validation, seen, data.dataset.classes, earlier, tuned)

    sources = own_data(start, checkpoint)
    if not set(sources) <= set(experiment.sources) and all(source.exists() for source in sources):
        former = open_split(sources, checkpoint.data, checkpoint=checkpoint, run_folder=start.parent)
        seen = former.leaked | former.twins.recognise(former.records, data.trained_on)
        changes += _changes(EARLIER, former.records, seen, former.dataset.classes, earlier, tuned)
    return changes


def compare_with_start(
    start: Path, tuned: Predictor, data: TrainingData, experiment: Experiment, machine: dict[str, Any]
) -> list[Change]:
    """A run that has trained must not fail for want of this."""
    try:
        changes = changes_since(start, tuned, data, experiment, machine)
    except UserError as error:
        warnings.warn(f"There are no scores from before fine-tuning. {error}", stacklevel=1)
        return []
    for change in changes:
        if change.before is not None and change.before - (change.after or 0) >= NOTABLE_LOSS:
            fall = f"fell from {percent(change.before)} to {percent(change.after or 0)} AP50 on {change.where}"
            cure = " To keep it, train on both: --data OLD --data NEW." if change.where.startswith(EARLIER) else ""
            warnings.warn(f"{change.name} {fall}.{cure}", stacklevel=1)
    return changes


def change_rows(changes: Sequence[Change]) -> list[tuple[Any, ...]]:
    rows: list[tuple[Any, ...]] = [("class", "validated on", "labels", "AP50 before", "after", "change")]
    for where, name, labels, before, after in changes:
        difference = "-" if before is None or after is None else f"{100 * (after - before):+.1f}"
        rows.append((name, where, labels, percent(before), percent(after), difference))
    return rows


def _changes(
    where: str, records: list[Record], seen: np.ndarray, classes: list[str], *predictors: Predictor
) -> list[Change]:
    """On the images that neither model has `seen`. After folds there are none, but a loss still shows on the others."""
    if seen.all():
        where += " (trained on)"
    else:
        records = [record for record, was_seen in zip(records, seen) if not was_seen]
    scores = []
    for predictor in predictors:
        matches = match(records, detect_under(classes, predictor, records), len(classes))
        known = match_classes(classes, predictor.classes)
        scores.append([float(ap) if label >= 0 else None for ap, label in zip(average_precision(matches)[:, 0], known)])
    counts = [int(own.labelled[0].sum()) for own in matches]
    return [Change(where, *row) for row in zip(classes, counts, *scores) if row[1]]
