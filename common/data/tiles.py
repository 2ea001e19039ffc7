"""Cutting large images into overlapping tiles, in the same way for training and prediction."""

import math

import numpy as np

Window = tuple[int, int, int, int]  # pixel xyxy


def tile_windows(size: tuple[int, int], tile: int, overlap: float) -> list[Window]:
    """Evenly spaced tiles that cover the image; with `tile` = 0, the whole image."""

    def spans(length: int) -> list[tuple[int, int]]:
        if not 0 < tile < length:
            return [(0, length)]
        gaps = math.ceil((length - tile) / max(1, tile * (1 - overlap)))
        return [(start, start + tile) for start in (gap * (length - tile) // gaps for gap in range(gaps + 1))]

    return [(x0, y0, x1, y1) for y0, y1 in spans(size[0]) for x0, x1 in spans(size[1])]


def boxes_in(window: Window, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes clipped to a tile, in its coordinates, and which of them are more than a sliver.

    A long scratch has a small share of itself in every tile, so a piece is also measured against the tile.
    """
    corner, size = np.array(window[:2]), np.array(window[2:]) - window[:2]
    clipped = np.clip(boxes - np.tile(corner, 2), 0, np.tile(size, 2))
    needed = np.minimum(0.25 * (boxes[:, 2:] - boxes[:, :2]), 0.05 * size)
    return clipped, (clipped[:, 2:] - clipped[:, :2] >= needed).all(1)
