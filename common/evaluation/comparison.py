"""Setting detectors side by side on one split: runs that differ only in their seed form a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common.benchmark import Benchmark
from common.data.records import Dataset, Detections
from common.engine.run_folder import Plan, RunFolder
from common.engine.runtime import Runtime
from common.errors import UserError
from common.evaluation.bootstrap import Difference, difference, draw_weights, resampled_map50
from common.evaluation.evaluate import detect_as, per_class, score
from common.experiment import RUNTIME_SETTINGS, Experiment
from common.inference.loading import load_predictor
from common.settings import as_word
from common.tables import Row, Table

NOT_OF_THE_RECIPE = (*RUNTIME_SETTINGS, "seed", "data", "bit_depth")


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


def recipe(plan: Plan) -> dict[str, Any]:
    settings = {key: value for key, value in vars(plan.experiment).items() if key not in NOT_OF_THE_RECIPE}
    return settings | {"weights": Path(plan.weights).name}


def group_runs(runs: Sequence[RunFolder], own: Experiment | None) -> list[list[tuple[RunFolder, Plan]]]:
    groups: dict[str, list[tuple[RunFolder, Plan]]] = {}
    for run in runs:
        plan = run.read_plan(own)
        if len(run.read_history()) < plan.experiment.epochs:
            raise UserError(f"{run.path} has not finished: resume it, or leave it out.")
        group = groups.setdefault(repr((plan.name, recipe(plan))), [])
        if any(other.experiment.seed == plan.experiment.seed for _, other in group):
            raise UserError(f"{run.path} repeats the settings and the seed of {group[0][0].path}: leave one out.")
        group.append((run, plan))
    return list(groups.values())


def name_rows(plans: list[Plan], table: Table | None) -> tuple[list[Entry], list[str]]:
    """An empty entry for each plan, and the settings in which they depart from the table's protocol."""

    def departures(plan: Plan, row: Row) -> list[str]:
        protocol = vars(row.experiment())
        return [f"{key}={as_word(value)}" for key, value in recipe(plan).items() if protocol.get(key, value) != value]

    entries, shrunk = [], list[str]()
    for plan in plans:
        if rows := [row for row in (table.rows if table else []) if row.name == plan.name]:
            row = min(rows, key=lambda row: len(departures(plan, row)))
            entries.append(Entry(row.label, paper=row.paper))
            shrunk += departures(plan, row)
        else:
            entries.append(Entry(plan.name))
    labels = [entry.label for entry in entries]
    for entry, plan, label in zip(entries, plans, labels):
        namesakes = [recipe(other) for other, name in zip(plans, labels) if name == label]
        differing = {
            key: value for key, value in recipe(plan).items() if any(own.get(key) != value for own in namesakes)
        }
        entry.label = " ".join([label, *(f"{key}={as_word(value)}" for key, value in differing.items())])
    return entries, list(dict.fromkeys(shrunk))


def add_run(
    entry: Entry, run: RunFolder, dataset: Dataset, split: str, own: Experiment | None, words: list[str]
) -> Runtime:
    """Detect with the run's best checkpoint. The first of a row is also timed."""
    predictor, checkpoint = load_predictor(run.best, own, words)
    if checkpoint.cut != dataset.cut:
        raise UserError(f"{run.path} held out other images than the first run did, so they cannot be compared.")
    runtime = Runtime.choose(predictor.experiment)
    if not entry.detections:
        benchmark = Benchmark(predictor.experiment, runtime, len(predictor.classes), seconds=0.5)
        entry.costs = benchmark.size() | benchmark.latency()
    entry.detections.append(detect_as(dataset.classes, predictor, dataset.split(split))[0])
    return runtime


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
