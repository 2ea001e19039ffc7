"""`evaluate`: detect on every image of a split exactly once, and score what was found."""

import contextlib
import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from common.data.coco_files import read_results, write_labels, write_results
from common.data.records import Dataset, Detections, Record, match_classes
from common.errors import UserError
from common.experiment import Experiment
from common.inference.detecting import detect_as, make_room
from common.inference.loading import open_network
from common.inference.opening import Data, Split, open_split, own_data
from common.inference.out_of_fold import detect_out_of_fold, fold_checkpoints, fold_scores, leaked_out_of_fold
from common.inference.predictor import Predictor, require_threshold
from common.overrides import override, values_of
from common.scoring.matching import match
from common.scoring.operating import DEFAULT_THRESHOLD, choose_thresholds, goes_by_part
from common.scoring.scores import full_report
from common.settings import DataSettings, Wishes, names_of
from common.store.blueprint import Supplied
from common.store.checkpoint import Checkpoint


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, Any]  # what `evaluate --json` writes
    dataset: Dataset
    records: list[Record]  # the images that were scored
    detections: list[Detections]  # for each, down to the lowest score, under the data set's classes
    wishes: Wishes = Wishes()  # that the thresholds were chosen for

    @property
    def thresholds(self) -> list[float]:
        return [scores["threshold"] for scores in self.metrics["classes"].values()]

    def save_detections(self, path: str | Path) -> None:
        write_results(Path(path), self.dataset, self.records, self.detections)

    def save_labels(self, path: str | Path) -> None:
        write_labels(Path(path), self.dataset, self.records)


def evaluate(
    weights: str | Path | None = None,
    data: Data = None,
    *,
    split: str | None = None,
    detections: str | Path | None = None,
    threshold: float | None = None,
    good: str | Path | None = None,
    calibrate: str | Path | None = None,
    experiment: Supplied = None,
    **settings: Any,
) -> Evaluation:
    """Score a checkpoint or an export, by default on its own data; or else a COCO results file of `detections`.

    `threshold` stands in for the stored ones. `good` is a folder of good parts to add. `calibrate` is where to save
    the checkpoint with that threshold, or else with ones chosen anew.
    """
    if bool(weights) == bool(detections):
        raise UserError("Give either --weights or --detections.")
    if calibrate and (not weights or Path(weights).suffix.lower() == ".onnx"):
        raise UserError("--calibrate needs a checkpoint in --weights. Export it again afterwards.")
    require_threshold(threshold)
    wished = {key: settings.pop(key) for key in names_of(Wishes) if key in settings}
    if wished and detections:
        raise UserError(f"{min(wished)} chooses a model's thresholds: give it with --weights.")
    if detections:
        return _evaluate_results(Path(detections), data, override(Experiment(), settings), split, good, threshold)

    assert weights is not None
    weights = Path(weights)
    grouping = {"group": settings.pop("group")} if "group" in settings else {}
    if (wished or calibrate) and threshold is None:
        settings.setdefault("precision", "fp32")  # in which `predict` settles close calls
    network, checkpoint, batch_size, _ = open_network(weights, experiment, settings)
    predictor = Predictor(network, checkpoint.description, batch_size)
    wishes = override(Wishes(), wished) if wished else checkpoint.data.wishes
    data = own_data(weights, checkpoint) if data is None else data
    opened = open_split(data, override(checkpoint.data, grouping), split, good, checkpoint, run_folder=weights.parent)
    make_room(predictor, opened.records, settings)

    scorer = Scorer(predictor, opened, wishes)
    chooses_anew = threshold is None and bool(calibrate or wishes != checkpoint.data.wishes)
    if predictor.least_score and chooses_anew:
        raise UserError(f"The thresholds are built into {weights}. Choose new ones with its checkpoint.")
    if predictor.least_score:
        warnings.warn("This export gives nothing below its thresholds, so its AP is too low.", stacklevel=1)
    if opened.val_is_out_of_fold and (chooses_anew or opened.name == "val"):
        scorer.take_out_of_fold(weights, experiment, settings)
    if chooses_anew:
        scorer.choose_thresholds()  # on val, whichever split is scored
    elif threshold is not None:
        predictor.thresholds = predictor.for_all_classes(threshold)
    evaluation = scorer.evaluation()
    if calibrate:
        calibrated(checkpoint, predictor.thresholds, wishes).save(Path(calibrate))
    if chooses_anew and opened.name == "val":
        warn_of_missed_recall(evaluation)
    return evaluation


class Scorer:
    """A model on a data set. A class that only the model has joins the data's, since it rejects parts like any."""

    def __init__(self, predictor: Predictor, split: Split, wishes: Wishes) -> None:
        self.predictor = predictor
        self.dataset = split.dataset.with_classes(predictor.classes)
        self.split = split._replace(dataset=self.dataset)
        self.wishes = wishes
        self.on_val: dict[Record, Detections] = {}

    def take_out_of_fold(self, weights: Path, experiment: Supplied, settings: dict[str, Any]) -> None:
        checkpoints = fold_checkpoints(weights, len(self.dataset.folds))
        self.on_val = detect_out_of_fold(checkpoints, self.dataset, experiment, settings)
        if self.split.name == "val":
            in_a_fold = np.array([record in self.on_val for record in self.split.records])
            leaked = leaked_out_of_fold(checkpoints, self.dataset, self.split.twins)
            self.split = self.split._replace(leaked=np.where(in_a_fold, leaked, self.split.leaked))

    def choose_thresholds(self, split: str = "val") -> None:
        """Going by boxes, a class that the split lacks keeps its own."""
        records = self.dataset.split(split)
        by_part = goes_by_part(records, self.wishes)
        detections = self._detections(split)
        matches = match(records, detections, len(self.dataset.classes))
        chosen = choose_thresholds(records, detections, matches, self.wishes)
        for label, index in enumerate(match_classes(self.predictor.classes, self.dataset.classes)):
            if by_part or matches[index].labelled.any():
                self.predictor.thresholds[label] = chosen[index]

    def evaluation(self) -> Evaluation:
        known = match_classes(self.dataset.classes, self.predictor.classes)
        thresholds = [self.predictor.thresholds[label] if label >= 0 else DEFAULT_THRESHOLD for label in known]
        evaluation = _scored(self.split, self._detections(self.split.name), thresholds, self.wishes)
        if self.split.val_is_out_of_fold and self.split.name == "val":
            evaluation.metrics.update(out_of_fold=True, folds=fold_scores(self.dataset, self.on_val))
        return evaluation

    def _detections(self, split: str) -> list[Detections]:
        records = self.dataset.split(split)
        if split != "val":
            return detect_as(self.dataset.classes, self.predictor, records)
        new = [record for record in records if record not in self.on_val]
        if new:
            self.on_val |= zip(new, detect_as(self.dataset.classes, self.predictor, new))
        return [self.on_val[record] for record in records]


def warn_of_missed_recall(evaluation: Evaluation) -> None:
    for name, scores in evaluation.metrics["classes"].items():
        recall = scores["recall"]
        if recall is not None and recall < evaluation.wishes.required_recall:
            warnings.warn(f"{name} reaches only {recall:.0%} recall in validation, at any threshold.", stacklevel=1)


def calibrated(checkpoint: Checkpoint, thresholds: list[float], wishes: Wishes) -> Checkpoint:
    description = dataclasses.replace(checkpoint.description, thresholds=thresholds)
    recipe = checkpoint.recipe and checkpoint.recipe.changed(values_of(wishes))
    return dataclasses.replace(checkpoint, description=description, recipe=recipe)


def _evaluate_results(
    path: Path, data: Data, settings: DataSettings, split: str | None, good: str | Path | None, threshold: float | None
) -> Evaluation:
    """Results on the val split that we would cut, as our own are, are scored there; others on the whole set."""
    opened = open_split(data, settings, split, good, whole=True)
    found = read_results(path, opened.dataset, opened.records)
    if not split and list(opened.dataset.splits) == ["train"]:
        with contextlib.suppress(UserError):  # no val can be cut, or the results reach beyond it
            val = open_split(data, settings, split, good)
            on_val = read_results(path, val.dataset, val.records)
            if sum(len(each.labels) > 0 for each in on_val) > len(on_val) / 2:
                opened, found = val, on_val
    thresholds = [DEFAULT_THRESHOLD if threshold is None else threshold] * len(opened.dataset.classes)
    return _scored(opened, found, thresholds, Wishes())


def _scored(split: Split, detections: list[Detections], thresholds: list[float], wishes: Wishes) -> Evaluation:
    metrics = full_report(split.dataset, split.name, detections, split.leaked, thresholds)
    return Evaluation(metrics, split.dataset, split.records, detections, wishes)
