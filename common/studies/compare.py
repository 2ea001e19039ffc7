"""`compare`: finished runs and COCO results files side by side on one split, with intervals and verdicts."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common.data.coco_files import read_results
from common.data.records import Dataset
from common.data.splits import open_dataset
from common.errors import UserError
from common.experiment import Experiment
from common.figures import as_png
from common.files import require_path, write_atomically
from common.inference.evaluation import detect_as, make_room
from common.inference.loading import open_network, with_settings
from common.inference.predictor import Predictor
from common.overrides import override
from common.runtime import Runtime
from common.store.blueprint import Supplied
from common.store.checkpoint import load_checkpoint
from common.studies import comparison_charts, comparison_tables
from common.studies.comparison import Entry, group_runs, measure, name_rows
from common.studies.comparison_tables import Cells
from common.studies.costs import latency, model_size
from common.studies.tables import load_table
from common.text import csv_table, latex_table, markdown_table, markdown_text
from common.training import Run

METHOD = (
    "± is the standard deviation over seeds. The interval over images is a paired bootstrap of {} resamples; "
    "that over seeds is Welch's. A verdict must clear both together; it allows nothing for the number of rows."
)


@dataclasses.dataclass(frozen=True)
class Comparison:
    entries: list[Entry]
    notes: list[str]
    resamples: int

    @property
    def tables(self) -> dict[str, Cells]:
        tables = {"table": comparison_tables.score_table, "classes": comparison_tables.class_table}
        if len(self.entries) > 1:
            tables["differences"] = comparison_tables.difference_table
        return {name: make(self.entries) for name, make in tables.items()}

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
        charts = {"bars": comparison_charts.bars, "radar": comparison_charts.radar}
        if any(entry.costs for entry in self.entries):
            charts["latency"] = comparison_charts.accuracy_against_latency
        for name, chart in charts.items():
            write_atomically(folder / f"{name}.png", as_png(chart(self.entries)))


def compare(
    sources: Sequence[Run | str | Path],
    data: str | Path | None = None,
    *,
    split: str | None = None,
    table: str | None = None,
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
    papers_table = load_table(table) if table else None
    groups = group_runs(runs)
    configs = [group[0].config for group in groups]

    first = load_checkpoint(runs[0].best) if runs else None
    data_settings = first.data if first else override(Experiment(), settings)
    dataset, twins = open_dataset(_data_of(runs, data), data_settings, first.cut if first else None)
    split = split or ("test" if "test" in dataset.splits else "val")
    records = dataset.split(split)
    leaked = twins.leaked(dataset, split)
    for run in runs:
        leaked |= twins.leaked(dataset, split, load_checkpoint(run.best).trained_on)

    entries, departures = name_rows(configs, papers_table)
    for entry, group in zip(entries, groups):
        for run in group:
            _add_run(entry, run, dataset, split, experiment, settings)
    files = [Entry(path.stem, [read_results(path, dataset, records)]) for path in paths if path.is_file()]
    entries = files[:1] + entries + files[1:] if paths[0].is_file() else entries + files
    families = np.array([twins.near[record.path] for record in records])
    measure(entries, dataset, split, leaked, families, resamples)

    notes = [papers_table.title + "."] if papers_table else []
    notes.append(f"{dataset.root.name}, {split}: {len(records)} images, {leaked.sum()} of them leaked.")
    if departures:
        notes.append(f"Shrunk, and so not the paper's protocol: {' '.join(departures)}.")
    if any(config.demo for config in configs):
        notes.append("DEMO: synthetic data.")
    if any(config.recipe.settings["validate_on"] == split for config in configs):
        notes.append("This split also chose the checkpoints.")
    if first:
        notes.append(f"Run on {Runtime.choose(with_settings(first, settings)[1])}.")
    return Comparison(entries, notes, resamples)


def _add_run(entry: Entry, run: Run, dataset: Dataset, split: str, supplied: Supplied, changes: dict[str, Any]) -> None:
    """Detect with the run's best checkpoint. The first of a row is also timed."""
    network, checkpoint, batch_size = open_network(run.best, supplied, changes)
    if checkpoint.cut != dataset.cut:
        raise UserError(f"{run.folder} held out other images than the first run did, so they cannot be compared.")
    if not entry.detections:
        _, settings = with_settings(checkpoint, changes)
        entry.costs = model_size(checkpoint.build_model(supplied), settings.size)
        entry.costs |= latency(network, settings.size, Runtime.choose(settings), seconds=0.5)
    predictor = Predictor(network, checkpoint.description, batch_size)
    make_room(predictor, dataset.split(split), changes)
    entry.detections.append(detect_as(dataset.classes, predictor, dataset.split(split)))


def _path_of(source: Run | str | Path) -> Path:
    path = require_path(source.folder if isinstance(source, Run) else source, "run or results file")
    return path.parent if path.suffix == ".pt" else path


def _runs_in(folder: Path) -> list[Run]:
    configs = sorted(folder.rglob("config.json"))
    if not configs:
        raise UserError(f"There is no run in {folder}.")
    return [Run(config.parent) for config in configs]


def _data_of(runs: list[Run], named: str | Path | None) -> Path:
    if named:
        return Path(named)
    trained_on = {run.config.recipe.settings["data"] for run in runs}
    if len(trained_on) != 1:
        cause = "The runs trained on different data. " if trained_on else ""
        raise UserError(f"{cause}Name the data to compare on with --data.")
    return Path(trained_on.pop() or runs[0].demo_data)
