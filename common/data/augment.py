"""Mosaic, zoom and shift, MixUp, colour and flips.

Mosaic, zoom and shift are worked out as geometry first. Each image is then resized once, straight to its place in
the output, and only where it shows; no double-size canvas is ever made.
"""

import math
from random import Random

import cv2
import numpy as np

from common.data.images import FILL
from common.data.source import ImageSource
from common.experiment import Experiment

Row = tuple[float, float, float, float, float]  # pixel xyxy and the class


class Augmenter:
    def __init__(self, source: ImageSource, experiment: Experiment) -> None:
        self.source, self.experiment = source, experiment

    def draw(self, out: np.ndarray, index: int, partners: np.ndarray | None, random: Random) -> list[Row]:
        """Paint item `index` into `out` (H, W, 3) and return its boxes. With no `partners`, nothing is mixed in."""
        settings, (height, width) = self.experiment, out.shape[:2]

        def scene(canvas: np.ndarray, first: int) -> list[Row]:
            if partners is None or random.random() >= settings.mosaic:
                return self._compose(canvas, [first], random)
            return self._compose(canvas, [first, *(random.choice(partners) for _ in range(3))], random)

        rows = scene(out, index)
        if partners is not None and random.random() < settings.mixup:
            rows += scene(other := np.empty_like(out), random.choice(partners))
            share = random.betavariate(32, 32)
            cv2.addWeighted(out, share, other, 1 - share, 0, dst=out)
        hue, saturation, brightness = (
            random.uniform(-limit, limit) for limit in (settings.hue, settings.saturation, settings.brightness)
        )
        recolour(out, hue, 1 + saturation, 1 + brightness)
        if random.random() < settings.flip_horizontal:
            cv2.flip(out, 1, dst=out)
            rows = [(width - x1, y0, width - x0, y1, label) for x0, y0, x1, y1, label in rows]
        if random.random() < settings.flip_vertical:
            cv2.flip(out, 0, dst=out)
            rows = [(x0, height - y1, x1, height - y0, label) for x0, y0, x1, y1, label in rows]
        return rows

    def _compose(self, out: np.ndarray, items: list[int], random: Random) -> list[Row]:
        """One image round a point, or four that meet at it."""
        settings, (height, width) = self.experiment, out.shape[:2]
        zoom = random.uniform(1 - settings.zoom, 1 + settings.zoom)
        spread = zoom / 2 if len(items) == 4 else 0
        x, y = (
            round(side * (0.5 + random.uniform(-settings.shift, settings.shift) + random.uniform(-spread, spread)))
            for side in (width, height)
        )
        out.fill(FILL)
        rows = []
        for item, (left, up) in zip(items, [(1, 1), (0, 1), (1, 0), (0, 0)] if len(items) == 4 else [(0.5, 0.5)]):
            h, w = (max(1, round(side * zoom)) for side in self.source.fitted[item].tolist())
            rows += self._paste(out, item, x - round(left * w), y - round(up * h), w, h)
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
        rows = []
        for left, top, right, bottom, label in self.source.labels(item).tolist():
            left, right = start_x + left * width, start_x + right * width
            top, bottom = start_y + top * height, start_y + bottom * height
            box = max(left, x0), max(top, y0), min(right, x1), min(bottom, y1)
            visible = max(box[2] - box[0], 0) * max(box[3] - box[1], 0)
            if visible > self.experiment.min_visible * (right - left) * (bottom - top):  # thin boxes stay
                rows.append((*box, label))
        return rows


def _crop(pixels: int, start: int, length: int, low: int, high: int) -> tuple[slice, float, float]:
    """Along one axis: the whole pixels that show between `low` and `high`, and the start and length that this gives
    the image. Rounding moves the image a little; its boxes move with it."""
    first = min(math.floor((low - start) * pixels / length), pixels - 1)
    last = max(math.ceil((high - start) * pixels / length), first + 1)
    scale = (high - low) / (last - first)
    return slice(first, last), low - first * scale, pixels * scale


def recolour(image: np.ndarray, turn: float, saturation: float, brightness: float) -> None:
    """In place: turn the hue circle by a share, and scale saturation and value."""
    if (turn, saturation, brightness) == (0, 1, 1):
        return
    # An affine map is six times as fast as a lookup table. It can only add to the hue, which the way back wraps;
    # reading the image as BGR mirrors the circle, and so turns it the other way.
    there, back = (cv2.COLOR_RGB2HSV, cv2.COLOR_HSV2RGB) if turn >= 0 else (cv2.COLOR_BGR2HSV, cv2.COLOR_HSV2BGR)
    affine = np.array([[1, 0, 0, 180 * abs(turn)], [0, saturation, 0, 0], [0, 0, brightness, 0]], np.float32)
    cv2.cvtColor(cv2.transform(cv2.cvtColor(image, there, dst=image), affine, dst=image), back, dst=image)
