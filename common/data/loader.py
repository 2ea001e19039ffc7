"""Training batches. Each is a pure function of (seed, epoch, step), whichever processes make its shares and when."""

import math
from collections.abc import Sequence
from random import Random

import numpy as np
import torch
from torch.utils.data import Dataset

from common.data.augment import Augmenter
from common.data.effects import Row
from common.data.records import match_classes
from common.data.source import ImageSource
from common.detector import Batch, Targets
from common.errors import UserError, suggest
from common.settings import Optimisation


class Batches(Dataset[Batch]):
    """One rank's shares, indexed by the step of the whole run, so that workers prefetch across the end of an epoch."""

    def __init__(
        self, augmenter: Augmenter, repeats: np.ndarray, settings: Optimisation, rank: int = 0, world_size: int = 1
    ) -> None:
        self.augmenter = augmenter
        self.source = augmenter.source
        self.repeats = repeats
        self.settings = settings
        self.rank = rank
        self.share = share_of(settings.batch_size, world_size)
        self.items_an_epoch = settings.epoch_steps * settings.batch_size or round(repeats.sum())
        self.per_epoch = math.ceil(self.items_an_epoch / settings.batch_size)
        self._order = (-1, np.empty(0, int))

    def __len__(self) -> int:
        return self.per_epoch * self.settings.epochs

    def order(self, epoch: int) -> np.ndarray:
        """The epoch's items, shuffled, and wrapped round to fill the last batch."""
        if self._order[0] != epoch:
            random = np.random.default_rng([self.settings.seed, epoch])
            # Evenly spaced draws give every item its share, rounded up or down.
            ends = np.cumsum(self.repeats)
            count = self.items_an_epoch
            items = np.searchsorted(ends, (np.arange(count) + random.random()) * ends[-1] / count, side="right")
            self._order = epoch, np.resize(random.permutation(items), self.per_epoch * self.settings.batch_size)
        return self._order[1]

    def __getitem__(self, step: int) -> Batch:
        epoch, step_of_epoch = divmod(step, self.per_epoch)
        order = self.order(epoch)
        progress = step / len(self)
        mixing = self.augmenter.settings
        mixes = epoch < self.settings.epochs - mixing.mosaic_off_epochs and progress < mixing.mosaic_until
        partners = order if mixes else None
        first = step_of_epoch * self.settings.batch_size + self.rank * self.share
        pixels = torch.empty(self.share, *self.augmenter.size, 3, dtype=torch.uint8)
        rows = [
            self.augmenter.draw(image, order[place], partners, Random(f"{self.settings.seed} {epoch} {place}"))
            for place, image in enumerate(pixels.numpy(), first)
        ]
        return Batch(pixels, *pad_targets(rows), progress=progress)


def share_of(batch_size: int, world_size: int) -> int:
    if batch_size % world_size:
        larger = math.ceil(batch_size / world_size) * world_size
        raise UserError(
            f"batch_size={batch_size} cannot be shared equally among {world_size} ranks. "
            f"Use a number of ranks that divides it, or change the recipe with batch_size={larger}."
        )
    return batch_size // world_size


def pad_targets(rows: Sequence[Sequence[Row]]) -> Targets:
    table = np.zeros((len(rows), max(1, *map(len, rows)), 5), np.float32)
    for padded, boxes in zip(table, rows):
        padded[: len(boxes)] = np.reshape(boxes, (-1, 5))
    valid = np.arange(table.shape[1]) < np.array([len(boxes) for boxes in rows])[:, None]
    return Targets(torch.tensor(table[..., :4]), torch.tensor(table[..., 4]).long(), torch.tensor(valid))


def repeat_factors(source: ImageSource, classes: list[str], repeat: str) -> np.ndarray:
    """How often an epoch shows each item: the largest factor among its classes.

    `auto` gives a class the square root of how much rarer it is than the commonest, as LVIS does.
    """
    factors = np.ones(len(classes))
    if repeat == "auto":
        counts = np.bincount(source.rows[:, 4].astype(int), minlength=len(classes))
        factors = np.sqrt(counts.max() / counts.clip(min=1))
    elif repeat:
        for entry in repeat.split(","):
            name, _, factor = entry.strip().rpartition(":")
            if not name or not factor.replace(".", "", 1).isdecimal() or not 1 <= float(factor) <= 100:
                raise UserError(f"repeat={repeat}: write `auto`, or Name:factor pairs with factors from 1 to 100.")
            if (index := match_classes([name], classes)[0]) < 0:
                raise UserError(f"repeat={repeat}: there is no class '{name}'.{suggest(name, classes)}")
            factors[index] = float(factor)
    return np.array([factors[source.labels(item)[:, 4].astype(int)].max(initial=1) for item in range(len(source))])
