"""Opening the split to score, as a checkpoint's own run cut it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.data.duplicates.search import Search
from common.data.folds import folded_digests, was_folded
from common.data.records import Dataset, Record
from common.data.splits import cut_splits, held_out_before, read_backgrounds, read_checked
from common.data.twins import Twins
from common.errors import UserError
from common.files import DEMO_DATA, require_path
from common.inference.out_of_fold import pooled
from common.settings import DataSettings
from common.store.checkpoint import Checkpoint

Data = str | Path | Sequence[str | Path] | None  # one set, or several to join


class Split(NamedTuple):
    dataset: Dataset
    twins: Twins
    name: str
    leaked: np.ndarray  # for each of its images
    val_is_out_of_fold: bool = False  # the checkpoint trained on it, so its folds must score it

    @property
    def records(self) -> list[Record]:
        return self.dataset.split(self.name)


def as_list(data: Data) -> list[str | Path]:
    if data is None:
        return []
    return [data] if isinstance(data, str | Path) else list(data)


def own_data(weights: Path, checkpoint: Checkpoint) -> list[Path]:
    """What it trained on, as far as that is known. It may since have moved."""
    demo = weights.parent / DEMO_DATA
    return checkpoint.data.sources or ([demo] if demo.exists() else [])


def open_split(
    data: Data,
    settings: DataSettings,
    split: str | None = None,
    good: str | Path | None = None,
    checkpoint: Checkpoint | None = None,
    whole: bool = False,
    run_folder: Path | None = None,
) -> Split:
    """A set in one piece is scored `whole` if so asked, or if a checkpoint held none of it out."""
    sources = [require_path(source, "data set") for source in as_list(data) or settings.sources]
    if not sources:
        raise UserError("Name the data set with --data.")
    search = Search.kept_in(run_folder) if run_folder else None
    dataset, twins = read_checked(sources, settings.group, bool(settings.folds), search)
    cut = checkpoint.cut if checkpoint else {}
    if checkpoint and not was_folded(dataset, twins, cut):
        settings = dataclasses.replace(settings, folds=0, held_out_fold=0)
    whole = whole or bool(checkpoint and not settings.folds and not held_out_before(dataset, twins, cut))
    if whole and not split and len(dataset.splits) == 1:
        split = next(iter(dataset.splits))
    else:
        cut_splits(dataset, twins, settings, cut)
        split = split or ("val" if "val" in dataset.splits else settings.validate_on)

    out_of_fold = bool(dataset.folds) and not settings.held_out_fold
    if out_of_fold:
        dataset = pooled(dataset)
    leaked = twins.leaked(dataset, split, checkpoint.trained_on if checkpoint else None)
    if not dataset.folds:  # an export has no memory of its training images but this
        folded = folded_digests(cut)
        leaked |= [twins.exact[record.path] in folded for record in dataset.split(split)]

    if good:
        good_parts = read_backgrounds(require_path(good, "folder"), dataset, twins)
        for record in good_parts:
            record.image_id = str(record.path)
        dataset.splits[split] = dataset.split(split) + good_parts
        leaked = np.concatenate([leaked, twins.recognise(good_parts, checkpoint.trained_on if checkpoint else None)])
    return Split(dataset, twins, split, leaked, out_of_fold)
