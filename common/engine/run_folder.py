"""A run's folder: choosing one without ever overwriting another, and what is written there."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from common.errors import UserError
from common.experiment import RUNTIME_SETTINGS, Experiment
from common.files import write_atomically, write_json
from common.settings import as_word, from_primitives, to_primitives

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a run was asked to do; `config.json`."""

    experiment: Experiment
    name: str
    demo: bool = False
    weights: str = ""


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def latest(cls, wanted: Path, changes: dict[str, Any], own: Experiment | None) -> "RunFolder":
        """Among `wanted` and its numbered neighbours, the latest of those that best fit the given settings."""
        pattern = re.compile(re.escape(wanted.name) + r"(-\d+)?")
        runs = [path for path in wanted.parent.glob("*/config.json") if pattern.fullmatch(path.parent.name)]
        if not runs:
            raise UserError(f"There is no run to resume at {wanted}. Name its folder with --out.")

        def fit(config: Path) -> tuple[bool, int, float]:
            stored = vars(cls(config.parent).read_plan(own).experiment)
            same = [key for key, value in changes.items() if stored.get(key) == value]
            return "data" in same, len(same), config.stat().st_mtime

        return cls(max(runs, key=fit).parent)

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def last(self) -> Path:
        return self.path / "last.pt"

    @property
    def best(self) -> Path:
        return self.path / "best.pt"

    @property
    def report(self) -> Path:
        """Written last, so it also marks the run as finished."""
        return self.path / "report.html"

    @property
    def demo_data(self) -> Path:
        return self.path / "demo-data"

    def write_plan(self, plan: Plan) -> None:
        about = {"format_version": FORMAT_VERSION, "name": plan.name, "demo": plan.demo, "weights": plan.weights}
        write_json(self.config, about | to_primitives(plan.experiment))

    def read_plan(self, own: Experiment | None = None) -> Plan:
        try:
            stored = json.loads(self.config.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{self.path} is from a later release: upgrade defectdet to open it.")
            return Plan(from_primitives(stored, own), stored["name"], stored["demo"], stored["weights"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.path} is not a run folder: its config.json is missing or damaged.") from error

    def write_history(self, history: list[dict[str, Any]]) -> None:
        """Written whole each epoch, so that a resumed run can neither repeat nor lose a line."""
        write_atomically(self.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in history))

    def read_history(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def resumed_plan(plan: Plan, changes: dict[str, Any]) -> Plan:
    """A resumed run keeps its settings, but for where and how long it runs, and where its data now lies."""
    free = (*RUNTIME_SETTINGS, "epochs", *(() if plan.demo else ("data", "backgrounds")))
    for key, value in changes.items():
        if key not in free and value != getattr(plan.experiment, key):
            raise UserError(
                f"This run has {key}={as_word(getattr(plan.experiment, key))}, which cannot change on resuming. "
                "Start a new run from its checkpoint with --weights."
            )
    return dataclasses.replace(plan, experiment=dataclasses.replace(plan.experiment, **changes))
