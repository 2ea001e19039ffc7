"""Which of a data set's images belong together: copies of one picture, and the groups that their names declare."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from common.data import memory
from common.data.duplicates import find_duplicates
from common.data.duplicates.search import Search, question_of
from common.data.duplicates.sketches import Sketch
from common.data.records import SPLITS, Dataset, Problem, Record
from common.errors import UserError


@dataclass
class Twins:
    """By image file."""

    near: dict[Path, int]  # the number of its family, which must stay in one split
    exact: dict[Path, str]  # a digest of its pixels
    imprints: dict[Path, np.ndarray]
    links: list[tuple[Path, Path]]  # pairs that show the same picture, enough to join each family of them
    search: Search  # on which all of those rest
    sketches: dict[Path, Sketch]  # if it was made just now; they spare a further search its decoding

    @classmethod
    def find(
        cls,
        dataset: Dataset,
        group: str = "",
        within_train: bool = True,
        kept_search: Search | None = None,
        sketched: Mapping[Path, Sketch] | None = None,
    ) -> "Twins":
        """Copies `within_train` matter only for cutting a split from it, and take most of the time.

        A `kept_search` stands in for a new one if nothing has changed since. `sketched` images are not decoded again.
        """
        records = dataset.all_records()
        paths = [record.path for record in records]
        held_out_paths = {record.path for name in ("val", "test") for record in dataset.splits.get(name, [])}
        held_out = [path in held_out_paths for path in paths]
        question = question_of(records, held_out, within_train)
        sketches: list[Sketch] = []
        if kept_search and kept_search.question == question:
            search = kept_search
        else:
            links, sketches = find_duplicates(records, dataset.problems, held_out, within_train, sketched or {})
            search = _summary(question, links, sketches)

        families = DisjointSet(range(len(paths)))
        for pair in [*search.links.tolist(), *_grouped(dataset, records, group)]:
            families.merge(*pair)
        return cls(
            near={path: families[index] for index, path in enumerate(paths)},
            exact=dict(zip(paths, search.digests.tolist())),
            imprints=dict(zip(paths, search.imprints)),
            links=[(paths[a], paths[b]) for a, b in search.links],
            search=search,
            sketches=dict(zip(paths, sketches)),
        )

    @property
    def bit_depth(self) -> int | None:
        """That the 16-bit files among them use."""
        return self.search.bit_depth or None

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


def _summary(question: str, links: list[tuple[int, int]], sketches: list[Sketch]) -> Search:
    return Search(
        question,
        links=np.array(links, np.int64).reshape(-1, 2),
        digests=np.array([sketch.digest for sketch in sketches]),
        imprints=np.array([memory.imprint_of(sketch.thumbnail) for sketch in sketches]),
        bit_depth=max((sketch.bit_depth or 0 for sketch in sketches), default=0),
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
