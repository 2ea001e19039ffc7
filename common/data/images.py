"""Images as the models take them: 8 bits, and fitted to the network."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from common.data.decoding import read_rgb
from common.files import write_atomically
from common.machine import core_count

FILL = 114
HELD_BYTES = 2**27  # of whole images that may wait at one stage of prediction
ANNOTATED = b"annotated by defectdet"  # the comment in a JPEG that we have drawn on
Item = TypeVar("Item")
Result = TypeVar("Result")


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


def encode_annotated(image: np.ndarray) -> bytes:
    """A JPEG that says what it is, so that no copy of it is ever trained on."""
    content = encode_image(image, ".jpg")
    after_jfif = 4 + int.from_bytes(content[4:6], "big")
    comment = b"\xff\xfe" + (2 + len(ANNOTATED)).to_bytes(2, "big") + ANNOTATED
    return content[:after_jfif] + comment + content[after_jfif:]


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
    if skips_pixels:  # so does OpenCV's averaging if a side grows, as one may in stretching
        shrunk = min(size[1], image.shape[1]), min(size[0], image.shape[0])
        return resize(cv2.resize(image, shrunk, interpolation=cv2.INTER_AREA), size)
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 32, weigh: Callable[[Result], int] | None = None
) -> Iterator[Result]:
    """`map` on threads, in order, and never more than `ahead` results in front of the reader.

    `weigh` gives a result's bytes. The lead then starts at two, and grows up to HELD_BYTES of the heaviest so far.
    """
    pending: deque[Future[Result]] = deque()
    allowed = min(ahead, 2) if weigh else ahead
    heaviest = 0
    with ThreadPoolExecutor(min(8, core_count())) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            while len(pending) >= allowed:
                heaviest = max(heaviest, weigh(pending[0].result()) if weigh else 0)
                if heaviest:
                    allowed = min(ahead, allowed + 1, max(2, HELD_BYTES // heaviest))
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
