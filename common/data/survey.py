"""How large a data set's images and defects are, as a model would see them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from common.data.records import Record
from common.data.source import ImageSource
from common.settings import Preprocessing

FEWEST_BOXES = 5  # that a class needs to speak for itself; one stray label must not set the scale
ELONGATED = 1.5  # times as long as wide
NEARLY_ALL = 0.8
Frame = tuple[int, int] | np.ndarray


class Smallest(NamedTuple):
    name: str  # of the class
    size: float  # in pixels; a quarter of its boxes are smaller


class Survey:
    """Of images, or of their tiles. A frame is the (height, width) to which each is fitted; None leaves them alone."""

    def __init__(self, records: Sequence[Record], classes: list[str], settings: Preprocessing) -> None:
        source = ImageSource(records, settings)
        counts = np.diff(source.row_starts)
        rows = source.rows
        self.classes = classes
        self.stretch = settings.stretch
        self.sizes = source.sizes
        self.good_share = float(np.mean(counts == 0))
        if not len(rows):  # check_data also plans for a set without boxes: take each image for one
            counts = np.ones_like(counts)
            rows = np.tile([0.0, 0, 1, 1, -1], (len(counts), 1))
        self.labels = rows[:, 4].astype(int)
        self._sizes_by_box = np.repeat(self.sizes, counts, 0)
        self._sides = (rows[:, 2:4] - rows[:, :2])[:, ::-1] * self._sizes_by_box

    @property
    def shape(self) -> np.ndarray:
        """A height that nine images in ten keep within, and such a width."""
        return np.percentile(self.sizes, 90, axis=0)

    def smallest(self, frame: Frame | None = None) -> Smallest:
        """mAP weighs all classes alike, so the one with the smallest defects counts, however rare it is.

        A box's size is the side of a square of its area, but at most twice its thickness.
        """
        quartiles = [
            Smallest(name, float(np.percentile(np.minimum(np.sqrt(sides.prod(1)), 2 * sides.min(1)), 25)))
            for name, sides in self._sides_by_class(frame)
        ]
        return min(quartiles, key=lambda smallest: smallest.size)

    def largest(self, frame: Frame) -> float:
        """A length that three boxes in four of every class keep within."""
        return max(float(np.percentile(sides.max(1), 75)) for _, sides in self._sides_by_class(frame))

    def aligned(self) -> str | None:
        """A class whose boxes nearly all lie the same way, across or down the image, if there is one."""
        for name, sides in self._sides_by_class(None):
            if (sides > ELONGATED * sides[:, ::-1]).mean(0).max() >= NEARLY_ALL:
                return name
        return None

    def _sides_by_class(self, frame: Frame | None) -> Iterator[tuple[str, np.ndarray]]:
        sides = self._sides
        if frame is not None:
            scales = np.asarray(frame) / self._sizes_by_box
            sides = sides * (scales if self.stretch else scales.min(1, keepdims=True))
        common = np.flatnonzero(np.bincount(self.labels[self.labels >= 0]) >= FEWEST_BOXES)
        if not len(common):
            yield "defect", sides
        for label in common:
            yield self.classes[label], sides[self.labels == label]
