"""`reproduce`: train every row of a table over several seeds, then compare them."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import new_folder, require_path, write_atomically
from common.inference.opening import Data, as_list
from common.overrides import read_changes
from common.settings import RuntimeSettings, names_of
from common.store.blueprint import Blueprint
from common.store.protocols import Trial, departures
from common.store.tables import Row, Table, as_words, load_table
from common.studies import pooling
from common.studies.compare import Comparison, compare
from common.studies.comparison import Entry
from common.studies.jobs import Job, run_all
from common.studies.latencies import latency_table
from common.studies.rows import departure_notes
from common.text import csv_table, markdown_table, markdown_text
from common.training import Run
from common.values import as_word

FIRST_SEED = 42
ROOT = Path("runs/reproduce")


def reproduce(
    table: Table | str | Path,
    data: Data = None,
    *,
    out: str | Path | None = None,
    seeds: int = 3,
    rows: Sequence[str] = (),
    weights: str | Path | None = None,
    source: str | Path | None = None,
    results: Sequence[str | Path] = (),
    nproc_per_node: int = 1,
    jobs: int = 1,
    dry_run: bool = False,
    **settings: Any,
) -> Path | None:
    """Finished runs are skipped and unfinished ones resumed. Returns the folder of the tables, unless `dry_run`.

    With several data sets, the table is made on each, and their differences are pooled.
    """
    name = "table" if isinstance(table, Table) else Path(table).stem
    table = load_table(table)
    chosen = _chosen_rows(table, rows)
    _require_distinct(chosen, settings)
    if "RANK" in os.environ or min(jobs, nproc_per_node) != 1 or seeds < 1:
        raise UserError("Start this with python, at least one seed, and either --nproc_per_node or --jobs.")
    if "seed" in settings:
        raise UserError(f"Seeds are {FIRST_SEED}, {FIRST_SEED + 1} and so on: say how many with --seeds.")
    if not table.trains:
        return _time(table, chosen, Path(out or ROOT) / name, dry_run, settings)
    if not (data or dry_run):
        raise UserError(f"Name the data set with --data. This is {table.title}.")
    if any(row.fine_tunes for row in chosen) and not (source or dry_run):
        raise UserError("This table fine-tunes the container runs: name their folder with --source.")
    if weights and not any(row.pretrained for row in table.rows):
        raise UserError("No row of this table starts from --weights. In your own, mark them with pretrained=True.")
    folders = _folders([require_path(path, "data set") for path in as_list(data)] or [Path("DATA")], out, settings)
    files = [require_path(path, "results file") for path in results]
    if len(folders) > 1 and (files or source):
        raise UserError("--results and --source belong to one data set, so give one --data.")

    start = str(require_path(weights, "checkpoint")) if weights else ""
    studies = [
        _Study(table, chosen, path, folder, seeds, start, Path(source or "SOURCE"), nproc_per_node, settings)
        for path, folder in folders.items()
    ]
    all_jobs = [job for study in studies for job in study.jobs()]
    print(table.title, *studies[0].departure_notes(), sep="\n")
    for job in all_jobs:
        print(f"{job.state:<6}  {shlex.join(job.command)}", flush=True)
    if dry_run:
        return None
    failed = run_all([job for job in all_jobs if job.state != "done"], jobs)
    if failed:
        raise UserError(f"{len(failed)} runs failed, first {failed[0].run.folder}. Give the same command to try again.")

    name = f"{name}_{','.join(rows)}".replace(os.sep, "-") if rows else name
    comparisons = {}
    for study in studies:
        comparison = comparisons[_name_of(study.data)] = study.compare(files)
        print(f"\n{comparison}")
        with new_folder(None, study.out / name) as folder:
            comparison.save(folder)
    if len(studies) > 1 and len(chosen) > 1:
        return _pool(comparisons, Path(out or ROOT) / name)
    return folder


@dataclasses.dataclass(frozen=True)
class _Study:
    """A table on one data set."""

    table: Table
    rows: list[Row]
    data: Path
    out: Path
    seeds: int
    weights: str
    source: Path
    ranks: int
    settings: dict[str, Any]

    def jobs(self) -> list[Job]:
        return [self._job(row, FIRST_SEED + number) for number in range(self.seeds) for row in self.rows]

    def departure_notes(self) -> list[str]:
        """Those that are known before the data is read."""
        entries = []
        for row in self.rows:
            trial = self._trial(row, FIRST_SEED)
            entries.append(Entry(row.label, start=trial.start, departures=departures(trial, self.table, row)))
        return departure_notes(self.table, entries)

    def compare(self, results: list[Path]) -> Comparison:
        machine = {key: value for key, value in self.settings.items() if key in ("device", "precision")}
        sources = [job.run.folder for job in self.jobs()] + results
        return compare(sources, table=self.table, **machine)

    def _trial(self, row: Row, seed: int) -> Trial:
        weights = self.weights if row.pretrained else ""
        if row.fine_tunes:
            weights = str(Run(self.source / row.name / f"seed-{seed}").best.absolute())
        changes: dict[str, Any] = self.settings | {"seed": seed, "data": self.data}
        if changes.get("backgrounds"):  # as the run stores it
            changes["backgrounds"] = require_path(changes["backgrounds"], "folder")
        return Trial(Blueprint.of_experiment(row.experiment_under(changes)).settings, weights)

    def _job(self, row: Row, seed: int) -> Job:
        run = Run(self.out / row.folder(seed))
        trial = self._trial(row, seed)
        if run.config_file.exists():
            _refuse_if_different(run, trial.settings | {"weights": trial.weights})
        words = ["--exp", row.source, "--data", str(self.data), "--out", str(run.folder)]
        words += as_words(row.settings | row.applicable(self.settings) | {"seed": seed})
        return Job(run, [*words, "--weights", trial.weights] if trial.weights else words, self.ranks)


def _refuse_if_different(run: Run, wanted: dict[str, Any]) -> None:
    config = run.config
    stored = config.as_asked | {"weights": config.weights}
    for key, value in wanted.items():
        if key not in (*names_of(RuntimeSettings), "bit_depth", "threshold_by") and value != stored.get(key):
            raise UserError(f"{run.folder} was run with {key}={as_word(stored.get(key))}. Choose another --out.")


def _chosen_rows(table: Table, names: Sequence[str]) -> list[Row]:
    trainable = [row for row in table.rows if row.source]
    if not trainable:
        raise UserError("No row of this table names an experiment. For results files alone, use compare --table.")
    if not set(names) <= {name for row in trainable for name in (row.key, row.name)}:
        raise UserError(f"--rows takes some of {','.join(row.key for row in trainable)}.")
    first, *others = [row for row in trainable if not names or row.key in names or row.name in names]
    # A sweep may pass through the first row's own value.
    return [first, *(row for row in others if _likeness(row, {}) != _likeness(first, {}))]


def _require_distinct(rows: list[Row], settings: dict[str, Any]) -> None:
    """Also that some row has each of the settings."""
    used = {key for row in rows for key in (*row.applicable(settings), *row.ignores)}
    read_changes(rows[0].experiment(), {key: settings[key] for key in settings.keys() - used})
    seen: dict[str, Row] = {}
    for row in rows:
        for likeness in (row.key, _likeness(row, settings)):
            earlier = seen.setdefault(likeness, row)
            if earlier is not row:
                raise UserError(f"The rows '{earlier.label}' and '{row.label}' have the same file name and settings.")


def _likeness(row: Row, settings: dict[str, Any]) -> str:
    return repr((row.name, Blueprint.of_experiment(row.experiment_under(settings))))


def _name_of(data: Path) -> str:
    return (data.parent if data.is_file() else data).name


def _folders(data_sets: list[Path], out: str | Path | None, settings: dict[str, Any]) -> dict[Path, Path]:
    """Where each data set's runs go."""
    if len(set(map(_name_of, data_sets))) < len(data_sets):
        raise UserError("Two of the data sets have the same name, so their runs could not be told apart.")
    if out:
        return {data: Path(out) / _name_of(data) if len(data_sets) > 1 else Path(out) for data in data_sets}
    changed = sorted(as_words({key: value for key, value in settings.items() if key not in names_of(RuntimeSettings)}))
    return {data: ROOT / "_".join([_name_of(data), *changed]).replace(os.sep, "-") for data in data_sets}


def _pool(comparisons: dict[str, Comparison], wanted: Path) -> Path:
    cells = pooling.pooled_table({name: comparison.entries for name, comparison in comparisons.items()})
    captions = [markdown_text(" ".join(comparison.notes)) for comparison in comparisons.values()]
    folder = _save("\n\n".join([markdown_table(cells), pooling.METHOD, *captions]), wanted)
    write_atomically(folder / "differences.csv", csv_table(cells))
    return folder


def _time(table: Table, rows: list[Row], wanted: Path, dry_run: bool, settings: dict[str, Any]) -> Path | None:
    if dry_run:
        print(table.title, *(f"time    {row.name}" for row in rows), sep="\n")
        return None
    return _save(latency_table(table, rows, settings), wanted)


def _save(markdown: str, wanted: Path) -> Path:
    print(f"\n{markdown}")
    with new_folder(None, wanted) as folder:
        write_atomically(folder / "table.md", markdown + "\n")
    return folder
