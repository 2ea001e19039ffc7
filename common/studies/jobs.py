"""Training runs as other processes: one after another under torchrun, or several at a time over the GPUs."""

import dataclasses
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from common import machine
from common.training import Run


@dataclasses.dataclass
class Job:
    run: Run
    words: list[str]  # of the train command
    ranks: int

    @property
    def state(self) -> str:
        if self.run.report.exists():
            return "done"
        return "resume" if self.run.config_file.exists() else "start"

    @property
    def command(self) -> list[str]:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={self.ranks}"]
        launcher = [sys.executable, *torchrun] if self.ranks > 1 else [sys.executable]
        resume = ["--resume"] if self.state == "resume" else []
        return [*launcher, "-m", "common.cli", "train", *self.words, *resume]


def run_all(jobs: list[Job], at_a_time: int) -> list[Job]:
    """Returns the jobs that failed."""
    waiting = list(jobs)
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    failed = []
    try:
        while waiting or running:
            for slot in range(at_a_time):
                if slot in running and running[slot][1].poll() is not None:
                    job, process = running.pop(slot)
                    if process.returncode:
                        failed.append(job)
                    print(f"{'failed' if process.returncode else 'done':<6}  {job.run.folder}", flush=True)
                if slot not in running and waiting:
                    job = waiting.pop(0)
                    running[slot] = job, _start(job, slot, at_a_time)
            time.sleep(0.2)
    finally:
        for _, process in running.values():
            process.terminate()
            process.wait()
    return failed


def _start(job: Job, slot: int, at_a_time: int) -> subprocess.Popen:
    """Runs that would share the terminal write to their train.log instead."""
    paths = [str(Path(__file__).resolve().parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), machine.JOBS_VARIABLE: str(at_a_time)}
    if at_a_time == 1:
        return subprocess.Popen(job.command, env=environment)
    all_gpus = ",".join(map(str, range(torch.cuda.device_count())))
    gpus = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",") if gpu]
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
    environment["OMP_NUM_THREADS"] = str(1 if gpus else max(1, machine.core_count() // at_a_time))
    job.run.folder.mkdir(parents=True, exist_ok=True)
    with (job.run.folder / "train.log").open("ab") as log:
        return subprocess.Popen(job.command, env=environment, stdout=log, stderr=log)
