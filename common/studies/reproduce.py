"""`reproduce`: train every row of a paper's table over several seeds, then compare them."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import new_folder, require_path, write_atomically
from common.overrides import override
from common.runtime import Runtime
from common.settings import RuntimeSettings, names_of
from common.store.blueprint import Blueprint
from common.studies.benchmark import Benchmark
from common.studies.compare import compare
from common.studies.jobs import Job, run_all
from common.studies.tables import Row, Table, load_table
from common.text import markdown_table
from common.training import Run
from common.values import as_word

FIRST_SEED = 42
ROOT = Path("runs/reproduce")


def reproduce(
    table: str,
    data: str | Path | None = None,
    *,
    out: str | Path | None = None,
    seeds: int = 3,
    rows: Sequence[str] = (),
    weights: str | Path | None = None,
    source: str | Path | None = None,
    nproc_per_node: int = 1,
    jobs: int = 1,
    dry_run: bool = False,
    **settings: Any,
) -> Path | None:
    """Finished runs are skipped and unfinished ones resumed. Returns the folder of the tables, unless `dry_run`."""
    papers_table = load_table(table)
    chosen = _chosen_rows(papers_table, rows)
    if "RANK" in os.environ or min(jobs, nproc_per_node) != 1 or seeds < 1:
        raise UserError("Start this with python, at least one seed, and either --nproc_per_node or --jobs.")
    if "seed" in settings:
        raise UserError(f"Seeds are {FIRST_SEED}, {FIRST_SEED + 1} and so on: say how many with --seeds.")
    if not papers_table.trains:
        return _time(papers_table, chosen, Path(out or ROOT) / table, dry_run, settings)
    if data is None and not dry_run:
        raise UserError(f"Name the data set with --data. This is {papers_table.title}.")

    data = require_path(data, "data set") if data else Path("DATA")
    shrunk = _words({key: value for key, value in settings.items() if key not in names_of(RuntimeSettings)})
    data_name = (data.parent if data.is_file() else data).name
    out = Path(out or ROOT / "_".join([data_name, *sorted(shrunk)]).replace(os.sep, "-"))
    if any(row.fine_tunes for row in chosen) and not (source or dry_run):
        raise UserError("This table fine-tunes the container runs: name their folder with --source.")
    study = _Study(data, out, weights, Path(source or "SOURCE"), nproc_per_node, settings)
    all_jobs = [study.job(row, FIRST_SEED + number) for number in range(seeds) for row in chosen]

    print(papers_table.title + (f"\nShrunk, and so not the paper's protocol: {' '.join(shrunk)}" if shrunk else ""))
    for job in all_jobs:
        print(f"{job.state:<6}  {shlex.join(job.command)}", flush=True)
    if dry_run:
        return None
    failed = run_all([job for job in all_jobs if job.state != "done"], jobs)
    if failed:
        raise UserError(f"{len(failed)} runs failed, first {failed[0].run.folder}. Give the same command to try again.")

    machine = {key: value for key, value in settings.items() if key in ("device", "precision")}
    comparison = compare([job.run for job in all_jobs], table=table, **machine)
    print(comparison)
    with new_folder(None, out / (f"{table}_{','.join(rows)}" if rows else table)) as folder:
        comparison.save(folder)
    return folder


@dataclasses.dataclass(frozen=True)
class _Study:
    data: Path
    out: Path
    weights: str | Path | None
    source: Path
    ranks: int
    settings: dict[str, Any]

    def job(self, row: Row, seed: int) -> Job:
        run = Run(self.out / row.key / f"seed-{seed}")
        changes = self.settings | {"seed": seed}
        weights = ""
        if row.fine_tunes:
            weights = str(Run(self.source / row.name / f"seed-{seed}").best.absolute())
        elif self.weights and row.pretrained:
            weights = str(require_path(self.weights, "checkpoint"))
        wanted = Blueprint.of_experiment(override(row.experiment(), changes | {"data": self.data}))
        if run.config_file.exists():
            _refuse_if_different(run, wanted.settings | {"weights": weights})
        words = ["--exp", row.name, "--data", str(self.data), "--out", str(run.folder), *row.settings, *_words(changes)]
        return Job(run, [*words, "--weights", weights] if weights else words, self.ranks)


def _refuse_if_different(run: Run, wanted: dict[str, Any]) -> None:
    config = run.config
    stored = config.recipe.settings | {"weights": config.weights}
    for key, value in wanted.items():
        if key not in (*names_of(RuntimeSettings), "bit_depth", "threshold_by") and value != stored.get(key):
            raise UserError(f"{run.folder} was run with {key}={as_word(stored.get(key))}. Choose another --out.")


def _chosen_rows(table: Table, names: Sequence[str]) -> list[Row]:
    known = {name for row in table.rows for name in (row.key, row.name)}
    if not set(names) <= known:
        raise UserError(f"--rows takes some of {','.join(row.key for row in table.rows)}.")
    return [row for row in table.rows if not names or row.key in names or row.name in names]


def _time(table: Table, rows: list[Row], wanted: Path, dry_run: bool, settings: dict[str, Any]) -> Path | None:
    if dry_run:
        print(table.title, *(f"time    {row.name}" for row in rows), sep="\n")
        return None
    cells = [["", "parameters (M)", "latency (ms)", "10% to 90%", "paper (ms)"]]
    for row in rows:
        experiment = override(row.experiment(), settings)
        runtime = Runtime.choose(experiment)
        benchmark = Benchmark(experiment, runtime, classes=80)  # as the paper counts here
        figures = benchmark.size() | benchmark.latency()
        parameters = f"{figures['training_parameters'] / 1e6:.2f}"
        spread = f"{figures['latency_p10_ms']:.2f} to {figures['latency_p90_ms']:.2f}"
        cells.append([row.label, parameters, f"{figures['latency_ms']:.2f}", spread, str(row.paper["latency_ms"])])
    shrunk = f" Shrunk or changed: {' '.join(_words(settings))}." if settings else ""
    text = f"{table.title}\n\n{markdown_table(cells)}\n\nOurs on {runtime}.{shrunk}"
    print(text)
    with new_folder(None, wanted) as folder:
        write_atomically(folder / "table.md", text + "\n")
    return folder


def _words(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={as_word(value)}" for key, value in settings.items()]
