"""What a data set holds, and what is wrong with it."""

import dataclasses
import difflib
import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from common.data.records import Dataset, Problem, Record, class_key
from common.data.splits import classes_absent_from, has_defects_only_in_test, pooling_note
from common.data.twins import Twins


def audit(dataset: Dataset, twins: Twins) -> dict[str, Any]:
    """What `check_data --json` writes."""
    records = dataset.all_records()
    counts = _class_counts(records, dataset.classes)
    problems = [*dataset.problems, *_suspect_classes(counts, str(dataset.root)), *_conflicts(records, twins)]
    problems += classes_absent_from(dataset, "val")
    if has_defects_only_in_test(dataset):
        problems.append(pooling_note(dataset))
    splits = {}
    for name, own in dataset.splits.items():
        earlier = twins.earlier_twins(dataset, name)
        splits[name] = {
            "images": len(own),
            "boxes": sum(len(record.labels) for record in own),
            "backgrounds": sum(not len(record.labels) for record in own),
            "leaked": sum(twin is not None for twin in earlier),
            "boxes_by_class": _class_counts(own, dataset.classes),
            "leaks": {str(record.path): str(twin.path) for record, twin in zip(own, earlier) if twin},
        }
    return {
        "path": str(dataset.root),
        "layout": dataset.layout,
        "classes": dataset.classes,
        "splits": splits,
        "image_sizes": _image_sizes(records),
        "box_sizes": _box_sizes(records, dataset.classes),
        "duplicates": [[str(record.path) for record in family] for family in families(records, twins.near)],
        "problems": [dataclasses.asdict(problem) for problem in problems],
    }


def families(records: list[Record], numbers: dict[Any, Any]) -> list[list[Record]]:
    members = defaultdict(list)
    for record in records:
        members[numbers[record.path]].append(record)
    return [family for family in members.values() if len(family) > 1]


def _class_counts(records: list[Record], classes: list[str]) -> dict[str, int]:
    labels = np.concatenate([np.empty(0, int), *(record.labels for record in records)])
    return dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist()))


def _image_sizes(records: list[Record]) -> dict[str, list[int]]:
    """The least, median and greatest height and width."""
    if not records:
        return {}
    spreads = np.percentile([record.size for record in records], [0, 50, 100], axis=0, method="nearest")
    return dict(zip(("height", "width"), spreads.T.tolist()))


def _box_sizes(records: list[Record], classes: list[str]) -> dict[str, dict[str, list[float]]]:
    """The 5th, 50th and 95th percentiles of each class's widths and heights, in pixels."""
    boxes = np.concatenate([np.empty((0, 4)), *(record.boxes for record in records)])
    labels = np.concatenate([np.empty(0, int), *(record.labels for record in records)])
    sides = {classes[label]: (boxes[:, 2:] - boxes[:, :2])[labels == label] for label in np.unique(labels)}
    return {
        name: dict(zip(("width", "height"), np.percentile(own, [5, 50, 95], axis=0).T.round(1).tolist()))
        for name, own in sides.items()
    }


def _suspect_classes(counts: dict[str, int], where: str) -> list[Problem]:
    def letters(name: str) -> str:
        return "".join(letter for letter in class_key(name) if not letter.isdigit())

    problems = []
    for common, rare in itertools.combinations(sorted(counts, key=lambda name: -counts[name])[:200], 2):
        numbered_series = letters(common) == letters(rare) and class_key(common) != class_key(rare)
        if not numbered_series and difflib.SequenceMatcher(None, class_key(common), class_key(rare)).ratio() >= 0.8:
            detail = f"'{rare}' ({counts[rare]} boxes) looks like a misspelling of '{common}' ({counts[common]})."
            problems.append(Problem("suspect class", where, detail))
    for name, count in counts.items():
        if 0 < count <= 2 and count * 200 < sum(counts.values()):
            problems.append(Problem("suspect class", where, f"'{name}' has only {count} boxes."))
    return problems


def _conflicts(records: list[Record], twins: Twins) -> list[Problem]:
    def labels(record: Record) -> list[tuple[float, ...]]:
        return sorted(map(tuple, np.column_stack([record.labels, record.boxes.round(1)]).tolist()))

    problems = []
    for first, *copies in families(records, twins.exact):
        if other := next((copy for copy in copies if labels(copy) != labels(first)), None):
            detail = f"the same pixels as {other.path}, with other labels."
            problems.append(Problem("conflicting duplicate", str(first.path), detail))
    return problems
