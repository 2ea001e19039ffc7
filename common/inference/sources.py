"""What can be predicted on: files, folders, globs, videos and arrays, as one lazy stream of frames."""

import glob
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from common.data.decoding import IMAGE_SUFFIXES, UnreadableImage, read_rgb
from common.data.readers.files import list_files, with_suffix
from common.errors import UserError

VIDEO_SUFFIXES = {".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv"}
Source = str | Path | np.ndarray | Image.Image | Iterable[Any]


@dataclass
class Frame:
    read: Callable[[], np.ndarray]  # RGB, 8 or 16 bits; called on a decoding thread
    path: Path | None = None
    number: int | None = None  # in its video, from 0
    rate: float = 0.0  # of its video, in frames a second

    @classmethod
    def of_file(cls, path: Path) -> "Frame":
        return cls(lambda: read_rgb(path), path)

    @property
    def name(self) -> str:
        return str(self.path or "array") + ("" if self.number is None else f"#{self.number}")


def find_files(source: str | Path) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    files = (file for match in matches for file in (list_files(match) if match.is_dir() else [match]))
    if found := with_suffix(dict.fromkeys(files), *IMAGE_SUFFIXES, *VIDEO_SUFFIXES):
        return found
    raise UserError(f"There are no images or videos in {source}." if matches else f"There is nothing at {source}.")


def frames(source: Source) -> Iterator[Frame]:
    if isinstance(source, str | Path):
        return itertools.chain.from_iterable(map(_frames_of, find_files(source)))
    if isinstance(source, Image.Image):
        upright = ImageOps.exif_transpose(source)
        source = np.asarray(upright if upright.mode.startswith("I") else upright.convert("RGB"))
    if isinstance(source, np.ndarray) and source.ndim != 4:
        image = _as_rgb(source)
        return iter([Frame(lambda: image)])
    if not isinstance(source, Iterable) or hasattr(source, "detach"):
        raise UserError(f"Cannot predict on a {type(source).__name__}: pass paths or NumPy arrays.")
    return itertools.chain.from_iterable(map(frames, source))


def _as_rgb(array: np.ndarray) -> np.ndarray:
    """Always a copy: a camera may fill the same array again while earlier frames still wait for their batch."""
    pixels = np.atleast_3d(array)
    if array.ndim < 2 or pixels.shape[2] not in (1, 3, 4) or not array.size or array.dtype not in ("uint8", "uint16"):
        raise UserError(
            f"An image array must be uint8 or uint16, (H, W) or (H, W, 3) RGB; got {array.dtype} {array.shape}."
        )
    return np.array(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)), order="C")


def _frames_of(path: Path) -> Iterator[Frame]:
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        yield Frame.of_file(path)
        return
    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    rate, promised, number = video.get(cv2.CAP_PROP_FPS), video.get(cv2.CAP_PROP_FRAME_COUNT), 0
    try:
        while (pixels := video.read()[1]) is not None:
            yield Frame(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB).view, path, number, rate)
            number += 1
    finally:
        video.release()

    def fail() -> np.ndarray:
        raise UnreadableImage(path, f"the video is damaged, or in an unknown format; {number} frames could be read.")

    if number == 0 or number < 0.9 * promised:  # some containers only estimate their length
        yield Frame(fail, path)
