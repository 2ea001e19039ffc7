"""Setting detectors side by side on one split: runs that differ only in their seed or fold form a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common.data.records import Dataset, Detections
from common.errors import UserError
from common.scoring.bootstrap import Difference, difference, draw_weights, resampled_map50
from common.scoring.scores import per_class, score
from common.settings import RuntimeSettings, Wishes, names_of
from common.store.blueprint import Blueprint
from common.studies.tables import Row, Table
from common.training.run import Config, Run
from common.values import as_word

NOT_OF_THE_RECIPE = (
    *names_of(RuntimeSettings),
    *names_of(Wishes),
    "seed",
    "held_out_fold",
    "data",
    "more_data",
    "bit_depth",
)


@dataclass
class Entry:
    """A row of the comparison. Scores are fractions; the paper's are percentages."""

    label: str
    detections: list[list[Detections]] = field(default_factory=list)  # for each seed
    paper: dict[str, float] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)
    scores: dict[str, np.ndarray] = field(default_factory=dict)  # name -> a value for each seed
    classes: dict[str, np.ndarray] = field(default_factory=dict)  # AP50
    differences: dict[str, Difference] = field(default_factory=dict)  # from the first row: map50, unseen_map50


def recipe(config: Config) -> dict[str, Any]:
    """What must be equal in runs that form a row. Code counts too: two files of one name may hold different ideas."""
    settings = {key: value for key, value in config.recipe.settings.items() if key not in NOT_OF_THE_RECIPE}
    code = config.recipe.source.get("digest", "")[:6]
    settings["more_data"] = [Path(source).name for source in config.recipe.settings["more_data"]]
    return settings | {"weights": Path(config.weights).name, "class": config.recipe.class_name, "code": code}


def require_finished(runs: Sequence[Run]) -> None:
    for run in runs:
        if not run.finished:
            raise UserError(f"{run.folder} has not finished: resume it, or leave it out.")


def group_runs(runs: Sequence[Run]) -> list[list[Run]]:
    require_finished(runs)
    groups: dict[str, dict[tuple[int, int], Run]] = {}
    for run in runs:
        config = run.config
        by_seed = groups.setdefault(repr((config.name, sorted(recipe(config).items()))), {})
        seed = config.recipe.settings["seed"], run.data.held_out_fold
        if seed in by_seed:
            raise UserError(f"{run.folder} repeats the settings and the seed of {by_seed[seed].folder}: leave one out.")
        by_seed[seed] = run
    return [list(by_seed.values()) for by_seed in groups.values()]


def name_rows(configs: list[Config], table: Table | None) -> tuple[list[Entry], list[str]]:
    """An empty entry for each row, and the settings in which they depart from the table's protocol."""
    entries = []
    shrunk = []
    for config in configs:
        rows = [row for row in (table.rows if table else []) if row.name == config.name]
        if rows:
            row, departures = min(((row, _departures(config, row)) for row in rows), key=lambda pair: len(pair[1]))
            entries.append(Entry(row.label, paper=row.paper))
            shrunk += departures
        else:
            entries.append(Entry(config.name))
    labels = [entry.label for entry in entries]
    for entry, config, label in zip(entries, configs, labels):
        namesakes = [recipe(other) for other, other_label in zip(configs, labels) if other_label == label]
        settings = recipe(config)
        differing = [key for key in settings if any(other.get(key) != settings[key] for other in namesakes)]
        entry.label = " ".join([label, *(f"{key}={as_word(settings[key])}" for key in differing)])
    return entries, list(dict.fromkeys(shrunk))


def _departures(config: Config, row: Row) -> list[str]:
    protocol = Blueprint.of_experiment(row.experiment()).settings
    return [f"{key}={as_word(value)}" for key, value in recipe(config).items() if protocol.get(key, value) != value]


def measure(
    entries: list[Entry], dataset: Dataset, split: str, leaked: np.ndarray, families: np.ndarray, resamples: int
) -> None:
    """Fill in each entry's scores, and its difference from the first."""
    weights = {"map50": draw_weights(families, resamples)}
    if leaked.any() and any(len(record.labels) for record, seen in zip(dataset.split(split), leaked) if not seen):
        weights["unseen_map50"] = np.zeros_like(weights["map50"])
        weights["unseen_map50"][:, ~leaked] = draw_weights(families[~leaked], resamples)
    base: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for entry in entries:
        matches, metrics = zip(
            *(score(dataset.split(split), found, dataset.classes, leaked) for found in entry.detections)
        )
        entry.scores = {name: np.array([own[name] for own in metrics], float) for name in metrics[0]}
        tables = [per_class(own, dataset.classes, [0.0] * len(dataset.classes)) for own in matches]
        entry.classes = {name: np.array([own[name]["ap50"] for own in tables], float) for name in dataset.classes}
        for name, drawn in weights.items() if len(entries) > 1 else ():
            sample = entry.scores[name], np.array([resampled_map50(own, drawn) for own in matches])
            if base.setdefault(name, sample) is not sample:
                entry.differences[name] = difference(*sample, *base[name])
