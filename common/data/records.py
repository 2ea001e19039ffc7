"""What every reader produces: records of images and their boxes, in splits, with the problems met on the way."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from common.errors import UserError

SPLITS = ("train", "val", "test")


@dataclass(eq=False)
class Record:
    path: Path
    size: tuple[int, int]  # (height, width), upright
    boxes: np.ndarray  # (N, 4) pixel xyxy
    labels: np.ndarray  # (N,) indices into the data set's classes
    crowd: np.ndarray  # (N,) COCO's regions that count neither for nor against a detector
    areas: np.ndarray  # (N,) for COCO's size ranges
    image_id: int | str = ""  # its name in a COCO results file

    @classmethod
    def of(cls, path: Path, size: tuple[int, int], boxes: ArrayLike = (), labels: ArrayLike = ()) -> "Record":
        corners = np.array(boxes, np.float64).reshape(-1, 4)
        areas = (corners[:, 2:] - corners[:, :2]).prod(1)
        return cls(path, size, corners, np.array(labels, np.int64), np.zeros(len(corners), bool), areas)


class Detections(NamedTuple):
    boxes: np.ndarray  # (N, 4) pixel xyxy
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,)

    @classmethod
    def of(cls, rows: np.ndarray) -> "Detections":
        """From rows of (x0, y0, x1, y1, score, class)."""
        return cls(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64))

    def where(self, kept: np.ndarray) -> "Detections":
        return Detections(*(column[kept] for column in self))

    def above(self, thresholds: Sequence[float]) -> "Detections":
        """Those that reach their class's threshold."""
        return self.where(self.scores >= np.asarray(thresholds)[self.labels])


@dataclass(frozen=True)
class Problem:
    kind: str
    where: str  # a file, or file:line
    detail: str
    fatal: bool = False  # going on would lose or misread data

    def __str__(self) -> str:
        return f"{self.where}: {self.detail}"


@dataclass
class Dataset:
    root: Path
    layout: str
    classes: list[str]
    category_ids: list[int]  # each class's number in the data set's own files
    splits: dict[str, list[Record]]
    problems: list[Problem] = field(default_factory=list)
    held_out: dict[str, float] = field(default_factory=dict)  # the shares to cut for splits that it lacks
    cut: dict[str, list[str]] = field(default_factory=dict)  # the splits that we did cut, as digests of their images
    members: list["Dataset"] = field(default_factory=list)  # the sets that it was joined from, if several
    folds: list[list[Record]] = field(default_factory=list)  # of train and val together, with `folds=N`

    def name_of(self, record: Record) -> str:
        return Path(os.path.relpath(record.path, self.root)).as_posix()

    def all_records(self) -> list[Record]:
        """One for each image file, though several splits may list it."""
        return list({record.path: record for split in self.splits.values() for record in split}.values())

    def with_classes(self, names: Sequence[str]) -> "Dataset":
        """With those of `names` that it lacks added after its own, under numbers that it does not use."""
        added = [name for name, index in zip(names, match_classes(names, self.classes)) if index < 0]
        first_free = max(self.category_ids, default=-1) + 1
        ids = [*self.category_ids, *range(first_free, first_free + len(added))]
        return replace(self, classes=[*self.classes, *added], category_ids=ids)

    def split(self, name: str) -> list[Record]:
        if not self.splits.get(name):
            raise UserError(f"{self.root} has no {name} images. Its splits are: {', '.join(self.splits)}.")
        return self.splits[name]


def class_key(name: str) -> str:
    """Names that differ only in case, spaces, hyphens and underscores mean the same class."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def match_classes(names: Sequence[str], known: Sequence[str]) -> list[int]:
    """The index in `known` of each name, or -1."""
    exact = {name: index for index, name in enumerate(known)}
    loose = {class_key(name): index for index, name in enumerate(known)}
    return [exact.get(name, loose.get(class_key(name), -1)) for name in names]
