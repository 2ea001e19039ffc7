"""The training images as flat arrays. Each is decoded once, if the cache has room for it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from common.data.cache import PixelCache, Room
from common.data.images import fitted_size, read_image, resize
from common.data.records import Record
from common.data.tiles import boxes_in, tile_windows
from common.detector import BoxCensus
from common.settings import Preprocessing


class ImageSource:
    """One item for each image, or each tile of it.

    Arrays instead of Python objects keep forked workers from slowly copying the labels by touching reference counts.
    """

    def __init__(self, records: Sequence[Record], settings: Preprocessing, room: Room | None = None) -> None:
        images, paths, windows, rows = [], [], [], []
        for number, record in enumerate(records):
            for window in tile_windows(record.size, settings.tile, settings.tile_overlap):
                boxes, kept = boxes_in(window, record.boxes)
                shares = boxes / ([window[2] - window[0], window[3] - window[1]] * 2)
                rows.append(np.column_stack([shares, record.labels])[kept & ~record.crowd])
                images.append(number)
                paths.append(str(record.path))
                windows.append(window)
        self.size = settings.size
        self.bit_depth = settings.bit_depth
        self.paths, self.windows = np.array(paths), np.array(windows)
        self.images = np.array(images)  # the number of each item's image
        self.rows = np.concatenate(rows)  # (boxes, 5): xyxy as shares of the item, and the class
        self.row_starts = np.cumsum([0, *map(len, rows)])

        self.sizes = (self.windows[:, 2:] - self.windows[:, :2])[:, ::-1]
        self.fitted = np.array([fitted_size(size, settings.size, settings.stretch) for size in self.sizes])
        self.stored = np.minimum(self.sizes, self.fitted)  # small images are enlarged only once, in the augmentation
        self.cache = PixelCache(3 * self.stored.prod(1), room or Room())

    def census(self) -> BoxCensus:
        item_sides = np.repeat(self.fitted[:, ::-1], np.diff(self.row_starts), 0)
        sides = (self.rows[:, 2:4] - self.rows[:, :2]) * item_sides
        return BoxCensus(torch.from_numpy(sides).float(), torch.from_numpy(self.rows[:, 4]).long(), len(self))

    def __len__(self) -> int:
        return len(self.paths)

    def labels(self, index: int) -> np.ndarray:
        return self.rows[self.row_starts[index] : self.row_starts[index + 1]]

    def pixels(self, index: int) -> np.ndarray:
        """(H, W, 3), at most the fitted size. It may be the cache itself: do not write to it."""
        filled = self.cache.filled.numpy()
        if index < len(filled) and filled[index]:
            return self._slot(index)
        image = read_image(Path(self.paths[index]), self.bit_depth)
        for item in self._cached_tiles_of(index):  # two workers may race here, but they write the same bytes
            self._slot(item)[:] = self._cut(image, item)
            filled[item] = True
        return self._slot(index) if index < len(filled) else self._cut(image, index)

    def _cached_tiles_of(self, index: int) -> range:
        """The items of its image that the cache has room for, so that the image is decoded once for them all."""
        first, end = np.searchsorted(self.images, [self.images[index], self.images[index] + 1])
        return range(first, min(end, len(self.cache))) if index < len(self.cache) else range(0)

    def _slot(self, index: int) -> np.ndarray:
        return self.cache.slot(index).reshape(*self.stored[index], 3)

    def _cut(self, image: np.ndarray, index: int) -> np.ndarray:
        x0, y0, x1, y1 = self.windows[index]
        return resize(image[y0:y1, x0:x1], tuple(self.stored[index].tolist()))
