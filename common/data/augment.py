"""Mosaic or crops, zoom and shift, MixUp, colour, flips, turns, blur and noise; then the experiment's own.

Mosaic, zoom and shift are worked out as geometry first. Each image is then resized once, straight to its place in
the output, and only where it shows; no double-size canvas is ever made.
"""

import math
from dataclasses import dataclass
from random import Random

import cv2
import numpy as np

from common.data.crops import Cropper, Piece, zoomed
from common.data.custom import Augment, apply_custom
from common.data.effects import Row, add_noise, blur, change_contrast, recolour, rotate, visible_part
from common.data.images import FILL
from common.data.source import ImageSource
from common.settings import Augmentation


@dataclass(frozen=True)
class Augmenter:
    source: ImageSource
    settings: Augmentation
    custom: Augment | None = None
    cropper: Cropper | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.settings.crop_size or self.source.size

    def draw(self, out: np.ndarray, index: int, partners: np.ndarray | None, random: Random) -> list[Row]:
        """Paint item `index` into `out` (H, W, 3) and return its boxes. With no `partners`, nothing is mixed in."""
        rows = self._scene(out, index, partners, random)
        if partners is not None and random.random() < self.settings.mixup:
            other = np.empty_like(out)
            rows += self._scene(other, random.choice(partners), partners, random)
            share = random.betavariate(32, 32)
            cv2.addWeighted(out, share, other, 1 - share, 0, dst=out)
        self._recolour(out, random)
        rows = self._flip(out, rows, random)
        rows = self._turn(out, rows, random)
        if self.settings.blur:
            blur(out, random.uniform(0, self.settings.blur))
        if self.settings.noise:
            add_noise(out, random.uniform(0, self.settings.noise), seed=random.getrandbits(32))
        if self.custom:
            rows = apply_custom(self.custom, out, rows, seed=random.getrandbits(32))
        return rows

    def _scene(self, out: np.ndarray, first: int, partners: np.ndarray | None, random: Random) -> list[Row]:
        if self.cropper:
            return self._paste_pieces(out, self.cropper.arrange(self.size, first, partners, random))
        if partners is None or random.random() >= self.settings.mosaic:
            return self._compose(out, [first], random)
        return self._compose(out, [first, *(random.choice(partners) for _ in range(3))], random)

    def _compose(self, out: np.ndarray, items: list[int], random: Random) -> list[Row]:
        """One image round a point, or four that meet at it."""
        settings = self.settings
        height, width = out.shape[:2]
        zoom = random.uniform(1 - settings.zoom, 1 + settings.zoom)
        spread = 0.0
        if len(items) == 4:
            zoom *= settings.mosaic_zoom
            spread = zoom / 2
        x, y = (
            round(side * (0.5 + random.uniform(-settings.shift, settings.shift) + random.uniform(-spread, spread)))
            for side in (width, height)
        )
        out.fill(FILL)
        rows = []
        for item, (left, up) in zip(items, [(1, 1), (0, 1), (1, 0), (0, 0)] if len(items) == 4 else [(0.5, 0.5)]):
            h, w = zoomed(self.source.fitted[item].tolist(), zoom, settings, random)
            rows += self._paste(out, item, x - round(left * w), y - round(up * h), w, h)
        return rows

    def _paste_pieces(self, out: np.ndarray, pieces: list[Piece]) -> list[Row]:
        out.fill(FILL)
        rows = []
        for (x0, y0, x1, y1), view, x, y in pieces:
            within = self._paste(out[y0:y1, x0:x1], view.item, x, y, view.width, view.height)
            rows += [
                (x0 + left, y0 + top, x0 + right, y0 + bottom, label) for left, top, right, bottom, label in within
            ]
        return rows

    def _paste(self, out: np.ndarray, item: int, x: int, y: int, w: int, h: int) -> list[Row]:
        """Show an item at (x, y) with size w × h, of which any part may lie outside."""
        x0, y0, x1, y1 = max(x, 0), max(y, 0), min(x + w, out.shape[1]), min(y + h, out.shape[0])
        if x0 >= x1 or y0 >= y1:
            return []
        pixels = self.source.pixels(item)
        columns, start_x, width = _crop(pixels.shape[1], x, w, x0, x1)
        lines, start_y, height = _crop(pixels.shape[0], y, h, y0, y1)
        cv2.resize(pixels[lines, columns], (x1 - x0, y1 - y0), dst=out[y0:y1, x0:x1])
        rows = [
            (start_x + left * width, start_y + top * height, start_x + right * width, start_y + bottom * height, label)
            for left, top, right, bottom, label in self.source.labels(item).tolist()
        ]
        return visible_part(rows, (x0, y0, x1, y1), self.settings.min_visible)

    def _recolour(self, out: np.ndarray, random: Random) -> None:
        limits = self.settings.hue, self.settings.saturation, self.settings.brightness
        hue, saturation, brightness = (random.uniform(-limit, limit) for limit in limits)
        recolour(out, hue, 1 + saturation, 1 + brightness)
        if self.settings.contrast:
            change_contrast(out, 1 + random.uniform(-self.settings.contrast, self.settings.contrast))

    def _flip(self, out: np.ndarray, rows: list[Row], random: Random) -> list[Row]:
        height, width = out.shape[:2]
        if random.random() < self.settings.flip_horizontal:
            cv2.flip(out, 1, dst=out)
            rows = [(width - x1, y0, width - x0, y1, label) for x0, y0, x1, y1, label in rows]
        if random.random() < self.settings.flip_vertical:
            cv2.flip(out, 0, dst=out)
            rows = [(x0, height - y1, x1, height - y0, label) for x0, y0, x1, y1, label in rows]
        return rows

    def _turn(self, out: np.ndarray, rows: list[Row], random: Random) -> list[Row]:
        degrees = 0.0
        if self.settings.quarter_turns and random.random() < self.settings.quarter_turns:
            degrees += random.choice((90, 180, 270))
        if self.settings.rotation:
            degrees += random.uniform(-self.settings.rotation, self.settings.rotation)
        if not degrees:
            return rows
        height, width = out.shape[:2]
        return visible_part(rotate(out, rows, degrees), (0, 0, width, height), self.settings.min_visible)


def _crop(pixels: int, start: int, length: int, low: int, high: int) -> tuple[slice, float, float]:
    """Along one axis: the whole pixels that show between `low` and `high`, and the start and length that this gives
    the image. Rounding moves the image a little; its boxes move with it."""
    first = min(math.floor((low - start) * pixels / length), pixels - 1)
    last = max(math.ceil((high - start) * pixels / length), first + 1)
    scale = (high - low) / (last - first)
    return slice(first, last), low - first * scale, pixels * scale
