"""A run's folder, and what is written there."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.files import DEMO_DATA, write_atomically, write_json
from common.overrides import extract
from common.settings import DataSettings
from common.store.blueprint import Blueprint
from common.store.checkpoint import load_checkpoint
from common.store.versions import FORMAT_VERSION, upgrade
from common.values import AUTO

Line = dict[str, Any]  # an epoch's metrics


@dataclass(frozen=True)
class Config:
    """`config.json`: what a run was asked to do, and where it ran."""

    recipe: Blueprint
    name: str
    demo: bool
    weights: str  # that it started from
    overridden: dict[str, Any] | None  # the experiment's own values, where the run's differ; None if not known
    plan: dict[str, str]  # the settings that were worked out from the data, each with its reason
    launches: list[dict[str, Any]]  # the first, and one for each resuming

    @property
    def as_asked(self) -> dict[str, Any]:
        """The settings before they were planned."""
        return self.recipe.settings | dict.fromkeys(self.plan, AUTO)


@dataclass(frozen=True)
class Run:
    folder: Path

    @classmethod
    def latest(cls, wanted: Path, settings: dict[str, Any]) -> "Run":
        """Among `wanted` and its numbered neighbours, the latest of those that best fit the given settings."""
        pattern = re.compile(re.escape(wanted.name) + r"(-\d+)?")
        runs = [cls(path.parent) for path in wanted.parent.glob("*/config.json") if pattern.fullmatch(path.parent.name)]
        if not runs:
            raise UserError(f"There is no run to resume at {wanted}. Name its folder with --out.")

        def fit(run: Run) -> tuple[bool, int, float]:
            stored = run.config.recipe.settings
            same = [key for key, value in settings.items() if stored.get(key) == value]
            return "data" in same, len(same), run.config_file.stat().st_mtime

        return max(runs, key=fit)

    @property
    def best(self) -> Path:
        return self.folder / "best.pt"

    @property
    def last(self) -> Path:
        return self.folder / "last.pt"

    @property
    def report(self) -> Path:
        """Written last of all."""
        return self.folder / "report.html"

    @property
    def demo_data(self) -> Path:
        return self.folder / DEMO_DATA

    @property
    def config_file(self) -> Path:
        return self.folder / "config.json"

    @property
    def history(self) -> list[Line]:
        """A line of metrics for each finished epoch."""
        path = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    @property
    def metrics(self) -> Line:
        """Those of best.pt."""
        return load_checkpoint(self.best).metrics

    @property
    def finished(self) -> bool:
        settings = self.config.recipe.settings
        awaits_folds = self.data.is_final_of_folds and not self.report.exists()
        return is_finished(self.history, settings["epochs"], settings["patience"]) and not awaits_folds

    @property
    def data(self) -> DataSettings:
        return extract(DataSettings, self.config.recipe.settings)

    @property
    def config(self) -> Config:
        try:
            stored = upgrade(json.loads(self.config_file.read_bytes()), "config", self.folder)
            about = {key: stored[key] for key in ("name", "demo", "weights", "overridden", "plan", "launches")}
            return Config(Blueprint.from_stored(stored), **about)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.folder} is not a run folder: its config.json is missing or damaged.") from error

    def write_config(self, config: Config) -> None:
        about = {"format_version": FORMAT_VERSION, "name": config.name, "demo": config.demo, "weights": config.weights}
        record = {"overridden": config.overridden, "plan": config.plan, "launches": config.launches}
        write_json(self.config_file, about | config.recipe.to_stored() | record)

    def write_history(self, history: list[Line]) -> None:
        """Written whole each epoch, so that a resumed run can neither repeat nor lose a line."""
        write_atomically(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in history))


def fitness(line: Line) -> float:
    """What best.pt is best at."""
    return line["map50"] + line["map"]


def is_finished(history: list[Line], epochs: int, patience: int) -> bool:
    since_best = len(history) - max(history, key=fitness)["epoch"] if history else 0
    return len(history) >= epochs or 0 < patience <= since_best
