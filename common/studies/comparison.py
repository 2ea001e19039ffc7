"""The rows of a comparison, and their scores."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.data.records import Dataset, Detections
from common.scoring.bootstrap import Difference, Sample, difference, draw_weights, resampled_map50
from common.scoring.scores import per_class, score
from common.training.run import Line

UNEQUAL_STARTS = "none: they start unequally"


@dataclass
class Entry:
    """A row of the comparison. Scores are fractions; the paper's are percentages."""

    label: str
    detections: list[list[Detections]] = field(default_factory=list)  # for each seed
    last_detections: list[list[Detections]] = field(default_factory=list)  # the same by the last epoch, if wanted
    histories: list[list[Line]] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # but for those that were planned
    start: str = ""  # the weights that it trained from; not known of a results file
    departures: list[str] = field(default_factory=list)  # from its row of a table
    paper: dict[str, float] = field(default_factory=dict)
    note: str = ""  # on those figures
    costs: dict[str, float] = field(default_factory=dict)
    scores: dict[str, np.ndarray] = field(default_factory=dict)  # name -> a value for each seed
    classes: dict[str, np.ndarray] = field(default_factory=dict)  # AP50
    samples: dict[str, Sample] = field(default_factory=dict)  # of map50, and of unseen_map50 if some images leak
    differences: dict[str, Difference] = field(default_factory=dict)  # from the first row, likewise

    def starts_unlike(self, other: "Entry") -> bool:
        """A difference would then say more about the weights than about the models."""
        return len({self.start, other.start} - {""}) > 1


def measure(
    entries: list[Entry], dataset: Dataset, split: str, leaked: np.ndarray, families: np.ndarray, resamples: int
) -> None:
    """Fill in each entry's scores, and its difference from the first."""
    records, classes = dataset.split(split), dataset.classes
    weights = _resampling_weights(dataset, split, leaked, families, resamples) if len(entries) > 1 else {}
    for entry in entries:
        matches, metrics = zip(*(score(records, found, classes, leaked) for found in entry.detections))
        entry.scores = {name: np.array([seed[name] for seed in metrics], float) for name in metrics[0]}
        if entry.last_detections:
            last = [score(records, found, classes, leaked)[1]["map50"] for found in entry.last_detections]
            entry.scores["last_map50"] = np.array(last, float)
        tables = [per_class(seed, classes, [0.0] * len(classes)) for seed in matches]
        entry.classes = {name: np.array([table[name]["ap50"] for table in tables], float) for name in classes}
        for name, drawn in weights.items():
            resampled = np.array([resampled_map50(seed, drawn) for seed in matches])
            entry.samples[name] = Sample(entry.scores[name], resampled)
    for entry in entries[1:]:
        entry.differences = {name: difference((entry.samples[name], entries[0].samples[name])) for name in weights}


def _resampling_weights(
    dataset: Dataset, split: str, leaked: np.ndarray, families: np.ndarray, resamples: int
) -> dict[str, np.ndarray]:
    weights = {"map50": draw_weights(families, resamples)}
    if leaked.any() and any(len(record.labels) for record, seen in zip(dataset.split(split), leaked) if not seen):
        weights["unseen_map50"] = np.zeros_like(weights["map50"])
        weights["unseen_map50"][:, ~leaked] = draw_weights(families[~leaked], resamples)
    return weights
