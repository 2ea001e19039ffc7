"""`folds=N`: train and val are pooled, and dealt into N folds in whole families."""

from collections import defaultdict

import numpy as np

from common.data.readers import identify
from common.data.records import Dataset, Record
from common.data.twins import Twins
from common.errors import UserError
from common.settings import DataSettings

Cut = dict[str, list[str]]  # the digests of the images in each split or fold that a run cut


def cut_folds(dataset: Dataset, twins: Twins, settings: DataSettings, cut: Cut) -> None:
    """The final model, which holds nothing out, follows its progress on the first fold."""
    pooled = {record.path: record for record in dataset.split("train") + dataset.splits.get("val", [])}
    records = identify(list(pooled.values()), dataset.root)
    earlier = folds_in(cut) if len(folds_in(cut)) == settings.folds else []
    fold_of = _deal(records, twins, settings, earlier)
    dataset.folds = [[record for record in records if fold_of[record] == fold] for fold in range(settings.folds)]
    if not all(any(len(record.labels) for record in fold) for fold in dataset.folds):
        raise UserError(f"folds={settings.folds}: {dataset.root} has too few distinct images or groups with boxes.")
    for number, fold in enumerate(dataset.folds, 1):
        dataset.cut[f"fold {number}"] = sorted(twins.exact[record.path] for record in fold)
    dataset.splits["train"] = [record for record in records if fold_of[record] + 1 != settings.held_out_fold]
    dataset.splits["val"] = dataset.folds[max(0, settings.held_out_fold - 1)]


def folds_in(cut: Cut) -> list[list[str]]:
    return [digests for name, digests in cut.items() if name.startswith("fold ")]


def folded_digests(cut: Cut) -> set[str]:
    return {digest for fold in folds_in(cut) for digest in fold}


def was_folded(dataset: Dataset, twins: Twins, cut: Cut) -> bool:
    """Whether most of the images in an earlier run's folds are here."""
    digests = folded_digests(cut)
    present = {twins.exact[record.path] for record in dataset.all_records()}
    return bool(digests) and 2 * len(digests & present) >= len(digests)


def strata_of(records: list[Record], twins: Twins) -> dict[int, list[list[Record]]]:
    """The families, by their rarest class; those of good parts are under -1."""
    families = defaultdict(list)
    for record in records:
        families[twins.near[record.path]].append(record)
    frequency = np.bincount(np.concatenate([record.labels for record in records]))
    strata = defaultdict(list)
    for family in families.values():
        labels = np.concatenate([record.labels for record in family])
        strata[labels[frequency[labels].argmin()] if len(labels) else -1].append(family)
    return dict(sorted(strata.items()))


def _deal(records: list[Record], twins: Twins, settings: DataSettings, earlier: list[list[str]]) -> dict[Record, int]:
    """A family goes to the fold that it had before, or else to the one with the least of its stratum."""
    before = {digest: fold for fold, digests in enumerate(earlier) for digest in digests}
    random = np.random.RandomState(settings.split_seed)
    fold_of: dict[Record, int] = {}
    totals = np.zeros(settings.folds)
    for stratum in reversed(strata_of(records, twins).values()):  # good parts last, to even out the totals
        counts = np.zeros(settings.folds)
        shuffled = [stratum[index] for index in random.permutation(len(stratum))]
        for family in sorted(shuffled, key=len, reverse=True):
            known = (before[digest] for record in family if (digest := twins.exact[record.path]) in before)
            fold = next(known, int(np.lexsort((totals, counts))[0]))
            fold_of |= dict.fromkeys(family, fold)
            counts[fold] += len(family)
            totals[fold] += len(family)
    return fold_of
