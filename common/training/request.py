"""From what the user asked for to what will run: a new run, or one that goes on with its own settings."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from common import ranks
from common.data.folds import Cut
from common.errors import UserError
from common.experiment import Experiment
from common.files import is_free, refuse_if_taken, require_path
from common.inference.opening import Data, as_list
from common.inference.out_of_fold import fold_folder
from common.overrides import read_changes, values_of
from common.settings import RuntimeSettings, Wishes, names_of
from common.store.blueprint import Blueprint, file_of
from common.store.checkpoint import load_checkpoint
from common.store.experiment_files import find_file, load_experiment
from common.training.run import Config, Run
from common.values import AUTO, as_word, to_primitive

PATH_SETTINGS = ("data", "more_data", "backgrounds")
FREE_ON_RESUMING = (*names_of(RuntimeSettings), "epochs", "patience")


@dataclasses.dataclass(frozen=True)
class Request:
    experiment: Experiment
    name: str
    demo: bool
    weights: str
    as_written: dict[str, Any] | None  # the experiment's settings before any override, as primitives
    file: Path | None  # that defines it
    out: Path | None
    resumed: Run | None = None
    plan: dict[str, str] = dataclasses.field(default_factory=dict)  # why each setting that was `auto` has its value
    cut: Cut | None = None  # that a fold shares with its final model

    @property
    def default_folder(self) -> Path:
        return _default_folder(self.name, self.demo)

    def with_settings(self, **settings: Any) -> "Request":
        return dataclasses.replace(self, experiment=dataclasses.replace(self.experiment, **settings))

    def config(self, launches: list[dict[str, Any]]) -> Config:
        recipe = Blueprint.of_experiment(self.experiment)
        overridden = None
        if self.as_written is not None:
            overridden = {key: value for key, value in self.as_written.items() if value != recipe.settings[key]}
        return Config(recipe, self.name, self.demo, self.weights, overridden, self.plan, launches)


def make_request(
    source: Experiment | str | Path | None,
    changes: Mapping[str, Any],
    out: Path | None,
    weights: str | Path | None,
    resume: bool,
    name: str | None,
) -> Request:
    if source is None:
        if not (resume and out):
            raise UserError("Name an experiment with --exp, such as --exp experiments/ppfs_full.py or --exp ppfs.")
        return _resumed_request(Run(out), None, None, changes)
    if isinstance(source, Experiment):
        written = source
        file = None if Blueprint.of_experiment(source).family else file_of(type(source))
    else:
        written = load_experiment(source)
        file = find_file(source)
        name = name or Path(source).stem
    values = _with_absolute_paths(read_changes(written, changes))
    demo = not values.get("data", written.data)
    default_name = name or type(written).__name__.removesuffix("Experiment").lower()

    # A job that was killed before it wrote anything has nothing to resume, and simply starts.
    if resume and not (out and is_free(out)):
        run = Run(out) if out else Run.latest(_default_folder(default_name, demo), to_primitive(values))
        if name and name != run.config.name:
            raise UserError(f"{run.folder} is a run of {run.config.name}, not of {name}. Leave --exp out to resume it.")
        return _resumed_request(run, written, file, values)

    refuse_if_taken(out, "Add --resume to go on with it, or choose another --out.")
    paths = {key: getattr(written, key) for key in PATH_SETTINGS if getattr(written, key) and key not in values}
    experiment = dataclasses.replace(written, **(written.demo if demo else {}) | _with_absolute_paths(paths) | values)
    if experiment.minutes is not None and AUTO not in (experiment.epochs, experiment.epoch_steps):
        raise UserError("minutes= has nothing to set, since `epochs` is given: add epochs=auto epoch_steps=auto.")
    start = str(require_path(weights, "checkpoint")) if weights else ""
    return Request(experiment, default_name, demo, start, to_primitive(values_of(written)), file, out)


def data_settings(data: Data) -> dict[str, Any]:
    sources = as_list(data)
    if len(sources) > 1:
        return {"data": sources[0], "more_data": tuple(sources[1:])}
    return {"data": sources[0]} if sources else {}


def fold_requests(final: Request, run: Run) -> Iterator[Request]:
    """With `folds=N`, the runs that check the final model. They keep its plan, so that their thresholds suit it."""
    if not final.experiment.is_final_of_folds:
        return
    ranks.wait_for_all()  # until the first rank has written it
    cut = load_checkpoint(run.last).cut
    for number in range(1, final.experiment.folds + 1):
        fold = Run(fold_folder(run.folder, number))
        resumed = None if is_free(fold.folder) else fold
        request = final.with_settings(held_out_fold=number, data=final.experiment.data or str(run.demo_data.absolute()))
        request = request.with_settings(**values_of(Wishes()))  # a wish is met on all the folds together
        yield dataclasses.replace(request, demo=False, out=fold.folder, resumed=resumed, cut=cut)


def _resumed_request(run: Run, written: Experiment | None, file: Path | None, changes: Mapping[str, Any]) -> Request:
    """A resumed run keeps its settings, but for where and how long it runs, and where its data now lies."""
    config = run.config
    stored = config.recipe.experiment(written)
    as_written = None if config.overridden is None else config.recipe.settings | config.overridden
    given = read_changes(stored, changes)
    edits = {}
    if written is not None:
        if type(written) is not type(stored):
            raise UserError(f"{run.folder} is a run of {type(stored).__name__}, not of {type(written).__name__}.")
        edits = _edits(written, as_written, config, given)
        as_written = to_primitive(values_of(written))

    values = _with_absolute_paths(edits | given)
    values = {key: value for key, value in values.items() if not (key in stored.plannable and value == AUTO)}
    free = FREE_ON_RESUMING if config.demo else (*FREE_ON_RESUMING, *PATH_SETTINGS)
    for key, value in values.items():
        if key not in free and to_primitive(value) != to_primitive(getattr(stored, key)):
            cause = f" The experiment now says {as_word(value)}." if key in edits else ""
            raise UserError(
                f"This run has {key}={as_word(getattr(stored, key))}, which cannot change on resuming.{cause} "
                "Put it back, or start a new run from its checkpoint with --weights."
            )
    experiment = dataclasses.replace(stored, **values)
    if experiment.epochs != AUTO and experiment.epochs < len(run.history):
        raise UserError(f"{run.folder} has already finished {len(run.history)} epochs.")
    return Request(experiment, config.name, config.demo, config.weights, as_written, file, run.folder, run, config.plan)


def _edits(written: Experiment, before: dict[str, Any] | None, config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that have been changed in the experiment since the run began, and that nothing overrides."""
    masked = {*given, *(written.demo if config.demo else ())}
    current = {key: value for key, value in values_of(written).items() if key not in masked}
    known = config.recipe.settings if before is None else before
    differing = {key: value for key, value in current.items() if to_primitive(value) != known.get(key, value)}
    if before is not None:
        return differing
    # Format 1 did not record overrides, so an edit cannot be told from one.
    kept = [f"{key}={as_word(known[key])}" for key in differing if key not in (*PATH_SETTINGS, "bit_depth")]
    if kept:
        warnings.warn(f"The run keeps its own {' '.join(kept)}, where its experiment says otherwise.", stacklevel=1)
    return {}


def _with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    def absolute(path: Any) -> Any:
        return tuple(map(absolute, path)) if isinstance(path, tuple | list) else str(require_path(path, "data set"))

    paths = {key: value for key, value in values.items() if key == "data" or (key in PATH_SETTINGS and value)}
    return values | {key: absolute(value) for key, value in paths.items()}


def _default_folder(name: str, demo: bool) -> Path:
    return Path("runs", f"{name}-demo" if demo else name)
