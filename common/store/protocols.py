"""Where a run departs from its row of a table, and from the protocol of the paper behind it."""

from pathlib import Path
from typing import Any, NamedTuple

from common.settings import RuntimeSettings, Wishes, names_of
from common.store.blueprint import Blueprint
from common.store.tables import Protocol, Row, Table, load_tables
from common.values import as_word

NOT_OF_THE_RECIPE = (*names_of(RuntimeSettings, Wishes), "seed", "held_out_fold", "data", "more_data", "bit_depth")
RANDOM = "random weights"


class Trial(NamedTuple):
    """How a model is, or was, trained."""

    settings: dict[str, Any]  # as primitives
    weights: str  # that it starts from
    training_images: int | None = None  # without the backgrounds; None until the data has been read

    @property
    def start(self) -> str:
        if self.weights:
            return Path(self.weights).name
        pretrained = self.settings.get("pretrained", "")
        names_weights = "." in str(self.settings.get("backbone", ""))  # as timm's tags do
        return "a pretrained backbone" if pretrained != "none" and (pretrained or names_weights) else RANDOM


def departures(trial: Trial, table: Table, row: Row) -> list[str]:
    protocol = table.protocol
    wanted = Blueprint.of_experiment(row.experiment()).settings
    if protocol is None:
        return _changed_settings(trial, wanted, equivalents={})
    del wanted["backgrounds"]
    wanted.pop("pretrained", None)  # which shows in the start
    changed = _changed_settings(trial, wanted | protocol.settings, protocol.equivalents)
    return [*_other_start(trial, protocol, row), *_other_data(trial, protocol), *changed]


def papers_row(name: str, layout: str) -> tuple[Table, Row] | None:
    """The first that this experiment fills, preferably in a table on the data set that `layout` names."""
    papers = [(table, table.protocol) for table in load_tables().values() if table.protocol]
    tables = [table for table, protocol in papers if protocol.data in layout] + [table for table, _ in papers]
    return next(((table, row) for table in tables for row in table.rows if row.is_of(name) and row.paper), None)


def _changed_settings(trial: Trial, wanted: dict[str, Any], equivalents: dict[str, Any]) -> list[str]:
    changed = []
    for key, theirs in wanted.items():
        ours = trial.settings.get(key, theirs)
        if key not in NOT_OF_THE_RECIPE and ours not in (theirs, equivalents.get(key, theirs)):
            changed.append(f"{key}={as_word(ours)}, not {as_word(theirs) or 'empty'}")
    return changed


def _other_start(trial: Trial, protocol: Protocol, row: Row) -> list[str]:
    theirs = RANDOM
    if row.fine_tunes:
        theirs = "best.pt"  # of another run
    elif row.pretrained:
        theirs = protocol.weights
    return [] if trial.start == theirs else [f"from {trial.start}, not {theirs}"]


def _other_data(trial: Trial, protocol: Protocol) -> list[str]:
    found = []
    if trial.training_images not in (None, protocol.training_images):
        found.append(f"{trial.training_images:,} training images, not {protocol.data}'s {protocol.training_images:,}")
    ours = "background images of your own" if trial.settings["backgrounds"] else "no background images"
    if protocol.backgrounds or trial.settings["backgrounds"]:
        found.append(f"{ours}, where the paper has {protocol.backgrounds:,}")
    return found
