"""Every shape that a labelling tool draws becomes the upright box that encloses it."""

import math
from collections.abc import Iterable, Sequence

Box = tuple[float, float, float, float]  # xyxy


def enclosing(points: Iterable[Sequence[float]]) -> Box:
    xs, ys = zip(*((float(x), float(y)) for x, y in points), strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def in_pairs(coordinates: Sequence[float]) -> list[tuple[float, float]]:
    return list(zip(coordinates[::2], coordinates[1::2], strict=True))


def turned(box: Box, radians: float) -> Box:
    """Of a rectangle that is turned about its centre, either way."""
    x0, y0, x1, y1 = box
    cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
    width, height = x1 - x0, y1 - y0
    return round_centre((x0 + x1) / 2, (y0 + y1) / 2, width * cos + height * sin, width * sin + height * cos)


def round_centre(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def at_least_a_pixel(box: Box) -> Box:
    """A point or a level line has no area, but marks a defect all the same."""
    x0, y0, x1, y1 = box
    return round_centre((x0 + x1) / 2, (y0 + y1) / 2, max(x1 - x0, 1), max(y1 - y0, 1))
