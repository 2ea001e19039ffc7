"""How a checkpoint knows the images that it trained on, though they be renamed, saved again, resized or split anew.

Of each it keeps 64 random projections of a thumbnail, which are too few to rebuild a picture from, and how near
another must come to be taken for it.
"""

import functools

import numpy as np

PROJECTIONS = 64
MAX_DISTANCE = 5.0  # in grey levels, as the root mean square over the thumbnail
MAX_SHARE = 0.5  # of the way to the nearest other picture, which under a fixed camera is not far


def imprint_of(thumbnail: np.ndarray) -> np.ndarray:
    """(PROJECTIONS,). The distance between two imprints is about that between their thumbnails."""
    return (thumbnail.ravel().astype(np.float32) - 128) @ _projection(thumbnail.size)


def remember(imprints: np.ndarray, families: np.ndarray) -> np.ndarray:
    """(N, PROJECTIONS + 1): each imprint, and its reach."""
    reaches = []
    for start in range(0, len(imprints), 1024):
        rows = slice(start, start + 1024)
        distances = _distances(imprints[rows], imprints)
        distances[families[rows, None] == families] = np.inf
        reaches.append(np.minimum(MAX_SHARE * distances.min(1), MAX_DISTANCE))
    return np.column_stack([imprints, np.concatenate(reaches)]).astype(np.float32)


def recognise(imprints: np.ndarray, memory: np.ndarray) -> np.ndarray:
    """For each imprint, whether it is that of a remembered image."""
    if not len(memory):
        return np.zeros(len(imprints), bool)
    chunks = (imprints[start : start + 1024] for start in range(0, len(imprints), 1024))
    return np.concatenate([(_distances(chunk, memory[:, :-1]) <= memory[:, -1] + 1e-3).any(1) for chunk in chunks])


@functools.cache
def _projection(pixels: int) -> np.ndarray:
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream the same in every release
    return (random.standard_normal((pixels, PROJECTIONS)) / np.sqrt(pixels * PROJECTIONS)).astype(np.float32)


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.sqrt(((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T).clip(0))
