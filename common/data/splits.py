"""Opening a data set for training or scoring, and cutting the splits that it lacks."""

import contextlib
import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np

from common.data.decoding import read_header
from common.data.duplicates.search import Search
from common.data.folds import Cut, cut_folds, strata_of
from common.data.joining import gather_splits, join
from common.data.readers import read_dataset
from common.data.readers.files import images_among, list_files
from common.data.records import SPLITS, Dataset, Problem, Record
from common.data.twins import Twins
from common.errors import UserError
from common.settings import DataSettings

POOLED_SHARES = {"test": 0.2, "val": 0.2}  # such sets have few defects
Sources = Path | Sequence[Path]


def open_dataset(
    sources: Sources, settings: DataSettings, cut: Cut | None = None, search: Search | None = None
) -> tuple[Dataset, Twins]:
    dataset, twins = read_checked(sources, settings.group, bool(settings.folds), search)
    cut_splits(dataset, twins, settings, cut or {})
    return dataset, twins


def read_checked(
    sources: Sources, group: str = "", to_fold: bool = False, search: Search | None = None
) -> tuple[Dataset, Twins]:
    members = [read_dataset(path) for path in ([sources] if isinstance(sources, Path) else sources)]
    for member in members:
        refuse_if_broken(member)
        pool_if_defects_only_in_test(member)
    dataset = join(members)
    will_be_cut = to_fold or any("val" not in member.splits for member in members)
    twins = Twins.find(dataset, group, within_train=will_be_cut, kept_search=search)
    refuse_if_broken(dataset)
    return dataset, twins


def pool_if_defects_only_in_test(dataset: Dataset) -> None:
    if has_defects_only_in_test(dataset):
        dataset.problems.append(pooling_note(dataset))
        dataset.splits = {"train": dataset.splits["train"] + dataset.splits["test"]}
        dataset.held_out = POOLED_SHARES
        for record in dataset.splits["train"]:
            record.image_id = dataset.name_of(record)


def has_defects_only_in_test(dataset: Dataset) -> bool:
    """As sets for anomaly detection have, such as MVTec AD."""
    with_boxes = [name for name, records in dataset.splits.items() if any(len(record.labels) for record in records)]
    return list(dataset.splits) == ["train", "test"] and with_boxes == ["test"]


def pooling_note(dataset: Dataset) -> Problem:
    detail = "only test has defects to learn from, so training pools all images and cuts its own val and test."
    return Problem("splits cut anew", str(dataset.root), detail)


def held_out_before(dataset: Dataset, twins: Twins, cut: Cut) -> dict[str, set[Record]]:
    """The splits that an earlier run cut, if most of their images are here, under whatever names."""
    found: dict[str, set[Record]] = defaultdict(set)
    for member in dataset.members or [dataset]:
        for name, digests in cut.items():
            split = name.split()[0]  # joined sets have `val 2`
            wanted = set(digests)
            here = {record for record in member.splits.get("train", []) if twins.exact[record.path] in wanted}
            if split in SPLITS and split not in member.splits and 2 * len(here) >= len(digests):
                found[split] |= here
    return dict(found)


def cut_splits(dataset: Dataset, twins: Twins, settings: DataSettings, cut: Cut) -> None:
    """An earlier run's `cut` is reused, so that adding or removing images cannot put its training images in val."""
    if dataset.members:
        for member in dataset.members:
            others = (other.all_records() for other in dataset.members if other is not member)
            shared = {twins.near[record.path] for records in others for record in records}
            with contextlib.suppress(UserError):  # a set that is too small to split only trains
                _cut_missing(member, twins, settings, cut, shared)
        gather_splits(dataset)
    else:
        _cut_missing(dataset, twins, settings, cut)
    if settings.folds:
        cut_folds(dataset, twins, settings, cut)
    dataset.splits = {name: dataset.splits[name] for name in SPLITS if name in dataset.splits}


def _cut_missing(dataset: Dataset, twins: Twins, settings: DataSettings, cut: Cut, shared: Container[int] = ()) -> None:
    """The `shared` families reach into another set, so they stay in training."""
    earlier = held_out_before(dataset, twins, cut)
    # A set that comes with a validation split keeps all its training images; so does a run that validates elsewhere.
    complete = "val" in dataset.splits or "train" not in dataset.splits or settings.validate_on == "train"
    shares = {name: share for name, share in dataset.held_out.items() if not complete and name not in dataset.splits}
    if settings.validate_on != "val" or settings.folds:
        shares.pop("val", None)
    total = len(dataset.splits.get("train", []))
    for name in dict.fromkeys([*earlier, *shares]):
        pool = [record for record in dataset.splits["train"] if twins.near[record.path] not in shared]
        chosen = earlier.get(name)
        if pool and not chosen:
            chosen = _choose(pool, twins, shares[name] * total, settings.split_seed)
        if pool and not chosen and not settings.group:
            chosen = _last_by_name(pool, twins, shares[name] * total)
        if not chosen:
            raise UserError(
                f"Cannot cut a {name} split from {dataset.root}: it has too few distinct images or groups with boxes. "
                "Add a `val` folder, or pass validate_on=train."
            )
        dataset.splits[name] = [record for record in dataset.splits["train"] if record in chosen]
        dataset.splits["train"] = [record for record in dataset.splits["train"] if record not in chosen]
        dataset.cut[name] = sorted(twins.exact[record.path] for record in chosen)


def read_backgrounds(folder: Path, dataset: Dataset, known_twins: Twins | None = None) -> list[Record]:
    """The folder's images, but for those that the data set has already: they may be held out, or have labels.

    `known_twins` gets to know them, so that a checkpoint can remember or recognise them.
    """
    paths = images_among(list_files(folder))
    if not paths:
        raise UserError(f"There are no images in the folder {folder}.")
    good = [Record.of(path, read_header(path).size) for path in paths]
    known = [record for records in dataset.splits.values() for record in records]
    together = dataclasses.replace(dataset, splits={"train": known, "val": good})
    all_twins = Twins.find(together, within_train=False, sketched=known_twins.sketches if known_twins else None)
    twins = all_twins.earlier_twins(together, "val")
    refuse_if_broken(dataset)
    copies = [(record, twin) for record, twin in zip(good, twins) if twin]
    if copies:
        example = f"{copies[0][0].path.name} shows {dataset.name_of(copies[0][1])}"
        share = f"{len(copies)} of the {len(good)} images in {folder}"
        warnings.warn(f"{share} are left out, since the data set has them: {example}.", stacklevel=1)
    new = [record for record, twin in zip(good, twins) if not twin]
    if known_twins:
        known_twins.adopt(all_twins, new)
    return new


def classes_absent_from(dataset: Dataset, split: str) -> list[Problem]:
    """Of those that have boxes elsewhere."""
    labels = {
        name: {label for record in records for label in record.labels} for name, records in dataset.splits.items()
    }
    absent = set().union(*labels.values()) - labels[split] if split in labels else set()
    detail = f"has no box in {split}, so it is not scored there, and its threshold is not calibrated."
    return [
        Problem(f"class absent from {split}", str(dataset.root), f"'{dataset.classes[n]}' {detail}")
        for n in sorted(absent)
    ]


def refuse_if_broken(dataset: Dataset) -> None:
    fatal = sorted(str(problem) for problem in dataset.problems if problem.fatal)
    if fatal:
        more = f"\ncheck_data lists this and {len(fatal) - 1} more." if len(fatal) > 1 else ""
        raise UserError(fatal[0] + more)


def _last_by_name(records: list[Record], twins: Twins, wanted: float) -> set[Record]:
    """Where one video or one scan joins all the images into a family, its end is the least like the rest."""
    digests = {twins.exact[record.path] for record in sorted(records, key=lambda record: record.path)[-round(wanted) :]}
    chosen = {record for record in records if twins.exact[record.path] in digests}
    with_boxes = {record in chosen for record in records if len(record.labels)}
    return chosen if wanted >= 1 and with_boxes == {True, False} else set()


def _choose(records: list[Record], twins: Twins, wanted: float, seed: int) -> set[Record]:
    """About `wanted` images in whole families, stratified by each family's rarest class."""
    random = np.random.RandomState(seed)  # NumPy keeps this generator's stream the same in every release
    chosen: set[Record] = set()
    for stratum in strata_of(records, twins).values():
        quota = max(1, round(wanted * sum(map(len, stratum)) / len(records)))
        for index in random.permutation(len(stratum))[1:]:  # one family of every class stays in training
            if len(stratum[index]) <= 2 * quota:
                chosen.update(stratum[index])
                quota -= len(stratum[index])
    return chosen if any(len(record.labels) for record in chosen) else set()
