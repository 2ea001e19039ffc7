"""What a paper's table is made of. The tables themselves are in experiments/tables.py."""

import runpy
from dataclasses import dataclass, field

from common.errors import UserError, suggest
from common.experiment import Experiment
from common.overrides import override, split_words
from common.store.experiment_files import EXPERIMENTS, load_experiment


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

    def experiment(self) -> Experiment:
        return override(load_experiment(self.name), split_words(self.settings))


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]  # the first is the one that the others are compared with
    trains: bool = True  # or only times its models


def load_tables() -> dict[str, Table]:
    return runpy.run_path(str(EXPERIMENTS / "tables.py"))["tables"]


def load_table(name: str) -> Table:
    tables = load_tables()
    if name not in tables:
        raise UserError(f"There is no table '{name}'.{suggest(name, tables)} The tables are: {', '.join(tables)}.")
    return tables[name]
