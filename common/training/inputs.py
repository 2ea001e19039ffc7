"""A run's data: the images that train and those that validate, and the batches made of them."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common import ranks
from common.data.augment import Augmenter
from common.data.cache import Room
from common.data.crops import Cropper
from common.data.duplicates.search import Search
from common.data.folds import Cut
from common.data.loader import Batches, repeat_factors
from common.data.records import Dataset, Record
from common.data.source import ImageSource
from common.data.splits import classes_absent_from, open_dataset, read_backgrounds
from common.data.twins import Twins, refuse_idle_group
from common.errors import UserError
from common.experiment import Experiment
from common.overrides import extract, values_of
from common.scoring.operating import goes_by_part
from common.settings import Augmentation, DataSettings, Optimisation
from common.store.blueprint import Blueprint
from common.store.checkpoint import Checkpoint
from common.store.experiment_files import file_behind


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    twins: Twins
    training: list[Record]  # with the backgrounds
    validation: list[Record]
    leaked: np.ndarray  # for each validation image
    trained_on: np.ndarray  # for the checkpoint to know them by

    @classmethod
    def read(
        cls,
        sources: list[Path],
        settings: DataSettings,
        earlier: Checkpoint | None,
        cut: Cut | None = None,
        search: Search | None = None,
    ) -> "TrainingData":
        """`earlier` is the checkpoint that the run starts or goes on from. Its cut is kept, unless one is given."""
        dataset, twins = open_dataset(sources, settings, cut or (earlier.cut if earlier else {}), search)
        refuse_idle_group(dataset, settings.group)
        dataset.problems += classes_absent_from(dataset, settings.validate_on)
        for split in dict.fromkeys(("train", settings.validate_on)):
            if not any((~record.crowd).any() for record in dataset.split(split)):
                raise UserError(f"The {split} split of {dataset.root} has no boxes. check_data shows what was found.")
        chooses_thresholds = "train" if settings.is_final_of_folds else settings.validate_on
        goes_by_part(dataset.split(chooses_thresholds), settings)  # to refuse an impossible wish before training
        training = training_records(dataset, settings, twins)
        twins.sketches.clear()  # they are large, and the backgrounds were the last to need them
        leaked = twins.leaked(dataset, settings.validate_on, earlier.trained_on if earlier else None)
        if settings.validate_on == "train":
            leaked[:] = False  # that is by design, and no other scores could be shown
        trained_on = twins.remember(training)
        if earlier and earlier.trained_on is not None:
            trained_on = np.unique(np.concatenate([earlier.trained_on, trained_on]), axis=0)
        return cls(dataset, twins, training, dataset.split(settings.validate_on), leaked, trained_on)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(ascii(self.dataset.classes).encode())
        for record in self.training + self.validation:
            digest.update(ascii(record.path.name).encode() + record.boxes.tobytes() + record.labels.tobytes())
        return digest.hexdigest()


def training_records(dataset: Dataset, settings: DataSettings, twins: Twins | None = None) -> list[Record]:
    backgrounds = read_backgrounds(Path(settings.backgrounds), dataset, twins) if settings.backgrounds else []
    return [*dataset.split("train"), *backgrounds]


def build_batches(
    records: list[Record], classes: list[str], experiment: Experiment, room: Room | None = None
) -> Batches:
    """This rank's. They hold only the groups of settings that they need, which any worker can be sent."""
    if experiment.crop:  # the cache takes the first images, and crops return most often to those with defects
        records = sorted(records, key=lambda record: not len(record.labels))
    source = ImageSource(records, experiment, room)
    repeats = repeat_factors(source, classes, experiment.repeat)
    augmentation = extract(Augmentation, values_of(experiment))
    cropper = Cropper(source, augmentation, repeats) if experiment.crop else None
    overrides_augment = type(experiment).augment is not Experiment.augment
    custom = _CustomAugment(experiment) if overrides_augment else None
    augmenter = Augmenter(source, augmentation, custom, cropper)
    return Batches(augmenter, repeats, extract(Optimisation, values_of(experiment)), ranks.rank(), ranks.world_size())


def batch_size_behind(batches_an_epoch: int, data: TrainingData, experiment: Experiment) -> int:
    """In format 1 each rank took `batch_size` images. How many ranks there were shows in the length of an epoch."""
    batch_size = experiment.batch_size
    items = round(repeat_factors(ImageSource(data.training, experiment), data.dataset.classes, experiment.repeat).sum())
    counts = (ranks.world_size(), *range(1, items + 1))
    fitting = (count for count in counts if math.ceil(items / (count * batch_size)) == batches_an_epoch)
    return next(fitting, 1) * batch_size


@dataclass(frozen=True)
class _CustomAugment:
    experiment: Experiment

    def __call__(self, *sample: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.experiment.augment(*sample)

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker cannot import an experiment's file by name, so it runs the file again."""
        file = file_behind(self.experiment)
        if file is None:
            return _CustomAugment, (self.experiment,)
        return _from_file, (Blueprint.of_experiment(self.experiment), file)


def _from_file(recipe: Blueprint, file: Path) -> _CustomAugment:
    return _CustomAugment(recipe.experiment(file))
