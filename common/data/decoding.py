"""Image files to upright pixels, each kind through a library that reads it right. Training and prediction share it."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from common.errors import UserError

READABLE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".bmp", ".dib", ".tif", ".tiff", ".webp"}
READABLE_SUFFIXES |= {".gif", ".avif", ".jp2", ".j2k", ".jpx", ".pgm", ".ppm", ".pbm", ".pnm", ".tga"}
RAW_SUFFIXES = {".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw"}  # a decoder would give only their previews
OTHER_SUFFIXES = {".heic", ".heif", ".jxl", ".exr", ".hdr", ".dcm", ".psd", *RAW_SUFFIXES}  # refused, not passed over
IMAGE_SUFFIXES = READABLE_SUFFIXES | OTHER_SUFFIXES
MAX_PIXELS = 2 * (Image.MAX_IMAGE_PIXELS or 0)  # where Pillow refuses a header: 179 megapixels
# What libjpeg says of sound files from webcams and phones. Any other warning means that pixels were made up.
HARMLESS_IN_JPEG = re.compile(
    r"\b\d\d? extraneous bytes before marker 0x(d9|db|c[0-2]|e.)|JFIF revision|Invalid SOS param|Adobe color transform"
)

warnings.simplefilter("ignore", Image.DecompressionBombWarning)
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # we name unreadable files ourselves


class UnreadableImage(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class Header(NamedTuple):
    size: tuple[int, int]  # (height, width) when upright
    pages: int  # of a TIFF, or frames of an animation
    comment: bytes


def read_header(path: Path) -> Header:
    with _opened(path) as image:
        turned = _orientation(image) > 4
        size = (image.width, image.height) if turned else (image.height, image.width)
        comment = image.info.get("comment") if image.format == "JPEG" else None
        return Header(size, _page_count(image), comment or b"")


def read_rgb(path: Path, page: int = 0) -> np.ndarray:
    """(H, W, 3) uint8 or uint16 RGB, upright; alpha is dropped."""
    with _opened(path) as image:
        if page:
            image.seek(page)
        if image.format in ("JPEG", "MPO"):
            pixels = _decode_jpeg(path)
        elif image.format == "TIFF" and max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1])) > 8:  # type: ignore[attr-defined]
            pixels = _decode_deep_tiff(path, page)
        elif image.format in ("PNG", "PPM", "JPEG2000") and _page_count(image) == 1:
            pixels = _decode_at_full_depth(path)
        else:
            orientation = _orientation(image)
            return _upright(np.asarray(_in_eight_bit_rgb(path, image)), orientation)
        if pixels.dtype not in (np.uint8, np.uint16):
            raise UnreadableImage(path, f"its samples are {pixels.dtype}, which has no fixed range; use 8 or 16 bits.")
        return _upright(pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB), _orientation(image))


def read_opacity(path: Path) -> np.ndarray | None:
    """(H, W) uint8, upright; None if the file has no transparency."""
    with _opened(path) as image:
        if not image.has_transparency_data:
            return None
        return _upright(np.asarray(image.convert("RGBA"))[..., 3], _orientation(image))


def is_an_image(path: Path) -> bool:
    """By its content, whatever it is called."""
    with contextlib.suppress(UnreadableImage), _opened(path) as image:
        return f".{str(image.format).lower()}" in READABLE_SUFFIXES
    return False


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Pillow reads the header, and so refuses a bomb before anything is unpacked."""
    if path.suffix.lower() in OTHER_SUFFIXES:
        raise UnreadableImage(path, f"we do not read {path.suffix} files; convert it to PNG, TIFF or JPEG.")
    try:
        with Image.open(path) as image:
            yield image
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(path, f"over the limit of {MAX_PIXELS / 1e6:.0f} megapixels; cut it up.") from None
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own ways to fail
        reason = getattr(error, "strerror", None) or "not an image, or a truncated or damaged one"
        raise UnreadableImage(path, f"{reason}; replace or remove it.") from error


def _page_count(image: Image.Image) -> int:
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a phone's further pictures are previews


def _orientation(image: Image.Image) -> int:
    """As browsers and labelling tools take it: from EXIF ahead of the pixels, never from XMP. Pillow turns a TIFF."""
    if image.format == "TIFF" or "exif" not in image.info:
        return 1
    exif = Image.Exif()
    with contextlib.suppress(Exception):  # broken metadata beside sound pixels
        exif.load(image.info["exif"])
    orientation = exif.get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.require(pixels, requirements=["C", "W"])


def _decode_jpeg(path: Path) -> np.ndarray:
    content = path.read_bytes()
    try:
        return simplejpeg.decode_jpeg(content, strict=True)
    except ValueError as error:
        warning = str(error)
    if HARMLESS_IN_JPEG.search(warning):
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB"))
        if (pixels[-1, -16:] != 128).any():  # libjpeg tells only its first warning; where data runs out, it leaves grey
            return pixels
    raise UnreadableImage(path, f"the image is truncated or damaged ({warning}); replace or remove it.")


def _decode_at_full_depth(path: Path) -> np.ndarray:
    """Pillow would cut 16-bit colour to its top 8 bits, where a 12-bit camera's picture is nearly black."""
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if pixels is None:
        raise UnreadableImage(path, "the image is truncated or damaged; replace or remove it.")
    return pixels


def _decode_deep_tiff(path: Path, number: int) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages[number].aspage()
        pixels = np.moveaxis(page.asarray(), page.axes.find("S"), -1) if "S" in page.axes else page.asarray()[..., None]
        orientation = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
    if page.photometric == tifffile.PHOTOMETRIC.RGB:
        return _upright(pixels[..., :3], orientation)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and pixels.dtype == np.uint16:
        return _upright(2**page.bitspersample - 1 - pixels[..., 0], orientation)
    if page.photometric == tifffile.PHOTOMETRIC.MINISBLACK:
        return _upright(pixels[..., 0], orientation)
    raise UnreadableImage(path, "it is neither grey nor RGB; convert it.")


def _in_eight_bit_rgb(path: Path, image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # converting would clip them
        raise UnreadableImage(path, f"we do not read {image.format} files of over 8 bits; convert it to PNG or TIFF.")
    return image.convert("RGBA" if "transparency" in image.info else "RGB").convert("RGB")
