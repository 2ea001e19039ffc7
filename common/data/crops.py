"""Training on crops: which parts of which images a sample shows, and where. This is geometry; `augment.py` paints.

Most of an image is usually sound, so most crops are placed round a defect. A sample is as large as the large defects
need. Round a small one that would waste most of it, so a mosaic halves it, and gives the other half to another crop.
"""

import math
from random import Random
from typing import NamedTuple

import numpy as np

from common.data.source import ImageSource
from common.data.tiles import Window
from common.settings import Augmentation

LEAST_TO_HALVE = 160  # pixels; a smaller piece would show too little round its defect
CUT_BETWEEN = 0.4, 0.6  # shares of the side that is halved
MARGIN = 0.1  # of a piece, kept between its edge and its defect where there is room
TRIES = 6  # to draw a defect that fits a piece


class View(NamedTuple):
    """An item at some zoom."""

    item: int
    width: int
    height: int
    defect: tuple[float, float, float, float] | None  # to keep in sight: xyxy at this zoom

    def fits(self, width: float, height: float) -> bool:
        if self.defect is None:
            return True
        left, top, right, bottom = self.defect
        return right - left <= width and bottom - top <= height


class Piece(NamedTuple):
    window: Window  # of the sample
    view: View
    x: int  # where the view's corner lies, counted from the window's
    y: int


def zoomed(size: tuple[int, int], zoom: float, settings: Augmentation, random: Random) -> tuple[int, int]:
    """(height, width), with one side stretched by as much as the other is squeezed."""
    stretch = (1 + settings.aspect) ** random.uniform(-1, 1) if settings.aspect else 1.0
    return max(1, round(size[0] * zoom / stretch)), max(1, round(size[1] * zoom * stretch))


class Cropper:
    def __init__(self, source: ImageSource, settings: Augmentation, repeats: np.ndarray) -> None:
        self.source = source
        self.settings = settings
        counts = np.diff(source.row_starts)
        self.owners = np.repeat(np.arange(len(source)), counts)
        labels = source.rows[:, 4].astype(int)
        # The roots lift rare classes and lone defects, but not so far that a few of them are learnt by heart.
        weights = repeats[self.owners] / np.sqrt(np.bincount(labels)[labels] * counts[self.owners])
        self.cumulative_weights = np.cumsum(weights)

    def arrange(self, size: tuple[int, int], item: int, partners: np.ndarray | None, random: Random) -> list[Piece]:
        """Pieces that fill a sample. One that is not round a defect shows `item`, or after the first a partner."""
        return self._fill((0, 0, size[1], size[0]), self._draw_view(item, random), partners, random)

    def _fill(self, window: Window, view: View, partners: np.ndarray | None, random: Random) -> list[Piece]:
        if partners is not None and random.random() < self.settings.mosaic:
            halves = _halve(window, view, random)
            if halves:
                own, other = halves
                neighbour = self._draw_view_for(other, random.choice(partners), random)
                return self._fill(own, view, partners, random) + self._fill(other, neighbour, partners, random)
        width, height = _sides(window)
        across, down = (None, None) if view.defect is None else (view.defect[0::2], view.defect[1::2])
        x = _crop_start(view.width, width, across, self.settings.shift, random)
        y = _crop_start(view.height, height, down, self.settings.shift, random)
        return [Piece(window, view, -x, -y)]

    def _draw_view(self, item: int, random: Random) -> View:
        row = None
        if len(self.owners) and random.random() < self.settings.focus:
            row = np.searchsorted(self.cumulative_weights, random.random() * self.cumulative_weights[-1])
            item = self.owners[row]
        zoom = random.uniform(1 - self.settings.zoom, 1 + self.settings.zoom)
        height, width = zoomed(self.source.fitted[item].tolist(), zoom, self.settings, random)
        if row is None:
            return View(item, width, height, None)
        left, top, right, bottom, _ = self.source.rows[row].tolist()
        return View(item, width, height, (left * width, top * height, right * width, bottom * height))

    def _draw_view_for(self, window: Window, item: int, random: Random) -> View:
        for _ in range(TRIES):
            view = self._draw_view(item, random)
            if view.fits(*_sides(window)):
                return view
        return view._replace(defect=None)


def _sides(window: Window) -> tuple[int, int]:
    return window[2] - window[0], window[3] - window[1]


def _halve(window: Window, view: View, random: Random) -> tuple[Window, Window] | None:
    """The view's half and the other, along the longest side that leaves its defect room. None if neither does."""
    x0, y0, x1, y1 = window
    width, height = _sides(window)
    share = random.uniform(*CUT_BETWEEN)
    x, y = x0 + round(share * width), y0 + round(share * height)
    cuts = [(width, [(x0, y0, x, y1), (x, y0, x1, y1)]), (height, [(x0, y0, x1, y), (x0, y, x1, y1)])]
    random.shuffle(cuts)
    for side, halves in sorted(cuts, key=lambda cut: -cut[0]):
        own, other = random.sample(halves, 2)
        room = [new * (1 - 2 * MARGIN) if new < old else math.inf for new, old in zip(_sides(own), (width, height))]
        if side >= LEAST_TO_HALVE and view.fits(*room):
            return own, other
    return None


def _crop_start(length: int, crop: int, defect: tuple[float, float] | None, shift: float, random: Random) -> int:
    """Along one axis. A crop may pass the image's edge by `shift` of itself, or a defect there would seldom move."""
    first, last = sorted((0, length - crop))  # an image that is the shorter of the two lies anywhere inside the crop
    first, last = first - round(shift * crop), last + round(shift * crop)
    if defect is None:
        return random.randint(first, last)
    margin = min(MARGIN * crop, max(0, crop - (defect[1] - defect[0])) / 2)
    start, end = max(0, defect[0] - margin), min(length, defect[1] + margin)
    low, high = sorted((end - crop, start))  # a defect that is longer than the crop fills it
    return round(random.uniform(min(max(low, first), last), min(max(high, first), last)))
