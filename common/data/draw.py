"""Boxes on images, and sheets of images."""

import colorsys
import functools
import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from common.data.images import fitted_size, resize
from common.fonts import BUNDLED, legible

Colour = tuple[int, int, int]


def class_colour(label: int) -> Colour:
    """Steps of the golden ratio round the hue circle keep neighbours apart. All are dark enough for white text."""
    red, green, blue = colorsys.hsv_to_rgb((0.6 + 0.382 * label) % 1, 0.9, 0.78)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: np.ndarray,
    boxes: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    scores: np.ndarray | None = None,
    side: int | None = None,
) -> np.ndarray:
    """An annotated copy of an RGB image, resized first so that its long side is `side`, if that is given."""
    size = fitted_size(image.shape[:2], (side, side), stretch=False) if side else image.shape[:2]
    boxes, canvas = boxes * (size[1] / image.shape[1]), resize(image, size).copy()
    thickness = max(2, round(max(size) / 500))
    for index in reversed(range(len(boxes))):  # the best on top
        x0, y0, x1, y1 = boxes[index].round().astype(int).tolist()
        label = int(labels[index])
        cv2.rectangle(canvas, (x0, y0), (x1 - 1, y1 - 1), class_colour(label), thickness)
        texts = [legible(classes[label], f"class {label}")]
        texts += [] if scores is None else [(f"{scores[index]:.2f}", BUNDLED)]
        tag = np.hstack([_tag(text, font, 6 * thickness, class_colour(label)) for text, font in texts])
        tag = tag[: size[0], : size[1]]
        top = y0 - len(tag) if y0 >= len(tag) else max(0, min(y0, size[0] - len(tag)))
        left = max(0, min(x0, size[1] - tag.shape[1]))
        canvas[top : top + len(tag), left : left + tag.shape[1]] = tag
    return canvas


def stamp(picture: np.ndarray, passed: bool) -> None:
    """The verdict, in the bottom right corner."""
    height = max(10, max(picture.shape[:2]) // 40)
    tag = _tag("PASS", BUNDLED, height, (30, 125, 50)) if passed else _tag("FAIL", BUNDLED, height, (200, 30, 30))
    tag = tag[: picture.shape[0], : picture.shape[1]]
    picture[-tag.shape[0] :, -tag.shape[1] :] = tag


@functools.lru_cache(maxsize=4096)
def _tag(text: str, font_path: str, height: int, colour: Colour) -> np.ndarray:
    font = ImageFont.truetype(font_path, height)
    tag = Image.new("RGB", (math.ceil(font.getlength(text)) + 4, round(1.3 * height)), colour)
    ImageDraw.Draw(tag).text((2, height), text, "white", font, anchor="ls")
    return np.asarray(tag)


def captioned(image: np.ndarray, text: str, side: int) -> np.ndarray:
    """The image fitted into a square, over a line of text of which the end is kept."""
    picture = resize(image, fitted_size(image.shape[:2], (side, side), stretch=False))
    line = _tag(*legible(text, "…"), 11, (60, 60, 60))[:, -side:]
    sheet = np.full((len(picture) + len(line), side, 3), 60, np.uint8)
    sheet[: len(picture), : picture.shape[1]], sheet[len(picture) :, : line.shape[1]] = picture, line
    return sheet


def contact_sheet(pictures: Sequence[np.ndarray], columns: int, gap: int = 4) -> np.ndarray:
    height, width = (max(picture.shape[axis] for picture in pictures) + gap for axis in (0, 1))
    columns = min(columns, len(pictures))
    sheet = np.full((math.ceil(len(pictures) / columns) * height - gap, columns * width - gap, 3), 255, np.uint8)
    for index, picture in enumerate(pictures):
        top, left = index // columns * height, index % columns * width
        sheet[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return sheet
