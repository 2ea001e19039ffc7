"""What can be predicted on: files, folders, globs, videos, cameras and arrays, as one lazy stream of frames."""

import functools
import glob
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

from common.data.decoding import IMAGE_SUFFIXES, UnreadableImage, is_an_image, read_header, read_rgb
from common.data.readers.files import list_files
from common.errors import UserError
from common.inference.live import is_live, newest_frames, public_name
from common.inference.videos import VIDEO_SUFFIXES, read_video

NOT_IMAGES = {".txt", ".json", ".xml", ".csv", ".yaml", ".yml", ".md", ".log", ".db"}
ONE_PAGE = {".jpg", ".jpeg", ".bmp"}
Source = str | int | Path | np.ndarray | Image.Image | Iterable[Any]
Colour = Literal["rgb", "bgr"] | None


@dataclass
class Frame:
    read: Callable[[], np.ndarray]  # RGB, 8 or 16 bits; called on a decoding thread
    path: Path | None = None
    number: int | None = None  # in its video or among its file's pages, from 0
    rate: float = 0.0  # of its video, in frames a second; 0 for a still image
    live: str = ""  # the name of the camera or stream that it came from
    dropped: int = 0  # the frames of that source which went uninspected just before it

    @classmethod
    def of_file(cls, path: Path) -> "Frame":
        return cls(lambda: read_rgb(path), path)

    @property
    def name(self) -> str:
        return str(self.path or self.live or "array") + ("" if self.number is None else f"#{self.number}")


def find_files(source: str | Path) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    files = (file for match in matches for file in (list_files(match) if match.is_dir() else [match]))
    found = [file for file in dict.fromkeys(files) if _is_to_be_inspected(file)]
    if found:
        return found
    raise UserError(f"There are no images or videos in {source}." if matches else f"There is nothing at {source}.")


def frames(source: Source, colour: Colour = None) -> Iterator[Frame]:
    if isinstance(source, str | int) and is_live(source):
        name = public_name(source)
        return (Frame(pixels.view, None, number, 0, name, dropped) for pixels, number, dropped in newest_frames(source))
    if isinstance(source, str | Path):
        return itertools.chain.from_iterable(map(_frames_of, find_files(source)))
    if isinstance(source, Image.Image):
        upright = ImageOps.exif_transpose(source)
        return frames(np.asarray(upright if upright.mode.startswith("I") else upright.convert("RGB")), "rgb")
    if isinstance(source, np.ndarray) and source.ndim != 4:
        image = _as_rgb(source, colour)
        return iter([Frame(lambda: image)])
    if not isinstance(source, Iterable) or hasattr(source, "detach"):
        raise UserError(f"Cannot predict on a {type(source).__name__}: pass paths or NumPy arrays.")
    return itertools.chain.from_iterable(frames(item, colour) for item in source)


def _is_to_be_inspected(file: Path) -> bool:
    suffix = file.suffix.lower()
    return suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES or (suffix not in NOT_IMAGES and is_an_image(file))


def _as_rgb(array: np.ndarray, colour: Colour) -> np.ndarray:
    """Always a copy: a camera may fill the same array again while earlier frames still wait for their batch."""
    pixels = np.atleast_3d(array)
    if array.ndim < 2 or pixels.shape[2] not in (1, 3, 4) or not array.size or array.dtype not in ("uint8", "uint16"):
        raise UserError(
            f"An image array must be uint8 or uint16, (H, W) or (H, W, 3); got {array.dtype} {array.shape}."
        )
    pixels = np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
    order = str(colour).lower()
    if order not in ("rgb", "bgr") and (colour or (pixels[..., 0] != pixels[..., 2]).any()):
        raise UserError('Say how this array holds its colours: colour="rgb", or colour="bgr" if it comes from OpenCV.')
    return np.array(pixels[..., ::-1] if order == "bgr" else pixels, order="C")


def _frames_of(path: Path) -> Iterator[Frame]:
    try:
        if path.suffix.lower() in VIDEO_SUFFIXES:
            for number, (pixels, rate) in enumerate(read_video(path)):
                yield Frame(pixels.view, path, number, rate)
            return
        pages = 1 if path.suffix.lower() in ONE_PAGE else read_header(path).pages
    except UnreadableImage as error:
        yield Frame(functools.partial(_fail, error), path)
        return
    for page in range(pages):
        yield Frame(functools.partial(read_rgb, path, page), path, page if pages > 1 else None)


def _fail(error: UnreadableImage) -> np.ndarray:
    raise error
