"""Train every row of a paper's table over several seeds, then compare them.

Finished runs are skipped and unfinished ones resumed, so the same command can be given again after any stop.
Tables: ppfs-6 (with 7), ppfs-8, ppfs-9, ppfs-10, ppfs-sweep, ffmde-2, ffmde-3, ffmde-4, ffmde-5.
"""

import argparse
import dataclasses
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from common.cli import run
from common.cli.shared import add_settings, require_path
from common.engine.run_folder import RunFolder
from common.errors import UserError
from common.experiment import RUNTIME_SETTINGS
from common.files import write_atomically
from common.settings import as_word, override
from common.tables import Row, Table, load_table
from common.text import markdown_table

WHEN_STOPPED = " The same command goes on from where each run was."


@dataclasses.dataclass
class Job:
    run: RunFolder
    words: list[str]

    @property
    def state(self) -> str:
        return "done" if self.run.report.exists() else "resume" if self.run.config.exists() else "start"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table")
    parser.add_argument("--data", metavar="PATH", help="the table's data set")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/reproduce/DATA; tables share its runs")
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="42, 43, ... (default: %(default)s)")
    parser.add_argument("--rows", metavar="NAMES", help="only these experiments, such as yolo12s,ppfs_full")
    parser.add_argument("--weights", metavar="FILE", help="yolo12s.pt, from which the paper starts its YOLO12 rows")
    parser.add_argument("--source", type=Path, metavar="DIR", help="ppfs-10 only: the --out of the container runs")
    parser.add_argument("--nproc_per_node", type=int, default=1, metavar="N", help="give each run N ranks by torchrun")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="or make N runs at a time, over the GPUs")
    parser.add_argument("--dry-run", action="store_true", help="list the jobs and stop")
    add_settings(parser, "shrink every row, as in epochs=30 image_size=320; the table then says so")


def main(arguments: argparse.Namespace) -> int:
    table = load_table(arguments.table)
    rows = _chosen_rows(table, arguments.rows)
    if "RANK" in os.environ or min(arguments.jobs, arguments.nproc_per_node) != 1 or arguments.seeds < 1:
        raise UserError("Start this with python, at least one seed, and either --nproc_per_node or --jobs.")
    if any(word.startswith("seed=") for word in arguments.settings):
        raise UserError("Seeds are 42, 43 and so on: say how many with --seeds.")
    if not table.trains:
        return _time(table, rows, arguments)
    if arguments.data is None and not arguments.dry_run:
        raise UserError(f"Name the data set with --data. This is {table.title}.")
    data = require_path(arguments.data, "data set") if arguments.data else Path("DATA")
    shrunk = [word for word in arguments.settings if word.partition("=")[0] not in RUNTIME_SETTINGS]
    name = (data.parent if data.is_file() else data).name
    out = arguments.out or Path("runs/reproduce") / "_".join([name, *sorted(shrunk)]).replace(os.sep, "-")
    jobs = [_job(row, 42 + seed, data, out, arguments) for seed in range(arguments.seeds) for row in rows]

    print(table.title + (f"\nShrunk, and so not the paper's protocol: {' '.join(shrunk)}" if shrunk else ""))
    for job in jobs:
        print(f"{job.state:<6}  {shlex.join(_command(job, arguments))}", flush=True)
    if arguments.dry_run:
        return 0
    if failed := _run_all([job for job in jobs if job.state != "done"], arguments):
        raise UserError(f"{len(failed)} runs failed, first {failed[0].run.path}. Give the same command to try again.")
    machine = [word for word in arguments.settings if word.startswith(("device=", "precision="))]
    folders = [str(job.run.path) for job in jobs]
    return run(
        "compare",
        [
            *folders,
            "--table",
            arguments.table,
            "--out",
            str(out / "_".join([arguments.table, *filter(None, [arguments.rows])])),
            *machine,
        ],
    )


def _chosen_rows(table: Table, names: str | None) -> list[Row]:
    keys = {row.key for row in table.rows} | {row.name for row in table.rows}
    if names and not set(names.split(",")) <= keys:
        raise UserError(f"--rows takes some of {','.join(row.key for row in table.rows)}.")
    return [row for row in table.rows if not names or {row.key, row.name} & set(names.split(","))]


def _job(row: Row, seed: int, data: Path, out: Path, arguments: argparse.Namespace) -> Job:
    folder = RunFolder(out / row.key / f"seed-{seed}")
    settings = [*row.settings, *arguments.settings, f"seed={seed}"]
    wanted = override(row.experiment(), [*settings, f"data={data}"])
    weights = ""
    if row.fine_tunes:
        if not (arguments.source or arguments.dry_run):
            raise UserError("This table fine-tunes the container runs: name their folder with --source.")
        weights = str(RunFolder(Path(arguments.source or "SOURCE") / row.name / f"seed-{seed}").best.absolute())
    elif arguments.weights and row.pretrained:
        weights = str(require_path(arguments.weights, "checkpoint"))
    if folder.config.exists():
        plan = folder.read_plan()
        stored = vars(plan.experiment) | {"weights": plan.weights}
        for key, value in (vars(wanted) | {"weights": weights}).items():
            if key not in (*RUNTIME_SETTINGS, "bit_depth") and value != stored[key]:
                raise UserError(f"{folder.path} was run with {key}={as_word(stored[key])}. Choose another --out.")
    words = ["--exp", os.path.relpath(row.file), "--data", str(data), "--out", str(folder.path), *settings]
    return Job(folder, words + ["--weights", weights] * bool(weights))


def _command(job: Job, arguments: argparse.Namespace) -> list[str]:
    ranks = arguments.nproc_per_node
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] * (ranks > 1)
    return [sys.executable, *torchrun, "-m", "common.cli", "train", *job.words, *["--resume"] * (job.state == "resume")]


def _run_all(waiting: list[Job], arguments: argparse.Namespace) -> list[Job]:
    """Returns the jobs that failed. Runs that share the terminal write to their train.log instead."""
    import torch

    from common.data.images import core_count

    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(torch.cuda.device_count())))).split(",")
    paths = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    failed = []

    def start(job: Job, slot: int) -> subprocess.Popen:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        if arguments.jobs == 1:
            return subprocess.Popen(_command(job, arguments), env=environment)
        threads = str(1 if gpus[0] else max(1, core_count() // arguments.jobs))
        environment |= {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)], "OMP_NUM_THREADS": threads}
        job.run.path.mkdir(parents=True, exist_ok=True)
        with (job.run.path / "train.log").open("ab") as log:
            return subprocess.Popen(_command(job, arguments), env=environment, stdout=log, stderr=log)

    try:
        while waiting or running:
            for slot in range(arguments.jobs):
                if slot in running and running[slot][1].poll() is not None:
                    job, process = running.pop(slot)
                    failed += [job] * (process.returncode != 0)
                    print(f"{'failed' if process.returncode else 'done':<6}  {job.run.path}", flush=True)
                if slot not in running and waiting:
                    running[slot] = waiting[0], start(waiting.pop(0), slot)
            time.sleep(0.2)
    finally:
        for _, process in running.values():
            process.terminate()
            process.wait()
    return failed


def _time(table: Table, rows: list[Row], arguments: argparse.Namespace) -> int:
    if arguments.dry_run:
        print(table.title, *(f"time    {row.file}" for row in rows), sep="\n")
        return 0
    from common.benchmark import Benchmark
    from common.engine.runtime import Runtime

    cells = [["", "parameters (M)", "latency (ms)", "10% to 90%", "paper (ms)"]]
    for row in rows:
        experiment = override(row.experiment(), arguments.settings)
        benchmark = Benchmark(experiment, runtime := Runtime.choose(experiment), classes=80)  # as the paper counts here
        figures = benchmark.size() | benchmark.latency()
        spread = f"{figures['latency_p10_ms']:.2f} to {figures['latency_p90_ms']:.2f}"
        parameters, latency = f"{figures['training_parameters'] / 1e6:.2f}", f"{figures['latency_ms']:.2f}"
        cells.append([row.label, parameters, latency, spread, str(row.paper["latency_ms"])])
    shrunk = f" Shrunk or changed: {' '.join(arguments.settings)}." if arguments.settings else ""
    print(text := f"{table.title}\n\n{markdown_table(cells)}\n\nOurs on {runtime}.{shrunk}")
    write_atomically((arguments.out or Path("runs/reproduce")) / arguments.table / "table.md", text + "\n")
    return 0
