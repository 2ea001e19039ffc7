"""What a paper's table is made of. The tables themselves are in experiments/tables.py."""

import runpy
from dataclasses import dataclass, field
from pathlib import Path

from common.errors import UserError, suggest
from common.experiment import Experiment
from common.settings import load_experiment, override

EXPERIMENTS = Path(__file__).resolve().parents[1] / "experiments"


@dataclass(frozen=True)
class Row:
    label: str
    name: str  # of a file in experiments/
    paper: dict[str, float] = field(default_factory=dict)  # its figures: map50, map, a class's AP50, latency_ms
    settings: tuple[str, ...] = ()
    pretrained: bool = False  # starts from --weights, if that is given
    fine_tunes: bool = False  # starts from the run of the same experiment and seed on another data set

    @property
    def key(self) -> str:
        """The folder of its runs. Tables that share a row share the runs."""
        return "_".join([self.name, *self.settings])

    @property
    def file(self) -> Path:
        return _folder() / f"{self.name}.py"

    def experiment(self) -> Experiment:
        return override(load_experiment(str(self.file)), self.settings)


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]  # the first is the one that the others are compared with
    trains: bool = True  # or only times its models


def load_tables() -> dict[str, Table]:
    return runpy.run_path(str(_folder() / "tables.py"))["tables"]


def load_table(name: str) -> Table:
    if name not in (tables := load_tables()):
        raise UserError(f"There is no table '{name}'.{suggest(name, tables)} The tables are: {', '.join(tables)}.")
    return tables[name]


def _folder() -> Path:
    for folder in (EXPERIMENTS, Path("experiments")):
        if (folder / "tables.py").exists():
            return folder
    raise UserError("The papers' tables need the experiments/ folder: run this in a clone of the repository.")
