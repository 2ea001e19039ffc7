"""`evaluate`: detect on every image of a split exactly once, and score what was found."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import ranks
from common.data.coco_files import read_results, write_labels, write_results
from common.data.records import Dataset, Detections, Record, match_classes
from common.data.splits import cut_splits, held_out_before, read_backgrounds, read_checked
from common.errors import UserError
from common.experiment import Experiment
from common.files import DEMO_DATA, require_path
from common.inference.loading import open_network
from common.inference.predictor import Predictor
from common.overrides import override
from common.scoring.matching import detections_needed, match
from common.scoring.metrics import score_curve
from common.scoring.operating import DEFAULT_THRESHOLD, choose_thresholds
from common.scoring.scores import full_report
from common.settings import DataSettings
from common.store.blueprint import Supplied
from common.store.checkpoint import Checkpoint


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]  # what `evaluate --json` writes
    dataset: Dataset
    records: list[Record]  # the images that were scored
    detections: list[Detections]  # for each, down to the lowest score, under the data set's classes

    def save_detections(self, path: str | Path) -> None:
        write_results(Path(path), self.dataset, self.records, self.detections)

    def save_labels(self, path: str | Path) -> None:
        write_labels(Path(path), self.dataset, self.records)


def evaluate(
    weights: str | Path | None = None,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    detections: str | Path | None = None,
    good: str | Path | None = None,
    calibrate: str | Path | None = None,
    experiment: Supplied = None,
    **settings: Any,
) -> Evaluation:
    """Score a checkpoint or an export, by default on its own data; or else a COCO results file of `detections`.

    `good` is a folder of good parts to add. `calibrate` is where to save the checkpoint with thresholds chosen anew.
    """
    if bool(weights) == bool(detections):
        raise UserError("Give either --weights or --detections.")
    if calibrate and (not weights or Path(weights).suffix.lower() == ".onnx"):
        raise UserError("--calibrate needs a checkpoint in --weights. Export it again afterwards.")
    if detections:
        return _evaluate_results(Path(detections), data, override(Experiment(), settings), split, good)

    assert weights is not None
    wishes: dict[str, Any] = {key: settings.pop(key) for key in ("required_recall", "group") if key in settings}
    network, checkpoint, batch_size = open_network(Path(weights), experiment, settings)
    predictor = Predictor(network, checkpoint.description, batch_size)
    data_settings = override(checkpoint.data, wishes)
    demo = Path(weights).parent / DEMO_DATA
    if data is None and not data_settings.data and demo.exists():
        data = demo
    dataset, split, leaked = open_split(data, data_settings, split, good, checkpoint)
    make_room(predictor, dataset.split(split), settings)
    if calibrate or data_settings.required_recall != checkpoint.data.required_recall:
        predictor.thresholds = _thresholds_from_val(predictor, dataset, data_settings.required_recall)
    if calibrate:
        _calibrated(checkpoint, predictor.thresholds, data_settings.required_recall).save(Path(calibrate))
    return score_predictor(predictor, dataset, split, leaked)


def open_split(
    data: str | Path | None,
    settings: DataSettings,
    split: str | None = None,
    good: str | Path | None = None,
    checkpoint: Checkpoint | None = None,
    whole: bool = False,
) -> tuple[Dataset, str, np.ndarray]:
    """The data set, the split to score, and which of its images leak.

    A set in one piece is scored `whole` if so asked, or if a checkpoint held none of it out.
    """
    if data is None and not settings.data:
        raise UserError("Name the data set with --data.")
    dataset, twins = read_checked(require_path(settings.data if data is None else data, "data set"), settings.group)
    cut = checkpoint.cut if checkpoint else {}
    whole = whole or bool(checkpoint and not held_out_before(dataset, twins, cut))
    if whole and not split and len(dataset.splits) == 1:
        split = next(iter(dataset.splits))
    else:
        cut_splits(dataset, twins, settings, cut)
        split = split or ("val" if "val" in dataset.splits else settings.validate_on)
    leaked = twins.leaked(dataset, split, checkpoint.trained_on if checkpoint else None)
    if good:
        good_parts = read_backgrounds(require_path(good, "folder"), dataset)
        for record in good_parts:
            record.image_id = str(record.path)
        dataset.splits[split] = dataset.split(split) + good_parts
        leaked = np.concatenate([leaked, np.zeros(len(good_parts), bool)])
    return dataset, split, leaked


def make_room(predictor: Predictor, records: Sequence[Record], settings: dict[str, Any]) -> None:
    """Crowded images lift the cap on detections, unless the user has set one."""
    if "max_detections" not in settings:
        predictor.max_detections = max(predictor.max_detections, detections_needed(records))


def score_predictor(predictor: Predictor, dataset: Dataset, split: str, leaked: np.ndarray) -> Evaluation:
    """A class that only the model has joins the data's, since its detections reject parts like any others."""
    dataset = dataset.with_classes(predictor.classes)
    detections = detect_as(dataset.classes, predictor, dataset.split(split))
    known = match_classes(dataset.classes, predictor.classes)
    thresholds = [predictor.thresholds[label] if label >= 0 else DEFAULT_THRESHOLD for label in known]
    return _scored(dataset, split, detections, leaked, thresholds)


def detect_as(classes: list[str], predictor: Predictor, records: Sequence[Record]) -> list[Detections]:
    """Detections under a data set's classes, which are matched to the model's by name."""
    known = match_classes(classes, predictor.classes)
    labelled = np.unique(np.concatenate([record.labels for record in records]))
    unknown = [classes[label] for label in labelled if known[label] < 0]
    if unknown:
        raise UserError(
            f"The model does not know {', '.join(unknown)}: its classes are {', '.join(predictor.classes)}. "
            "Classes are matched by name, so name them alike in the data set's classes.txt or data.yaml."
        )
    theirs = np.array(match_classes(predictor.classes, classes))
    return [
        found._replace(labels=theirs[found.labels]).where(theirs[found.labels] >= 0)
        for found in predictor.all_detections(record.path for record in records)
    ]


def detect_in_shares(predictor: Predictor, records: Sequence[Record]) -> list[Detections]:
    """The ranks take whole batches in turn, and each gets all the detections."""
    owners = np.arange(len(records)) // predictor.batch_size % ranks.world_size()
    paths = [record.path for record, owner in zip(records, owners) if owner == ranks.rank()]
    shares = [iter(share) for share in ranks.gather(predictor.all_detections(paths))]
    return [next(shares[owner]) for owner in owners]


def _evaluate_results(
    path: Path, data: str | Path | None, settings: DataSettings, split: str | None, good: str | Path | None
) -> Evaluation:
    """Results on the val split that we would cut, as our own are, are scored there; others on the whole set."""
    dataset, name, leaked = open_split(data, settings, split, good, whole=True)
    found = read_results(path, dataset, dataset.split(name))
    if not split and list(dataset.splits) == ["train"]:
        with contextlib.suppress(UserError):  # no val can be cut, or the results reach beyond it
            cut_dataset, cut_name, cut_leaked = open_split(data, settings, split, good)
            on_val = read_results(path, cut_dataset, cut_dataset.split(cut_name))
            if sum(len(each.labels) > 0 for each in on_val) > len(on_val) / 2:
                dataset, name, leaked, found = cut_dataset, cut_name, cut_leaked, on_val
    return _scored(dataset, name, found, leaked, [DEFAULT_THRESHOLD] * len(dataset.classes))


def warn_of_missed_recall(reached: dict[str, float | None], required_recall: float) -> None:
    for name, recall in reached.items():
        if recall is not None and recall < required_recall:
            warnings.warn(f"{name} reaches only {recall:.0%} recall in validation, at any threshold.", stacklevel=1)


def _scored(
    dataset: Dataset, split: str, detections: list[Detections], leaked: np.ndarray, thresholds: list[float]
) -> Evaluation:
    metrics = full_report(dataset, split, detections, leaked, thresholds)
    return Evaluation(metrics, dataset, dataset.split(split), detections)


def _thresholds_from_val(predictor: Predictor, dataset: Dataset, required_recall: float) -> list[float]:
    """Thresholds are always chosen on val, whichever split is scored. A class that it lacks keeps its own."""
    records = dataset.split("val")
    matches = match(records, detect_as(dataset.classes, predictor, records), len(dataset.classes))
    chosen = choose_thresholds(matches, required_recall)
    thresholds = list(predictor.thresholds)
    for label, index in enumerate(match_classes(predictor.classes, dataset.classes)):
        if index < 0 or not matches[index].labelled.any():
            continue
        thresholds[label] = chosen[index]
        warn_of_missed_recall({dataset.classes[index]: score_curve(matches[index]).recall[0]}, required_recall)
    return thresholds


def _calibrated(checkpoint: Checkpoint, thresholds: list[float], required_recall: float) -> Checkpoint:
    description = dataclasses.replace(checkpoint.description, thresholds=thresholds)
    recipe = checkpoint.recipe and checkpoint.recipe.changed({"required_recall": required_recall})
    return dataclasses.replace(checkpoint, description=description, recipe=recipe)
