"""Training batches. Each is a pure function of (seed, epoch, step, rank), whichever process makes it and when."""

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from common.data.augment import Augmenter, Row
from common.data.records import match_classes
from common.data.source import ImageSource
from common.detector import Targets
from common.errors import UserError, suggest
from common.experiment import Experiment


class Batch(NamedTuple):
    images: Tensor  # (B, H, W, 3) uint8: a quarter of the bytes to move, and already channels-last
    targets: Targets


class Batches(Dataset[Batch]):
    """Indexed by the step of the whole run, so that workers prefetch across the end of an epoch."""

    def __init__(
        self, source: ImageSource, classes: list[str], experiment: Experiment, rank: int = 0, world_size: int = 1
    ) -> None:
        self.source, self.experiment, self.rank, self.world_size = source, experiment, rank, world_size
        self.augmenter = Augmenter(source, experiment)
        self.repeats = repeat_factors(source, classes, experiment.repeat)
        self.per_epoch = math.ceil(round(self.repeats.sum()) / (experiment.batch_size * world_size))
        self._order = (-1, np.empty(0, int))

    def __len__(self) -> int:
        return self.per_epoch * self.experiment.epochs

    def order(self, epoch: int) -> np.ndarray:
        """The epoch's items, shuffled, and wrapped round to fill the last batch of every rank."""
        if self._order[0] != epoch:
            random = np.random.default_rng([self.experiment.seed, epoch])
            # Evenly spaced draws give every item its factor, rounded up or down.
            ends = np.cumsum(self.repeats)
            count = round(ends[-1])
            items = np.searchsorted(ends, (np.arange(count) + random.random()) * ends[-1] / count, side="right")
            length = self.per_epoch * self.experiment.batch_size * self.world_size
            self._order = epoch, np.resize(random.permutation(items), length)
        return self._order[1]

    def __getitem__(self, step: int) -> Batch:
        settings = self.experiment
        epoch, step = divmod(step, self.per_epoch)
        order = self.order(epoch)
        partners = order if epoch < settings.epochs - settings.mosaic_off_epochs else None
        first = (step * self.world_size + self.rank) * settings.batch_size
        images = torch.empty(settings.batch_size, *settings.size, 3, dtype=torch.uint8)
        rows = [
            self.augmenter.draw(image, order[place], partners, Random(f"{settings.seed} {epoch} {place}"))
            for place, image in enumerate(images.numpy(), first)
        ]
        return Batch(images, pad_targets(rows))

    def stream(self, first_step: int, workers: int, pinned: bool) -> Iterator[Batch]:
        if workers:
            self.source.share_with_workers()
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=range(first_step, len(self)),
            num_workers=workers,
            pin_memory=pinned,
            generator=torch.Generator(),  # or starting it would draw from the model's random stream
        )
        cv2.setNumThreads(0)  # OpenCV's own threads would compete with the workers, and do not survive a fork
        return iter(loader)


def pad_targets(rows: Sequence[Sequence[Row]]) -> Targets:
    table = np.zeros((len(rows), max(1, *map(len, rows)), 5), np.float32)
    for image, own in zip(table, rows):
        image[: len(own)] = np.reshape(own, (-1, 5))
    valid = np.arange(table.shape[1]) < np.array([len(own) for own in rows])[:, None]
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
