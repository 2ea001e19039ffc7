"""`train`: everything round the loop, from reading the data and taking a folder to writing the report."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from common import ranks
from common.data.cache import cache_room
from common.data.duplicates.search import Search
from common.data.loader import share_of
from common.data.synthetic import write_synthetic
from common.detector import BoxCensus, Detector
from common.errors import UserError
from common.experiment import Experiment
from common.files import hold, new_folder
from common.inference.opening import Data
from common.runtime import Runtime
from common.settings import is_open
from common.store.checkpoint import Checkpoint, load_checkpoint
from common.store.transfer import Transfer
from common.training import messages
from common.training.conclusion import conclude
from common.training.inputs import TrainingData, batch_size_behind, build_batches
from common.training.logbook import Logbook
from common.training.loop import fit
from common.training.planner import Planner
from common.training.provenance import record_launch
from common.training.request import Request, data_settings, fold_requests, make_request
from common.training.run import Run
from common.training.schedule import Schedule
from common.training.step import Learner

DEMO_IMAGES = {"train": 480, "val": 96}
ORPHANS_LAST = 8.0  # seconds for which the loader workers of a killed run may still hold its folder


def train(
    experiment: Experiment | str | Path | None = None,
    data: Data = None,
    *,
    out: str | Path | None = None,
    weights: str | Path | None = None,
    resume: bool = False,
    name: str | None = None,
    verbose: bool = True,
    overrides: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Run:
    """Train an experiment, given as itself, its file or its name. With no data set, the run is a demo.

    `settings` override the experiment's, as do `overrides`, whose names may be those of this function's arguments.
    """
    changes = {**(overrides or {}), **settings} | data_settings(data)
    request = make_request(experiment, changes, Path(out) if out else None, weights, resume, name)
    runtime = Runtime.choose(request.experiment, trains=True)
    with ranks.join(runtime.device), contextlib.ExitStack() as held:
        launch = Launch(request, runtime, held, verbose and ranks.leads())
        run, training_data = launch.train()
        for fold in fold_requests(launch.request, run):
            launch.say(f"Fold {fold.experiment.held_out_fold} of {fold.experiment.folds}")
            Launch(fold, runtime, held, launch.verbose, is_a_fold=True, search=training_data.twins.search).train()
        if ranks.leads():
            conclude(run, launch.request, training_data, runtime, launch.say)
        ranks.wait_for_all()  # so that the run is whole on every rank
    return run


@dataclasses.dataclass
class Launch:
    request: Request
    runtime: Runtime
    held: contextlib.ExitStack  # keeps other processes out of the run's folder
    verbose: bool
    is_a_fold: bool = False  # of a run that has already said what they share
    search: Search | None = None  # for duplicates, if that run has made it

    def train(self) -> tuple[Run, TrainingData]:
        if not (self.request.resumed or is_open(self.request.experiment, "batch_size")):
            share_of(self.request.experiment.batch_size, ranks.world_size())  # refuses an unequal one at once
        run = self._take_folder() if self.request.resumed or self.request.demo else None
        last = _last_checkpoint(run) if run else None
        start = load_checkpoint(self.request.weights) if self.request.weights and not last else None
        data = self._read_data(run, earlier=last or start)
        if last:
            self._restore_batch_size(last, data)
        elif not self.request.plan:
            self._plan(data, start)
        experiment = self.request.experiment
        if ranks.leads() and not self.is_a_fold:
            self._announce(data)

        room = cache_room(experiment.cache_gb, self.runtime.workers(experiment.workers))
        batches = build_batches(data.training, data.dataset.classes, experiment, room)
        torch.manual_seed(experiment.seed)  # the same weights on every rank
        model = experiment.build_model(len(data.dataset.classes))
        if not last:
            self._initialise(model, start, data.dataset.classes, batches.source.census())
        learner = Learner(model, experiment, Schedule(experiment, batches.per_epoch), self.runtime)
        self.say(messages.frozen_summary(model))
        self.say(messages.too_few_candidates(model, batches.source))
        self.say(messages.cache_note(batches.source))

        run = run or self._take_folder()  # only now, so that a mistake above leaves nothing behind
        logbook = Logbook(run, experiment, learner, data, self.verbose)
        if last:
            logbook.resume_from(last)
        del last, start
        self._record(run, data, first_epoch=len(logbook.history) + 1)
        self.say(f"Run:     {run.folder}{' (resumed)' if self.request.resumed else ''}")
        with logbook:
            fit(experiment, learner, batches, data, logbook)
        return run, data

    def _announce(self, data: TrainingData) -> None:
        self.say(messages.banner(self.request, data, self.runtime))
        warning = messages.shrunk_too_far(self.request.experiment, data.training, data.dataset.classes)
        if warning and "image_size" not in self.request.plan:  # the plan has given its reason
            warnings.warn(warning, stacklevel=1)

    def _take_folder(self) -> Run:
        ranks.wait_for_all()  # every rank has looked at the folder before one of them fills it
        run = self.request.resumed
        if ranks.leads() and run and not self.held.enter_context(hold(run.folder, ORPHANS_LAST)):
            raise UserError(f"Another process is training in {run.folder}. Stop it first, or let it finish.")
        if ranks.leads() and not run:
            run = Run(self.held.enter_context(new_folder(self.request.out, self.request.default_folder)))
            run.write_config(self.request.config(launches=[]))
        taken = ranks.gather(run)[0]
        assert taken is not None
        return taken

    def _read_data(self, run: Run | None, earlier: Checkpoint | None) -> TrainingData:
        """This also settles the bit depth."""
        experiment = self.request.experiment
        sources = [_demo_data(run)] if run and self.request.demo else experiment.sources
        search = self.search or (Search.kept_in(run.folder) if run else None)
        data = ranks.by_leader(lambda: TrainingData.read(sources, experiment, earlier, self.request.cut, search))
        self.request = self.request.with_settings(bit_depth=experiment.bit_depth or data.twins.bit_depth)
        return data

    def _plan(self, data: TrainingData, start: Checkpoint | None) -> None:
        request = self.request
        model = start.description.model if start else None
        planner = Planner(request.experiment, data.training, data.validation, data.dataset.classes, self.runtime.on_gpu)
        experiment, plan = planner.settle(offline=request.demo, start=model.settings if model else {})
        self.request = dataclasses.replace(request, experiment=experiment, plan=plan)

    def _restore_batch_size(self, last: Checkpoint, data: TrainingData) -> None:
        """A run of format 1 goes on with the batch that its ranks had between them."""
        if last.training.get("batches_an_epoch"):
            batch_size = batch_size_behind(last.training["batches_an_epoch"], data, self.request.experiment)
            self.request = self.request.with_settings(batch_size=batch_size)

    def _initialise(self, model: Detector, start: Checkpoint | None, classes: list[str], census: BoxCensus) -> None:
        transfer = Transfer(start, model, classes) if start else None
        if not (transfer and transfer.covers("backbone")):
            self.request.experiment.load_pretrained(model)
        self.request.experiment.initialise(model, census)
        if transfer:
            transfer.apply()
            self.say(f"Weights: {self.request.weights}. {transfer}")
            self.say(messages.other_architecture(transfer.source, self.request.experiment))

    def _record(self, run: Run, data: TrainingData, first_epoch: int) -> None:
        ranks.wait_for_all()
        if ranks.leads():
            earlier = run.config.launches
            launch = record_launch(self.request, run.folder, first_epoch, self.runtime, earlier)
            run.write_config(self.request.config([*earlier, launch]))
            data.twins.search.save(run.folder)

    def say(self, text: str | None) -> None:
        if text and self.verbose:
            print(text, flush=True)


def _last_checkpoint(run: Run) -> Checkpoint | None:
    """None only if the run has nothing to lose by starting from the beginning."""
    last = load_checkpoint(run.last) if run.last.exists() else None
    cure = f"Start a new run{f' from --weights {run.best}' if run.best.exists() else ''}, in another --out."
    if last is None and (run.best.exists() or run.history):
        raise UserError(f"{run.folder} has trained, but its last.pt is gone, so it cannot go on. {cure}")
    if last and (not last.training or len(last.training["history"]) < len(run.history)):
        raise UserError(
            f"{run.last} is not the run's latest checkpoint, and going on from it would lose epochs. {cure}"
        )
    return last


def _demo_data(run: Run) -> Path:
    if ranks.leads() and not (run.demo_data / "data.yaml").exists():
        write_synthetic(run.demo_data, DEMO_IMAGES)
    ranks.wait_for_all()
    return run.demo_data
