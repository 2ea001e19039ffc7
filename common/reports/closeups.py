"""A defect seen from close by. Outlines lie just outside their boxes and carry no tag, so that nothing hides it."""

import cv2
import numpy as np

from common.data.images import fitted_size, read_image, resize
from common.data.records import Record

SIDE = 288
CONTEXT = 2.5  # times the box's length is shown,
LEAST_SHOWN = 48  # and at least this many pixels
GAP = 3
LABEL_COLOUR, DETECTION_COLOUR = (0, 230, 90), (255, 50, 200)
LEGEND = "In the pictures, green is a label and pink is a detection."


def closeup(record: Record, detected: np.ndarray, focus: np.ndarray | None) -> np.ndarray:
    """A square round the box `focus`, or else the whole image, with the labels and the `detected` boxes."""
    image = read_image(record.path)
    start, end = _window(np.array(image.shape[1::-1]), focus)
    part = image[start[1] : end[1], start[0] : end[0]]
    height, width = fitted_size(part.shape[:2], (SIDE, SIDE), stretch=False)
    shown = resize(part, (height, width)).copy()
    scale = np.array([width, height]) / (end - start)
    for boxes, colour in ((record.boxes, LABEL_COLOUR), (detected, DETECTION_COLOUR)):
        for low, high in (boxes.reshape(-1, 2, 2) - start) * scale:
            corners = np.concatenate([low - GAP, high + GAP]).clip(-GAP, SIDE + GAP).round().astype(int).tolist()
            is_in_view = (high > 0).all() and (low < (width, height)).all()
            if is_in_view:
                cv2.rectangle(
                    shown, _within(corners[:2], width, height), _within(corners[2:], width, height), colour, 2
                )
    square = np.full((SIDE, SIDE, 3), 240, np.uint8)
    top, left = (SIDE - height) // 2, (SIDE - width) // 2
    square[top : top + height, left : left + width] = shown
    return square


def _within(corner: list[int], width: int, height: int) -> tuple[int, int]:
    """A box that fills the view must still show its outline."""
    return min(max(corner[0], 0), width - 1), min(max(corner[1], 0), height - 1)


def _window(size: np.ndarray, focus: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    if focus is None:
        return np.zeros(2, int), size
    sides = np.minimum(round(max(LEAST_SHOWN, CONTEXT * (focus[2:] - focus[:2]).max())), size)
    start = ((focus[:2] + focus[2:] - sides) / 2).round().astype(int).clip(0, size - sides)
    return start, start + sides
