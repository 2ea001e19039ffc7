"""What training would do with a data set, without starting it."""

import contextlib
import dataclasses
from typing import NamedTuple

from common.data.records import Dataset, Record
from common.data.splits import cut_splits, pool_if_defects_only_in_test
from common.data.twins import Twins
from common.detector import Batch
from common.errors import UserError
from common.experiment import Experiment
from common.runtime import Runtime
from common.training import messages
from common.training.inputs import build_batches, training_records
from common.training.planner import Planner

SAMPLES_SHOWN = 16


class Preview(NamedTuple):
    experiment: Experiment  # with nothing left `auto`
    plan: dict[str, str]  # the reason for each setting that was
    training_images: int  # that are left once the missing splits are cut
    warning: str | None
    batch: Batch


def preview(dataset: Dataset, twins: Twins, experiment: Experiment) -> Preview:
    training, validation = _as_training_splits(dataset, twins, experiment)
    on_gpu = Runtime.choose(experiment).on_gpu
    settled, plan = Planner(experiment, training, validation, dataset.classes, on_gpu).settle()
    warning = None if "image_size" in plan else messages.shrunk_too_far(settled, training, dataset.classes)
    batches = build_batches(training, dataset.classes, dataclasses.replace(settled, batch_size=SAMPLES_SHOWN))
    return Preview(settled, plan, len(training), warning, batches[0])


def _as_training_splits(dataset: Dataset, twins: Twins, experiment: Experiment) -> tuple[list[Record], list[Record]]:
    """A set that training could not split, such as a test set by itself, is taken as it is."""
    dataset = dataclasses.replace(dataset, splits=dict(dataset.splits), problems=[], cut={})
    if "train" not in dataset.splits:
        return dataset.all_records(), []
    pool_if_defects_only_in_test(dataset)
    with contextlib.suppress(UserError):
        cut_splits(dataset, twins, experiment, {})
    return training_records(dataset, experiment), dataset.splits.get(experiment.validate_on, [])
