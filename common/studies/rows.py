"""Which runs and results files form a row, and which row of a table that is."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.data.records import class_key
from common.errors import UserError
from common.store.protocols import NOT_OF_THE_RECIPE, Trial, departures
from common.store.tables import Row, Table
from common.studies.comparison import Entry
from common.training.run import Config, Run
from common.values import as_word

SEED_SUFFIX = re.compile(r"[-_. ]seed[-_]?\d+$")


def recipe(config: Config) -> dict[str, Any]:
    """What must be equal in runs that form a row. Code counts too: two files of one name may hold different ideas."""
    settings = {key: value for key, value in config.recipe.settings.items() if key not in NOT_OF_THE_RECIPE}
    code = config.recipe.source.get("digest", "")[:6]
    settings["more_data"] = [Path(source).name for source in config.recipe.settings["more_data"]]
    return settings | {"weights": Path(config.weights).name, "class": config.recipe.class_name, "code": code}


def require_finished(runs: Sequence[Run]) -> None:
    for run in runs:
        if not run.finished:
            raise UserError(f"{run.folder} has not finished: resume it, or leave it out.")


def group_runs(runs: Sequence[Run], table: Table | None) -> list[list[Run]]:
    """Those that differ only in their seed or fold."""
    require_finished(runs)
    groups: dict[str, dict[tuple[int, int], Run]] = {}
    for run in runs:
        config = run.config
        by_seed = groups.setdefault(repr((config.name, _row_of(run, table), sorted(recipe(config).items()))), {})
        seed = config.recipe.settings["seed"], run.data.held_out_fold
        if seed in by_seed:
            raise UserError(f"{run.folder} repeats the settings and the seed of {by_seed[seed].folder}: leave one out.")
        by_seed[seed] = run
    return [list(by_seed.values()) for by_seed in groups.values()]


def group_files(paths: Sequence[Path]) -> list[list[Path]]:
    """Those of one folder that are named alike but for a seed, as in `tood-seed1.json`."""
    groups = defaultdict(list)
    for path in paths:
        groups[path.parent, SEED_SUFFIX.sub("-seed", path.stem)].append(path)
    return list(groups.values())


def entry_for_file(path: Path, table: Table | None) -> Entry:
    name = SEED_SUFFIX.sub("", path.stem)
    for row in table.rows if table else ():
        if class_key(name).replace(" ", "") == class_key(row.label).replace(" ", ""):
            return Entry(row.label, paper=row.paper, note=row.note)
    return Entry(name)


def entries_for_runs(runs: list[Run], table: Table | None, training_images: int | None) -> list[Entry]:
    """One for each, without scores as yet. It is labelled as its row of the table, or else by its experiment."""
    entries = [_entry_for_run(run, table, training_images) for run in runs]
    configs = [run.config for run in runs]
    labels = [entry.label for entry in entries]
    for entry, config, label in zip(entries, configs, labels):
        namesakes = [recipe(other) for other, other_label in zip(configs, labels) if other_label == label]
        settings = recipe(config)
        differing = [key for key in settings if any(other.get(key) != settings[key] for other in namesakes)]
        entry.label = " ".join([label, *(f"{key}={as_word(settings[key])}" for key in differing)])
    return entries


def _entry_for_run(run: Run, table: Table | None, training_images: int | None) -> Entry:
    config = run.config
    given = {key: value for key, value in recipe(config).items() if key not in config.plan}
    entry = Entry(config.name, settings=given, start=Trial(config.recipe.settings, config.weights).start)
    row = _row_of(run, table)
    if table and row:
        entry.label, entry.paper, entry.note = row.label, row.paper, row.note
        entry.departures = departures(_as_asked(config, training_images), table, row)
    elif table:
        entry.departures = ["not a row of this table"]
    return entry


def _row_of(run: Run, table: Table | None) -> Row | None:
    """That in whose folder `reproduce` put it, or else the nearest with its experiment."""
    if table is None:
        return None
    config = run.config
    rows = [row for row in table.rows if row.is_of(config.name)]
    for row in rows:
        if f"/{row.folder(config.recipe.settings['seed'])}/" in f"{run.folder.as_posix()}/":
            return row
    return min(rows, key=lambda row: len(departures(_as_asked(config), table, row)), default=None)


def _as_asked(config: Config, training_images: int | None = None) -> Trial:
    return Trial(config.as_asked, config.weights, training_images)


def rows_left(table: Table | None, entries: list[Entry]) -> list[Entry]:
    """Those with the paper's figures, which nothing here fills."""
    filled = [entry.paper for entry in entries]
    left = [row for row in (table.rows if table else ()) if row.paper and row.paper not in filled]
    return [Entry(row.label, paper=row.paper, note=row.note) for row in left]


def departure_notes(table: Table, entries: list[Entry]) -> list[str]:
    """What all the trained rows share, and then each one's own."""
    trained = [entry for entry in entries if entry.start]
    if not trained:
        return []
    shared = [item for item in trained[0].departures if all(item in entry.departures for entry in trained)]
    labels_by_rest = defaultdict(list)
    for entry in trained:
        labels_by_rest["; ".join(item for item in entry.departures if item not in shared)].append(entry.label)
    basis = "the paper's protocol" if table.protocol else "the table as written"
    notes = [f"Departs from {basis}: {'; '.join(shared)}."] if shared else []
    notes += [f"{', '.join(labels)} only: {rest}." for rest, labels in labels_by_rest.items() if rest]
    if notes and not shared:
        notes.insert(0, f"Some rows depart from {basis}.")
    if table.protocol:
        notes = [*(notes or ["Follows the paper's protocol."]), table.protocol.unknown]
    return notes
