"""Opening a data set for training or scoring: cutting the splits that it lacks, and knowing which images leak."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.data.decoding import read_header
from common.data.duplicates import find_duplicates
from common.data.readers import read_dataset
from common.data.readers.files import images_among, list_files
from common.data.records import SPLITS, Dataset, Record
from common.errors import UserError
from common.settings import DataSettings


@dataclass
class Twins:
    """For each image file, the number of its family of near-duplicates and a digest of its pixels."""

    near: dict[Path, int]
    exact: dict[Path, str]
    bit_depth: int | None = None  # learnt while decoding them: the bits that the 16-bit files among them use

    @classmethod
    def find(cls, dataset: Dataset) -> "Twins":
        paths = list(dict.fromkeys(record.path for records in dataset.splits.values() for record in records))
        if not paths:
            return cls({}, {})
        near, exact, bit_depth = find_duplicates(paths, dataset.problems)
        return cls(dict(zip(paths, near.tolist())), dict(zip(paths, exact)), bit_depth)

    def earlier_twins(self, dataset: Dataset, split: str) -> list[Record | None]:
        """For each image of a split, a twin that training has seen, or (for test) that chose the checkpoint."""
        earlier = [record for name in SPLITS[: SPLITS.index(split)] for record in dataset.splits.get(name, [])]
        seen = {self.near[record.path]: record for record in reversed(earlier)}
        return [seen.get(self.near[record.path]) for record in dataset.split(split)]

    def leaked(self, dataset: Dataset, split: str) -> np.ndarray:
        return np.array([twin is not None for twin in self.earlier_twins(dataset, split)])


def open_dataset(path: Path, settings: DataSettings, cut: dict[str, list[str]] | None = None) -> tuple[Dataset, Twins]:
    dataset, twins = read_checked(path)
    cut_splits(dataset, twins, settings, cut or {})
    return dataset, twins


def read_checked(path: Path) -> tuple[Dataset, Twins]:
    refuse_if_broken(dataset := read_dataset(path))
    twins = Twins.find(dataset)
    refuse_if_broken(dataset)
    return dataset, twins


def held_out_before(dataset: Dataset, twins: Twins, cut: dict[str, list[str]]) -> dict[str, set[Record]]:
    """The splits that an earlier run cut, if most of their images are here, under whatever names."""
    records, found = dataset.splits.get("train", []), {}
    for split, digests in cut.items():
        wanted = set(digests)
        families = {twins.near[record.path] for record in records if twins.exact[record.path] in wanted}
        members = {record for record in records if twins.near[record.path] in families}
        if split not in dataset.splits and 2 * len(members) >= len(digests):
            found[split] = members
    return found


def cut_splits(dataset: Dataset, twins: Twins, settings: DataSettings, cut: dict[str, list[str]]) -> None:
    """An earlier run's `cut` is reused, so that adding or removing images cannot put its training images in val."""
    earlier = held_out_before(dataset, twins, cut)
    # A set that comes with a validation split keeps all its training images; so does a run that validates elsewhere.
    complete = "val" in dataset.splits or "train" not in dataset.splits or settings.validate_on == "train"
    shares = {name: share for name, share in dataset.held_out.items() if not complete and name not in dataset.splits}
    if settings.validate_on != "val":
        shares.pop("val", None)
    total = len(dataset.splits.get("train", []))
    for name in dict.fromkeys([*earlier, *shares]):
        chosen = earlier.get(name) or _choose(dataset.splits["train"], twins, shares[name] * total, settings.split_seed)
        if not chosen:
            raise UserError(
                f"Cannot cut a {name} split from {dataset.root}: it has too few distinct images with boxes. "
                "Add a `val` folder, or pass validate_on=train."
            )
        dataset.splits[name] = [record for record in dataset.splits["train"] if record in chosen]
        dataset.splits["train"] = [record for record in dataset.splits["train"] if record not in chosen]
        dataset.cut[name] = sorted(twins.exact[record.path] for record in chosen)
    dataset.splits = {name: dataset.splits[name] for name in SPLITS if name in dataset.splits}


def read_backgrounds(folder: Path, dataset: Dataset) -> list[Record]:
    """The folder's images, but for those that the data set has already: they may be held out, or have labels."""
    if not (paths := images_among(list_files(folder))):
        raise UserError(f"There are no images in the folder {folder}.")
    known = [record.path for records in dataset.splits.values() for record in records]
    families = find_duplicates(paths + known, dataset.problems).near
    refuse_if_broken(dataset)
    taken = set(families[len(paths) :])
    return [Record.of(path, read_header(path).size) for path, family in zip(paths, families) if family not in taken]


def refuse_if_broken(dataset: Dataset) -> None:
    if fatal := sorted(str(problem) for problem in dataset.problems if problem.fatal):
        more = f"\ncheck_data lists this and {len(fatal) - 1} more." if len(fatal) > 1 else ""
        raise UserError(fatal[0] + more)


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
