"""Several data sets as one, with their classes matched by name."""

import os
from pathlib import Path

import numpy as np

from common.data.records import SPLITS, Dataset, match_classes
from common.errors import UserError


def join(members: list[Dataset]) -> Dataset:
    """The members' records take the joint classes. Each member still cuts the splits that it lacks by itself."""
    if len(members) == 1:
        return members[0]
    _refuse_overlap(members)
    root = Path(os.path.commonpath([member.root for member in members]))
    layouts = " + ".join(f"{os.path.relpath(member.root, root)}: {member.layout}" for member in members)
    joined = Dataset(root, layouts, members[0].classes, members[0].category_ids, {}, members=members)
    for member in members:
        joined = joined.with_classes(member.classes)
        joint_labels = np.array(match_classes(member.classes, joined.classes), np.int64)
        for record in {record for records in member.splits.values() for record in records}:
            record.labels = joint_labels[record.labels]
            record.image_id = joined.name_of(record)
        joined.problems += member.problems
    gather_splits(joined)
    return joined


def gather_splits(joined: Dataset) -> None:
    """From its members. What the second of them cut is kept as `val 2`, so that it can later be known by itself."""
    splits = {name: [record for member in joined.members for record in member.splits.get(name, [])] for name in SPLITS}
    joined.splits = {name: records for name, records in splits.items() if records}
    for number, member in enumerate(joined.members, 1):
        joined.cut |= {name if number == 1 else f"{name} {number}": digests for name, digests in member.cut.items()}


def _refuse_overlap(members: list[Dataset]) -> None:
    owners: dict[Path, Dataset] = {}
    for member in members:
        for record in member.all_records():
            owner = owners.setdefault(record.path.resolve(), member)
            if owner is not member:
                raise UserError(f"{record.path} is in both {owner.root} and {member.root}. Name each set once.")
