"""Run by test_format_1.py with the code of the first release, to store real runs as that release did."""

import gc
import os
import shutil
import sys
from pathlib import Path

from common.engine.run_folder import RunFolder
from matplotlib.figure import Figure

import ffmde.cem
from common.cli import run

data, out, *cases = sys.argv[1:]
write_history = RunFolder.write_history


def keep_the_first_epoch(self, history):
    write_history(self, history)
    if len(history) == 1:
        shutil.copytree(self.path, f"{self.path}-interrupted")


RunFolder.write_history = keep_the_first_epoch
Figure.savefig = lambda *_, **__: None  # no test looks at the charts, and they are slow
os.fsync = lambda descriptor: None
gc.set_threshold(20_000)  # both as in conftest.py
ffmde.cem.DROPOUT = 0  # the releases draw their random numbers in different orders
for case in cases:
    name, file, *settings = case.split()
    folder = Path(out, name)
    assert run("train", ["--exp", file, "--data", data, "--out", str(folder), *settings]) == 0
    if name != "ranks":
        weights = ["--exp", file, "--weights", f"{folder}/best.pt", "precision=fp32", "device=cpu"]
        assert run("evaluate", [*weights, "--save-detections", f"{folder}.json"]) == 0
    if name == "fast":
        assert run("export", ["--weights", f"{folder}/best.pt"]) == 0
