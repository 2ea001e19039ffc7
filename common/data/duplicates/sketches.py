"""What is kept of each image after decoding it once: a digest, a thumbnail and its corners' descriptors."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from common import machine
from common.data.decoding import UnreadableImage, read_rgb
from common.data.images import bits_used, map_ahead, read_image, to_eight_bits
from common.data.records import Problem, Record

SIDE = 64  # of a thumbnail
FEATURE_AREA = 256 * 256  # of the image in which corners are looked for
FEATURES = 160
GREY_BYTES = 2**31  # of pictures that are kept to be compared; the rest are decoded again for that
LEVELS, LEVEL_STEP = 4, 1.25  # corners are found over this range of sizes, which is how far a crop may be enlarged


class Features(NamedTuple):
    points: np.ndarray  # (N, 2) in the image's own pixels
    descriptors: np.ndarray  # (N, 32) ORB's 256 bits
    mirrored: np.ndarray  # (N, 32) of the same corners in the mirror image
    pixel: float  # how many of the image's pixels make one of those in which they were found


class Sketch(NamedTuple):
    digest: str  # of the pixels
    size: tuple[int, int]
    thumbnail: np.ndarray  # (SIDE, SIDE) grey
    features: Features | None
    bit_depth: int | None = None  # that a 16-bit file uses
    readable: bool = True
    grey: np.ndarray | None = None  # the whole picture, while the search lasts


def sketch_all(records: Sequence[Record], problems: list[Problem], known: Mapping[Path, Sketch]) -> list[Sketch]:
    new = [record for record in records if record.path not in known]
    pixels = np.cumsum([math.prod(record.size) for record in new])
    room = min(GREY_BYTES, machine.memory_bytes() / 8 / machine.jobs())
    kept_whole = {record.path for record, so_far in zip(new, pixels) if so_far <= room}

    def sketch(path: Path) -> Sketch:
        if path in known:
            return known[path]
        try:
            image = read_rgb(path)
        except UnreadableImage as error:
            problems.append(Problem("unreadable image", str(path), error.reason, fatal=True))
            return Sketch(str(path), (SIDE, SIDE), np.zeros((SIDE, SIDE), np.uint8), None, readable=False)
        grey = cv2.cvtColor(to_eight_bits(image), cv2.COLOR_RGB2GRAY)
        thumbnail = cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
        bit_depth = bits_used(image) if image.dtype == np.uint16 else None
        digest = hashlib.sha256(image.data).hexdigest()[:20]
        whole = grey if path in kept_whole else None
        return Sketch(digest, grey.shape, thumbnail, _features(grey), bit_depth, grey=whole)

    chunks = (records[start : start + 8] for start in range(0, len(records), 8))
    sketched = map_ahead(lambda chunk: [sketch(record.path) for record in chunk], chunks)
    return [one for chunk in sketched for one in chunk]


def read_grey(path: Path) -> np.ndarray:
    return cv2.cvtColor(read_image(path), cv2.COLOR_RGB2GRAY)


def _features(grey: np.ndarray) -> Features | None:
    shrink = max(1.0, math.sqrt(grey.size / FEATURE_AREA))
    height, width = (round(side / shrink) for side in grey.shape)
    if min(height, width) < 48:
        return None
    small = cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA)
    small = cv2.equalizeHist(small)  # steel has little contrast, and a copy's exposure may have been changed
    orb = cv2.ORB.create(FEATURES, LEVEL_STEP, LEVELS, edgeThreshold=16, scoreType=cv2.ORB_FAST_SCORE, fastThreshold=25)
    corners, descriptors = orb.detectAndCompute(small, None)
    if descriptors is None:
        return None
    points = (np.asarray(cv2.KeyPoint.convert(corners)) + 0.5) * [grey.shape[1] / width, grey.shape[0] / height] - 0.5
    for corner in corners:
        corner.pt = (width - 1 - corner.pt[0], corner.pt[1])
        corner.angle = (180 - corner.angle) % 360
    _, mirrored = orb.compute(cv2.flip(small, 1), corners)
    if mirrored is None or len(mirrored) != len(descriptors):
        mirrored = descriptors
    return Features(points.astype(np.float32), descriptors, mirrored, shrink)
