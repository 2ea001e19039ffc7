"""Running a predictor over a data set's records."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from common import ranks
from common.data.records import Detections, Record, match_classes
from common.errors import UserError
from common.inference.predictor import Predictor
from common.scoring.matching import detections_needed


def make_room(predictor: Predictor, records: Sequence[Record], settings: dict[str, Any]) -> None:
    """Crowded images lift the cap on detections, unless the user has set one."""
    if "max_detections" not in settings:
        predictor.max_detections = max(predictor.max_detections, detections_needed(records))


def detect_as(classes: list[str], predictor: Predictor, records: Sequence[Record]) -> list[Detections]:
    """Detections under a data set's classes, which are matched to the model's by name."""
    known = match_classes(classes, predictor.classes)
    labelled = np.unique(np.concatenate([record.labels for record in records]))
    unknown = [classes[label] for label in labelled if known[label] < 0]
    if unknown:
        raise UserError(
            f"The model does not know {', '.join(unknown)}: its classes are {', '.join(predictor.classes)}. "
            "Classes are matched by name, so name them alike in the data set's classes.txt or data.yaml."
        )
    return detect_under(classes, predictor, records)


def detect_under(classes: list[str], predictor: Predictor, records: Sequence[Record]) -> list[Detections]:
    """The same for a model that may lack some of those classes."""
    theirs = np.array(match_classes(predictor.classes, classes))
    return [
        found._replace(labels=theirs[found.labels]).where(theirs[found.labels] >= 0)
        for found in predictor.all_detections(record.path for record in records)
    ]


def detect_in_shares(predictor: Predictor, records: Sequence[Record]) -> list[Detections]:
    """The ranks take whole batches in turn, and each gets all the detections."""
    owners = np.arange(len(records)) // predictor.batch_size % ranks.world_size()
    paths = [record.path for record, owner in zip(records, owners) if owner == ranks.rank()]
    shares = [iter(share) for share in ranks.gather(predictor.all_detections(paths))]
    return [next(shares[owner]) for owner in owners]
