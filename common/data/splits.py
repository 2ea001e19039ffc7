"""Opening a data set for training or scoring: cutting the splits that it lacks, and knowing which images leak."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.data.duplicates import find_duplicates
from common.data.readers import read_dataset
from common.data.records import SPLITS, Dataset, Record
from common.errors import UserError
from common.experiment import Experiment


@dataclass
class Twins:
    """For each image file, the number of its family of near-duplicates and of its exact copies."""

    near: dict[Path, int]
    exact: dict[Path, int]

    @classmethod
    def find(cls, dataset: Dataset) -> "Twins":
        paths = list(dict.fromkeys(record.path for records in dataset.splits.values() for record in records))
        families = find_duplicates(paths, dataset.problems) if paths else (np.empty(0, int),) * 2
        return cls(*(dict(zip(paths, numbers.tolist())) for numbers in families))

    def earlier_twins(self, dataset: Dataset, split: str) -> list[Record | None]:
        """For each image of a split, a twin that training has seen, or (for test) that chose the checkpoint."""
        earlier = [record for name in SPLITS[: SPLITS.index(split)] for record in dataset.splits.get(name, [])]
        seen = {self.near[record.path]: record for record in reversed(earlier)}
        return [seen.get(self.near[record.path]) for record in dataset.split(split)]

    def leaked(self, dataset: Dataset, split: str) -> np.ndarray:
        return np.array([twin is not None for twin in self.earlier_twins(dataset, split)])


def open_dataset(path: Path, experiment: Experiment, cut: dict[str, list[str]] | None = None) -> tuple[Dataset, Twins]:
    """Read, refuse what is broken, and cut. An earlier run's `cut` is reused, so that images added since cannot
    move its training images into validation."""
    dataset = read_dataset(path)
    refuse_if_broken(dataset)
    twins = Twins.find(dataset)
    refuse_if_broken(dataset)
    # A set that comes with a validation split keeps all its training images; so does a run that validates elsewhere.
    lacking = {} if "val" in dataset.splits else dataset.held_out
    shares = {name: share for name, share in lacking.items() if name not in dataset.splits}
    if experiment.validate_on != "val":
        shares.pop("val", None)
    if experiment.validate_on == "train" or "train" not in dataset.splits:
        shares = {}
    by_name = {_name(record, dataset): record for record in dataset.splits.get("train", [])}
    total = len(by_name)
    for name, share in shares.items():
        if cut and cut.get(name) and all(image in by_name for image in cut[name]):
            chosen = {by_name[image] for image in cut[name]}
        else:
            chosen = _choose(dataset.splits["train"], twins, share * total, experiment.split_seed)
        if not chosen:
            raise UserError(
                f"Cannot cut a {name} split from {dataset.root}: it has too few distinct images with boxes. "
                "Add a `val` folder, or pass validate_on=train."
            )
        dataset.splits[name] = [record for record in dataset.splits["train"] if record in chosen]
        dataset.splits["train"] = [record for record in dataset.splits["train"] if record not in chosen]
        dataset.cut[name] = [_name(record, dataset) for record in dataset.splits[name]]
    dataset.splits = {name: dataset.splits[name] for name in SPLITS if name in dataset.splits}
    return dataset, twins


def refuse_if_broken(dataset: Dataset) -> None:
    if fatal := sorted(str(problem) for problem in dataset.problems if problem.fatal):
        more = f"\ncheck_data lists this and {len(fatal) - 1} more." if len(fatal) > 1 else ""
        raise UserError(fatal[0] + more)


def _name(record: Record, dataset: Dataset) -> str:
    return Path(os.path.relpath(record.path, dataset.root)).as_posix()


def _choose(records: list[Record], twins: Twins, wanted: float, seed: int) -> set[Record]:
    """About `wanted` images in whole families, stratified by each family's rarest class."""
    families = defaultdict(list)
    for record in records:
        families[twins.near[record.path]].append(record)
    frequency = np.bincount(np.concatenate([record.labels for record in records]))
    strata = defaultdict(list)
    for family in families.values():
        labels = np.concatenate([record.labels for record in family])
        strata[labels[frequency[labels].argmin()] if len(labels) else -1].append(family)

    random = np.random.RandomState(seed)  # NumPy keeps this generator's stream the same in every release
    chosen: set[Record] = set()
    for _, stratum in sorted(strata.items()):
        quota = max(1, round(wanted * sum(map(len, stratum)) / len(records)))
        for index in random.permutation(len(stratum))[1:]:  # one family of every class stays in training
            if len(stratum[index]) <= 2 * quota:
                chosen.update(stratum[index])
                quota -= len(stratum[index])
    return chosen if any(len(record.labels) for record in chosen) else set()
