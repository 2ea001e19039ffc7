"""Changes to one (H, W, 3) uint8 image, in place, and to its boxes."""

import cv2
import numpy as np

from common.data.images import FILL
from common.data.tiles import Window

Row = tuple[float, float, float, float, float]  # pixel xyxy and the class


def visible_part(rows: list[Row], window: Window, min_visible: float) -> list[Row]:
    """The boxes clipped to the window. Those left with too small a share go; thin ones stay."""
    kept = []
    for left, top, right, bottom, label in rows:
        x0, y0, x1, y1 = max(left, window[0]), max(top, window[1]), min(right, window[2]), min(bottom, window[3])
        if max(x1 - x0, 0) * max(y1 - y0, 0) > min_visible * abs((right - left) * (bottom - top)):
            kept.append((x0, y0, x1, y1, label))
    return kept


def recolour(image: np.ndarray, turn: float, saturation: float, brightness: float) -> None:
    """Turn the hue circle by a share, and scale saturation and value."""
    if (turn, saturation, brightness) == (0, 1, 1):
        return
    # An affine map is six times as fast as a lookup table. It can only add to the hue, which the way back wraps;
    # reading the image as BGR mirrors the circle, and so turns it the other way.
    there, back = (cv2.COLOR_RGB2HSV, cv2.COLOR_HSV2RGB) if turn >= 0 else (cv2.COLOR_BGR2HSV, cv2.COLOR_HSV2BGR)
    affine = np.array([[1, 0, 0, 180 * abs(turn)], [0, saturation, 0, 0], [0, 0, brightness, 0]], np.float32)
    cv2.cvtColor(cv2.transform(cv2.cvtColor(image, there, dst=image), affine, dst=image), back, dst=image)


def change_contrast(image: np.ndarray, gain: float) -> None:
    mean = sum(cv2.mean(image)) / 3
    cv2.addWeighted(image, gain, image, 0, mean * (1 - gain), dst=image)


def rotate(image: np.ndarray, rows: list[Row], degrees: float) -> list[Row]:
    """About the centre. Returns the boxes that enclose the turned ones, which may reach outside the image."""
    height, width = image.shape[:2]
    of_pixels = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    image[:] = cv2.warpAffine(image, of_pixels, (width, height), borderValue=(FILL,) * 3)

    of_boxes = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)  # a box counts from a pixel's edge
    turned = []
    for x0, y0, x1, y1, label in rows:
        x, y = (of_boxes @ [[x0, x1, x0, x1], [y0, y0, y1, y1], [1, 1, 1, 1]]).tolist()
        turned.append((min(x), min(y), max(x), max(y), label))
    return turned


def blur(image: np.ndarray, sigma: float) -> None:
    if sigma > 0:
        cv2.GaussianBlur(image, (0, 0), sigma, dst=image)


def add_noise(image: np.ndarray, sigma: float, seed: int) -> None:
    """`sigma` is a share of full white. The channels get the same noise, so that a grey image stays grey."""
    noise = np.random.default_rng(seed).standard_normal(image.shape[:2], np.float32) * np.float32(255 * sigma)
    cv2.add(image, cv2.merge([noise.round().astype(np.int16)] * 3), dst=image, dtype=cv2.CV_8U)
