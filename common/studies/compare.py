"""`compare`: finished runs and COCO results files side by side on one split, with intervals and verdicts."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.data.coco_files import read_results
from common.data.duplicates.search import Search
from common.data.records import Dataset, Detections, Record
from common.data.splits import open_dataset
from common.errors import UserError
from common.experiment import Experiment
from common.figures import as_png
from common.files import require_path, write_atomically
from common.inference.detecting import detect_as, make_room
from common.inference.loading import open_network, with_settings
from common.inference.onnx import EndToEnd
from common.inference.opening import Data, as_list
from common.inference.out_of_fold import leaked_out_of_fold, pooled
from common.inference.predictor import Predictor
from common.overrides import override
from common.runtime import Runtime
from common.store.blueprint import Supplied, candidates
from common.store.checkpoint import load_checkpoint
from common.store.tables import Table, load_table
from common.studies import comparison_charts, comparison_tables, rows
from common.studies.comparison import Entry, measure
from common.studies.comparison_tables import Cells
from common.studies.costs import latency, model_size
from common.text import csv_table, latex_table, markdown_table, markdown_text
from common.training.run import Config, Run

METHOD = (
    "± is the standard deviation over seeds. The interval over images is a paired bootstrap of {} resamples; "
    "that over seeds is Welch's. A verdict must clear both together; it allows nothing for the number of rows."
)

TIMING_SECONDS = 0.5  # for the latency of a row


@dataclasses.dataclass(frozen=True)
class Comparison:
    entries: list[Entry]
    notes: list[str]
    resamples: int
    unfilled: list[Entry]  # rows of the table that have only their paper's figures

    @property
    def tables(self) -> dict[str, Cells]:
        shown = self.entries + self.unfilled
        tables = {
            "table": comparison_tables.score_table(shown),
            "differences": comparison_tables.difference_table(self.entries),
            "classes": comparison_tables.class_table(shown),
            "sizes": comparison_tables.size_table(shown),
            "costs": comparison_tables.cost_table(shown),
        }
        return {name: cells for name, cells in tables.items() if len(cells) > 1}

    def __str__(self) -> str:
        """As Markdown."""
        tables = map(markdown_table, self.tables.values())
        return "\n\n".join([markdown_text(" ".join(self.notes)), *tables, METHOD.format(self.resamples)])

    def save(self, folder: Path) -> None:
        caption = " ".join(self.notes)
        write_atomically(folder / "table.md", f"{self}\n")
        write_atomically(folder / "table.tex", "\n".join(latex_table(cells, caption) for cells in self.tables.values()))
        for name, cells in self.tables.items():
            write_atomically(folder / f"{name}.csv", csv_table(cells))
        for name, chart in comparison_charts.all_charts(self.entries).items():
            write_atomically(folder / f"{name}.png", as_png(chart))


def compare(
    sources: Sequence[Run | str | Path],
    data: Data = None,
    *,
    split: str | None = None,
    table: Table | str | Path | None = None,
    resamples: int = 1000,
    experiment: Supplied = None,
    **settings: Any,
) -> Comparison:
    """A source is a run, a folder of runs or a results file. Every row is compared with the first."""
    if resamples < 100:
        raise UserError("--resamples must be at least 100.")
    if not sources:
        raise UserError("Name at least one run.")
    paths = [_path_of(source) for source in sources]
    runs = [run for path in paths if path.is_dir() for run in _runs_in(path)]
    table = load_table(table) if table else None
    groups = rows.group_runs(runs, table)
    configs = [group[0].config for group in groups]
    supplied = _with_table_files(experiment, table, configs)

    first = load_checkpoint(runs[0].best) if runs else None
    data_settings = first.data if first else override(Experiment(), settings)
    search = Search.kept_in(runs[0].folder) if runs else None
    dataset, twins = open_dataset(_data_of(runs, data), data_settings, first.cut if first else None, search)
    split = split or ("test" if "test" in dataset.splits else "val")
    for run in runs:
        _require_same_cut(run, dataset, split)
    training_images = len(dataset.splits.get("train", ())) or None
    out_of_fold = bool(dataset.folds) and split == "val"
    if out_of_fold:
        dataset = pooled(dataset)
    records = dataset.split(split)
    if out_of_fold:
        leaked = leaked_out_of_fold([run.best for run in runs], dataset, twins)
    else:
        leaked = twins.leaked(dataset, split)
        for run in runs:
            leaked |= twins.recognise(records, load_checkpoint(run.best).trained_on)

    entries = rows.entries_for_runs([group[0] for group in groups], table, training_images)
    for entry, group in zip(entries, groups):
        by_seed = defaultdict(list)
        for run in group:
            by_seed[run.config.recipe.settings["seed"]].append(run)
        for siblings in by_seed.values():
            _add_runs(entry, siblings, dataset, split, supplied, settings)
        entry.histories = [run.history for run in group]
        if table and table.scores_last and not out_of_fold:
            entry.last_detections = [_detect(entry, run.last, dataset, records, supplied, settings) for run in group]
    files = []
    for seeds in rows.group_files([path for path in paths if path.is_file()]):
        files.append(rows.entry_for_file(seeds[0], table))
        files[-1].detections = [read_results(path, dataset, records) for path in seeds]
    entries = files[:1] + entries + files[1:] if paths[0].is_file() else entries + files
    families = np.array([twins.near[record.path] for record in records])
    measure(entries, dataset, split, leaked, families, resamples)

    notes = [f"{table.title}."] if table else []
    notes.append(f"{dataset.root.name}, {split}: {len(records)} images, {leaked.sum()} of them leaked.")
    notes += rows.departure_notes(table, entries) if table else []
    unfilled = rows.rows_left(table, entries)
    notes += [f"{entry.label}: {entry.note}" for entry in entries + unfilled if entry.note]
    if any(config.demo for config in configs):
        notes.append("DEMO: synthetic data.")
    if out_of_fold:
        notes.append("Each image is scored by the fold that did not train on it.")
    elif any(config.recipe.settings["folds"] for config in configs):
        notes.append("A run's folds count as seeds. They share most of their images, so their spread is a little low.")
    elif any(config.recipe.settings["validate_on"] == split for config in configs):
        notes.append("This split also chose the checkpoints.")
    if first:
        notes.append(f"Run on {Runtime.choose(with_settings(first, settings)[1])}.")
    return Comparison(entries, notes, resamples, unfilled)


def _with_table_files(given: Supplied, table: Table | None, configs: list[Config]) -> Supplied:
    """The user has named the table, and with it the files that its rows' models may need."""
    names = {config.name for config in configs}
    return candidates(given) + [row.source for row in (table.rows if table else ()) if row.name in names]


def _require_same_cut(run: Run, dataset: Dataset, split: str) -> None:
    checkpoint = load_checkpoint(run.best)
    has_folds = bool(dataset.folds or checkpoint.data.folds)
    names = ["test"] if has_folds and split == "test" else [*checkpoint.cut, *dataset.cut]
    if any(checkpoint.cut.get(name) != dataset.cut.get(name) for name in names):
        raise UserError(f"{run.folder} held out other images than the first run did, so they cannot be compared.")


def _add_runs(
    entry: Entry, runs: list[Run], dataset: Dataset, split: str, supplied: Supplied, changes: dict[str, Any]
) -> None:
    """Those of one seed: a run, or its folds. On val, the folds together make one set of detections."""
    if not (dataset.folds and split == "val"):
        for run in runs:
            entry.detections.append(_detect(entry, run.best, dataset, dataset.split(split), supplied, changes))
        return
    found: dict[Record, Detections] = {}
    for run in runs:
        fold = dataset.folds[run.data.held_out_fold - 1]
        found |= zip(fold, _detect(entry, run.best, dataset, fold, supplied, changes))
    if len(runs) < len(dataset.folds):
        raise UserError(f"Beside {runs[0].folder}, some folds are missing. Name their whole run, once it has finished.")
    entry.detections.append([found[record] for record in dataset.split(split)])


def _detect(
    entry: Entry,
    weights: Path,
    dataset: Dataset,
    records: list[Record],
    supplied: Supplied,
    changes: dict[str, Any],
) -> list[Detections]:
    """The first checkpoint of a row is also timed."""
    network, checkpoint, batch_size, engine = open_network(weights, supplied, changes)
    assert not isinstance(network, EndToEnd)
    if not entry.costs:
        size = checkpoint.description.preprocessing.size
        entry.costs = model_size(checkpoint.build_model(supplied), size, checkpoint.description.half_turn)
        entry.costs |= latency(network, size, engine.runtime, TIMING_SECONDS)
    predictor = Predictor(network, checkpoint.description, batch_size)
    make_room(predictor, records, changes)
    return detect_as(dataset.classes, predictor, records)


def _path_of(source: Run | str | Path) -> Path:
    path = require_path(source.folder if isinstance(source, Run) else source, "run or results file")
    return path.parent if path.suffix == ".pt" else path


def _runs_in(folder: Path) -> list[Run]:
    """A run with folds enters as those."""
    runs = [Run(config.parent) for config in sorted(folder.rglob("config.json"))]
    if not runs:
        raise UserError(f"There is no run in {folder}.")
    finals = [run for run in runs if run.data.is_final_of_folds]
    rows.require_finished(finals)
    return [run for run in runs if run not in finals]


def _data_of(runs: list[Run], named: Data) -> list[Path]:
    if named:
        return [Path(source) for source in as_list(named)]
    sources = {tuple(source.resolve() for source in run.data.sources) for run in runs}
    if len(sources) != 1:
        cause = "The runs trained on different data. " if sources else ""
        raise UserError(f"{cause}Name the data to compare on with --data.")
    return runs[0].data.sources or [runs[0].demo_data]
