"""Which of a data set's images belong together: copies of one picture, and the groups that their names declare."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from common.data import memory
from common.data.duplicates import find_duplicates
from common.data.records import SPLITS, Dataset, Problem, Record
from common.errors import UserError


@dataclass
class Twins:
    """By image file."""

    near: dict[Path, int]  # the number of its family, which must stay in one split
    exact: dict[Path, str]  # a digest of its pixels
    imprints: dict[Path, np.ndarray]
    links: list[tuple[Path, Path]]  # pairs that show the same picture, enough to join each family of them
    bit_depth: int | None  # learnt while decoding them: the bits that the 16-bit files among them use

    @classmethod
    def find(cls, dataset: Dataset, group: str = "", within_train: bool = True) -> "Twins":
        """Copies `within_train` matter only for cutting a split from it, and take most of the time."""
        records = dataset.all_records()
        held_out = {record.path for name in ("val", "test") for record in dataset.splits.get(name, [])}
        paths = [record.path for record in records]
        links, sketches = find_duplicates(records, dataset.problems, [path in held_out for path in paths], within_train)
        families = DisjointSet(range(len(paths)))
        for pair in [*links, *_grouped(dataset, records, group)]:
            families.merge(*pair)
        return cls(
            near={path: families[index] for index, path in enumerate(paths)},
            exact={path: sketch.digest for path, sketch in zip(paths, sketches)},
            imprints={path: memory.imprint_of(sketch.thumbnail) for path, sketch in zip(paths, sketches)},
            links=[(paths[a], paths[b]) for a, b in links],
            bit_depth=max((sketch.bit_depth for sketch in sketches if sketch.bit_depth), default=None),
        )

    def earlier_twins(self, dataset: Dataset, split: str) -> list[Record | None]:
        """For each image of a split, a twin that training has seen, or (for test) that chose the checkpoint."""
        earlier = [record for name in SPLITS[: SPLITS.index(split)] for record in dataset.splits.get(name, [])]
        seen = {self.near[record.path]: record for record in reversed(earlier)}
        return [seen.get(self.near[record.path]) for record in dataset.split(split)]

    def leaked(self, dataset: Dataset, split: str, trained_on: np.ndarray | None = None) -> np.ndarray:
        """`trained_on` is a checkpoint's memory, which knows its training images wherever they now lie."""
        leaked = np.array([twin is not None for twin in self.earlier_twins(dataset, split)])
        return leaked | self.recognise(dataset.split(split), trained_on)

    def recognise(self, records: Sequence[Record], trained_on: np.ndarray | None) -> np.ndarray:
        if trained_on is None or not records:
            return np.zeros(len(records), bool)
        return memory.recognise(self._imprints(records), trained_on)

    def adopt(self, other: "Twins", records: Sequence[Record]) -> None:
        """Get to know images from outside the data set, in families of their own."""
        first_free = max(self.near.values()) + 1
        for path in (record.path for record in records):
            self.near[path] = first_free + other.near[path]
            self.exact[path] = other.exact[path]
            self.imprints[path] = other.imprints[path]

    def remember(self, records: Sequence[Record]) -> np.ndarray:
        return memory.remember(self._imprints(records), np.array([self.near[record.path] for record in records]))

    def _imprints(self, records: Sequence[Record]) -> np.ndarray:
        return np.array([self.imprints[record.path] for record in records])


def refuse_idle_group(dataset: Dataset, pattern: str) -> None:
    paths = {str(record.path) for record in dataset.all_records()}
    if pattern and paths <= {problem.where for problem in dataset.problems if problem.kind == "in no group"}:
        example = Path(min(paths)).name
        raise UserError(
            rf"group={pattern} matches no file name, such as {example}. It is a regular expression: coil(\d+)."
        )


def _grouped(dataset: Dataset, records: list[Record], pattern: str) -> list[tuple[int, int]]:
    """Pairs whose names agree in what the pattern's brackets capture, or without brackets, in what it matches."""
    if not pattern:
        return []
    first_of_group: dict[object, int] = {}
    pairs = []
    for index, record in enumerate(records):
        found = re.search(pattern, dataset.name_of(record) if "/" in pattern else record.path.name)
        if found:
            pairs.append((first_of_group.setdefault(found.groups() or found[0], index), index))
        else:
            dataset.problems.append(Problem("in no group", str(record.path), f"group={pattern} does not match it."))
    return pairs
