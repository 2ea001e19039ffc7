"""The one image decoder, for training and prediction alike, and the geometry of fitting an image to the network."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from PIL import ExifTags, Image

from common.errors import UserError
from common.files import write_atomically
from common.machine import core_count

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
MAX_PIXELS = 2 * (Image.MAX_IMAGE_PIXELS or 0)  # where Pillow refuses a header: 179 megapixels
FILL = 114
Item = TypeVar("Item")
Result = TypeVar("Result")

warnings.simplefilter("ignore", Image.DecompressionBombWarning)
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # we name unreadable files ourselves


class UnreadableImage(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


def read_size(path: Path) -> tuple[int, int]:
    """(height, width) when upright, from the header alone."""
    try:
        with Image.open(path) as image:
            # Pillow turns a TIFF's size itself, and would decode a whole PNG to look for a tag that it lacks.
            turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (image.width, image.height) if turned else (image.height, image.width)
    except Image.DecompressionBombError:
        raise UnreadableImage(path, f"over the limit of {MAX_PIXELS / 1e6:.0f} megapixels; cut it up.") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or "not an image, or a damaged one"
        raise UnreadableImage(path, f"{reason}; replace or remove it.") from None


def read_pixels(path: Path) -> np.ndarray:
    """(H, W) or (H, W, 3) BGR at the file's own depth, upright; alpha is dropped."""
    read_size(path)  # refuses a bomb before it is unpacked
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise UnreadableImage(path, "the image is truncated or damaged; replace or remove it.")
    return pixels


def read_rgb(path: Path) -> np.ndarray:
    """(H, W, 3) uint8 or uint16 RGB, upright."""
    pixels = read_pixels(path)
    if pixels.dtype not in (np.uint8, np.uint16):
        raise UnreadableImage(path, f"its samples are {pixels.dtype}, which has no fixed range; use 8 or 16 bits.")
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if pixels.ndim == 2 else cv2.COLOR_BGR2RGB)


def read_image(path: Path, bit_depth: int | None = None) -> np.ndarray:
    """(H, W, 3) uint8 RGB, upright."""
    return to_eight_bits(read_rgb(path), bit_depth)


def bits_used(pixels: np.ndarray) -> int:
    """The least of 8, 10, 12, 14 and 16 bits that holds the brightest sample."""
    return max(8, -(-int(pixels.max()).bit_length() // 2) * 2)


def to_eight_bits(pixels: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """A model keeps its data's `bit_depth`, so that a glint cannot change the exposure of a whole frame."""
    if pixels.dtype == np.uint8:
        return pixels
    return (pixels >> ((bit_depth or bits_used(pixels)) - 8)).clip(max=255).astype(np.uint8)


def encode_image(image: np.ndarray, suffix: str) -> bytes:
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


def write_image(path: Path, image: np.ndarray) -> None:
    write_atomically(path, encode_image(image, path.suffix))


def fitted_size(size: tuple[int, int], frame: tuple[int, int], stretch: bool) -> tuple[int, int]:
    """The size at which an image just fits the frame."""
    if stretch:
        return frame
    scale = min(frame[0] / size[0], frame[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if image.shape[:2] == size:
        return image
    # Beyond a half, bilinear sampling skips pixels, and with them hairline defects.
    skips_pixels = image.shape[0] > 2 * size[0] or image.shape[1] > 2 * size[1]
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA if skips_pixels else cv2.INTER_LINEAR)


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 32) -> Iterator[Result]:
    """`map` on threads, in order, and never more than `ahead` results in front of the reader."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(min(8, core_count())) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
