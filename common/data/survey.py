"""How large a data set's images and defects are, as a model would see them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from common.data.records import Record
from common.data.source import ImageSource
from common.settings import Preprocessing

FEWEST_BOXES = 5  # that a class needs to speak for itself; one stray label must not set the scale
BOXES_FOR_A_QUARTILE = 20  # with fewer, the median stands in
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
        """mAP weighs all classes alike, so the one with the smallest defects counts, however rare it is."""
        sizes = _sizes(self._fitted_sides(frame))
        by_class = [
            Smallest(name, float(np.percentile(sizes[own], 25 if own.sum() >= BOXES_FOR_A_QUARTILE else 50)))
            for name, own in self._classes()
        ]
        return min(by_class, key=lambda smallest: smallest.size)

    def largest(self, frame: Frame) -> float:
        """A length that three boxes in four of every class keep within."""
        lengths = self._fitted_sides(frame).max(1)
        return max(float(np.percentile(lengths[own], 75)) for _, own in self._classes())

    def factor_that_keeps(self, pixels: float) -> float:
        """Of the shape: the least at which nineteen boxes in twenty have this size, or all that they had."""
        needed = np.minimum(_sizes(self._sides), pixels) / _sizes(self._fitted_sides(self.shape))
        return float(np.percentile(needed, 95))

    def shrunk_below(self, pixels: float, frame: Frame) -> dict[str, float]:
        """For each class, the share of its boxes that fitting takes below this size."""
        sizes = _sizes(self._fitted_sides(frame))
        lost = (sizes < pixels) & (sizes < 0.9 * _sizes(self._sides))
        return {name: float(lost[own].mean()) for name, own in self._classes()}

    def aligned(self) -> str | None:
        """A class whose boxes nearly all lie the same way, across or down the image, if there is one."""
        elongated = self._sides > ELONGATED * self._sides[:, ::-1]
        classes = self._classes(fewest=3)  # in doubt, a rare class keeps its direction
        return next((name for name, own in classes if elongated[own].mean(0).max() >= NEARLY_ALL), None)

    def _fitted_sides(self, frame: Frame | None) -> np.ndarray:
        if frame is None:
            return self._sides
        scales = np.asarray(frame) / self._sizes_by_box
        return self._sides * (scales if self.stretch else scales.min(1, keepdims=True))

    def _classes(self, fewest: int = FEWEST_BOXES) -> list[tuple[str, np.ndarray]]:
        """The name of each that has enough boxes, and which those are. If none has, all count as one."""
        common = np.flatnonzero(np.bincount(self.labels[self.labels >= 0]) >= fewest)
        each = [(self.classes[label], self.labels == label) for label in common]
        return each or [("defect", np.ones(len(self.labels), bool))]


def _sizes(sides: np.ndarray) -> np.ndarray:
    """A box's size is the side of a square of its area, but at most twice its thickness."""
    return np.minimum(np.sqrt(sides.prod(1)), 2 * sides.min(1)).clip(min=1e-3)
