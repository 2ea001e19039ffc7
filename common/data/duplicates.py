"""Finding images that show the same picture, though re-encoded, resized, flipped or turned by quarters."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from common.data.decoding import UnreadableImage, read_rgb
from common.data.images import bits_used, map_ahead, to_eight_bits
from common.data.records import Problem

SIDE = 64  # of a thumbnail
NEIGHBOURS = 12  # compared in full with each image; a larger family is still joined through its members
SEARCH_RADIUS = 0.2
MIN_CORRELATION = 0.98  # of the thumbnails
MIN_DETAIL_CORRELATION = 0.9  # of their fine detail, in which plain surfaces under the same lamp differ


class Families(NamedTuple):
    near: np.ndarray  # equal for images of the same picture
    digests: list[str]  # of the pixels
    bit_depth: int | None  # the most that any 16-bit file uses


def find_duplicates(paths: Sequence[Path], problems: list[Problem]) -> Families:
    """This decodes every image, so it is also where damaged ones are found."""

    depths: set[int] = set()

    def look(path: Path) -> tuple[str, np.ndarray]:
        try:
            image = read_rgb(path)
        except UnreadableImage as error:
            problems.append(Problem("unreadable image", str(path), error.reason, fatal=True))
            return str(path), np.zeros((SIDE, SIDE), np.uint8)
        if image.dtype == np.uint16:
            depths.add(bits_used(image))
        grey = cv2.cvtColor(to_eight_bits(image), cv2.COLOR_RGB2GRAY)
        return hashlib.sha256(image.data).hexdigest()[:20], cv2.resize(grey, (SIDE, SIDE), interpolation=cv2.INTER_AREA)

    numbers: dict[str, int] = {}
    digests, thumbnails = [], []
    chunks = (paths[start : start + 8] for start in range(0, len(paths), 8))
    for chunk in map_ahead(lambda chunk: [look(path) for path in chunk], chunks):
        for digest, thumbnail in chunk:
            if digest not in numbers:
                numbers[digest] = len(numbers)
                thumbnails.append(thumbnail)
            digests.append(digest)
    return Families(_families(thumbnails)[[numbers[digest] for digest in digests]], digests, max(depths, default=None))


def _families(thumbnails: list[np.ndarray]) -> np.ndarray:
    count = len(thumbnails)
    chunks = (np.array(thumbnails[start : start + 512], np.float32) for start in range(0, count, 512))
    signatures = np.concatenate([_signatures(chunk) for chunk in chunks])
    _, nearest = KDTree(signatures).query(signatures, NEIGHBOURS, distance_upper_bound=SEARCH_RADIUS, workers=-1)
    rows, ranks = np.nonzero((nearest < count) & (nearest != np.arange(count)[:, None]))
    candidates = np.unique(np.sort(np.stack([rows, nearest[rows, ranks]], 1)), axis=0)
    twins = candidates[[_same_picture(thumbnails[a], thumbnails[b]) for a, b in candidates]].reshape(-1, 2)
    return connected_components(coo_array((np.ones(len(twins)), twins.T), (count, count)), directed=False)[1]


def _signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Unit vectors that flips and turns leave alone: a flip changes the signs of a cosine transform, and a
    transposition transposes it."""
    low = np.abs(dctn(thumbnails, axes=(1, 2), norm="ortho")[:, :7, :7])
    rows, columns = (indices[1:] for indices in np.triu_indices(7))
    # Weighting by frequency stops the lighting, which many images share, from drowning the content.
    symmetric = (low[:, rows, columns] + low[:, columns, rows]) * np.hypot(rows, columns)
    return symmetric / (np.linalg.norm(symmetric, axis=1, keepdims=True) + 1e-6)


def _same_picture(a: np.ndarray, b: np.ndarray) -> bool:
    def correlation(x: np.ndarray, y: np.ndarray) -> float:
        x, y = x - x.mean(), y - y.mean()
        return float(np.vdot(x, y) / (np.sqrt(np.vdot(x, x) * np.vdot(y, y)) + 1e-6))

    def detail(x: np.ndarray) -> np.ndarray:
        # What runs the whole length of the picture, as the edge of a strip does, is the same in every frame.
        fine = x - cv2.blur(x, (5, 5))
        return fine - fine.mean(0) - fine.mean(1, keepdims=True)

    first, second = a.astype(np.float32), b.astype(np.float32)
    poses = [np.rot90(side, turns) for side in (second, second.T) for turns in range(4)]
    second = np.ascontiguousarray(max(poses, key=lambda pose: np.einsum("ij,ij", first, pose)))
    return (
        correlation(first, second) >= MIN_CORRELATION
        and correlation(detail(first), detail(second)) >= MIN_DETAIL_CORRELATION
    )
