"""A table is a list of experiments to set side by side. The papers' are in experiments/tables.py."""

import dataclasses
import os
import runpy
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.errors import UserError, suggest
from common.experiment import Experiment
from common.overrides import override, values_of
from common.store.experiment_files import EXPERIMENTS, FAMILIES, load_experiment, run_file
from common.values import as_word


@dataclass(frozen=True)
class Row:
    label: str
    source: str = ""  # an experiment, as `--exp` takes it; without one, the row takes a results file
    settings: dict[str, Any] = field(default_factory=dict)
    paper: dict[str, float] = field(default_factory=dict)  # its figures, under the names of ours
    note: str = ""  # what a reader of those figures has to know
    pretrained: bool = False  # starts from --weights, if that is given
    fine_tunes: bool = False  # starts from the run of the same experiment and seed on another data set
    ignores: tuple[str, ...] = ()  # settings that may be given for the whole table, but mean nothing to this row

    @property
    def name(self) -> str:
        return Path(self.source).stem

    @property
    def key(self) -> str:
        """The folder of its runs. Tables that share a row share the runs."""
        return "_".join([self.name, *as_words(self.settings)]).replace(os.sep, "-")

    def folder(self, seed: int) -> str:
        return f"{self.key}/seed-{seed}"

    def is_of(self, name: str) -> bool:
        """A paper's own name stands for its full model."""
        return self.name == name or (name in FAMILIES and self.name == f"{name}_full")

    def experiment(self) -> Experiment:
        return override(load_experiment(self.source), self.settings)

    def experiment_under(self, settings: dict[str, Any]) -> Experiment:
        """As a whole table's settings change it."""
        return override(self.experiment(), self.applicable(settings))

    def applicable(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Those of a whole table's settings that this row has."""
        known = values_of(self.experiment())
        return {key: value for key, value in settings.items() if key in known and key not in self.ignores}


@dataclass(frozen=True)
class Protocol:
    """How a paper trained. Settings that it does not name are as in each row's experiment."""

    data: str
    training_images: int
    settings: dict[str, Any]
    equivalents: dict[str, Any] = field(default_factory=dict)  # other values that the paper may equally mean
    weights: str = ""  # the file from which its `pretrained` rows start
    backgrounds: int = 0  # further training images, without defects
    unknown: str = ""  # what it leaves open


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]  # the first is the one that the others are compared with
    protocol: Protocol | None = None
    trains: bool = True  # or only times its models
    scores_last: bool = False  # the last epoch as well as the best


def sweep(base: Row, **values: Iterable[Any]) -> list[Row]:
    """`base`, then a row for each value of each setting, with the rest as they were."""
    return [base] + [
        dataclasses.replace(base, label=f"{key} {as_word(value)}", settings=base.settings | {key: value}, paper={})
        for key in values
        for value in values[key]
    ]


def as_words(settings: dict[str, Any]) -> list[str]:
    return [f"{key}={as_word(value)}" for key, value in settings.items()]


def load_tables() -> dict[str, Table]:
    return runpy.run_path(str(EXPERIMENTS / "tables.py"))["tables"]


def load_table(source: Table | str | Path) -> Table:
    """One of ours by its name, or the `table` of a Python file."""
    if isinstance(source, Table):
        return source
    if Path(source).suffix == ".py":
        return _read_table(Path(source).expanduser())
    tables = load_tables()
    if str(source) not in tables:
        hint = suggest(str(source), tables)
        raise UserError(f"There is no table '{source}'.{hint} Name a .py file, or one of: {', '.join(tables)}.")
    return tables[str(source)]


def _read_table(path: Path) -> Table:
    if not path.is_file():
        raise UserError(f"There is no table file {path}.")
    table = getattr(run_file(path), "table", None)
    if not (isinstance(table, Table) and table.rows):
        raise UserError(f'{path} must define `table`, as in `table = Table("Mine", [Row("planned", "fast")])`.')

    def located(row: Row) -> Row:
        beside = path.parent / row.source
        return dataclasses.replace(row, source=str(beside.absolute())) if beside.is_file() else row

    return dataclasses.replace(table, rows=list(map(located, table.rows)))
