"""A model of `folds=N` has trained on all of train and val. The folds' models answer for it there."""

import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from common.data.records import Dataset, Detections, Record
from common.data.twins import Twins
from common.errors import UserError
from common.inference.detecting import detect_as, make_room
from common.inference.predictor import Predictor
from common.scoring.scores import score
from common.store.blueprint import Supplied
from common.store.checkpoint import load_checkpoint


def fold_folder(run_folder: Path, number: int) -> Path:
    return run_folder / "folds" / str(number)


def pooled(dataset: Dataset) -> Dataset:
    """With every fold in val."""
    records = sorted((record for fold in dataset.folds for record in fold), key=lambda record: record.image_id)
    return dataclasses.replace(dataset, splits=dataset.splits | {"val": records})


def fold_checkpoints(final: Path, count: int) -> list[Path]:
    paths = [fold_folder(final.parent, number) / "best.pt" for number in range(1, count + 1)]
    for path in paths:
        if not path.exists():
            raise UserError(
                f"{final} has trained on val too, which only its folds can score, but there is no {path}. "
                "Use the file in its finished run's folder, or score --split test or new --data."
            )
    return paths


def detect_out_of_fold(
    checkpoints: Iterable[Path], dataset: Dataset, experiment: Supplied, settings: dict[str, Any]
) -> dict[Record, Detections]:
    """Each image by the model that did not train on it."""
    found: dict[Record, Detections] = {}
    for path, records in zip(checkpoints, dataset.folds):
        predictor = Predictor.load(path, experiment, **settings)
        make_room(predictor, records, settings)
        found |= zip(records, detect_as(dataset.classes, predictor, records))
    return found


def leaked_out_of_fold(checkpoints: Iterable[Path], dataset: Dataset, twins: Twins) -> np.ndarray:
    """For each image of val, whether its fold's model knows it all the same, from the weights that it started with."""
    known: set[Record] = set()
    for path in checkpoints:
        checkpoint = load_checkpoint(path)
        records = dataset.folds[checkpoint.data.held_out_fold - 1]
        known.update(itertools.compress(records, twins.recognise(records, checkpoint.trained_on)))
    return np.array([record in known for record in dataset.split("val")])


def fold_scores(dataset: Dataset, found: dict[Record, Detections]) -> list[dict[str, Any]]:
    rows = []
    for records in dataset.folds:
        detections = [found[record] for record in records]
        _, metrics = score(records, detections, dataset.classes, np.zeros(len(records), bool))
        rows.append({"images": len(records), "map50": metrics["map50"], "map": metrics["map"]})
    return rows
