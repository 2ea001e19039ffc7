"""A run's progress as it is kept: checkpoints, metrics.jsonl, TensorBoard and a line on the terminal."""

import dataclasses
import math
import warnings

from torch.utils.tensorboard import SummaryWriter

from common import ranks
from common.errors import UserError
from common.experiment import Experiment
from common.overrides import extract, values_of
from common.scoring.matching import detections_needed
from common.scoring.operating import DEFAULT_THRESHOLD
from common.settings import Preprocessing
from common.store import format1
from common.store.blueprint import Blueprint
from common.store.checkpoint import Checkpoint
from common.store.description import Description
from common.training.inputs import TrainingData
from common.training.messages import epoch_summary
from common.training.run import Line, Run, fitness
from common.training.step import Learner


class Logbook:
    """Every rank keeps the history; only the first writes."""

    def __init__(self, run: Run, experiment: Experiment, learner: Learner, data: TrainingData, verbose: bool) -> None:
        self.run = run
        self.experiment = experiment
        self.learner = learner
        self.verbose = verbose
        self.recipe = Blueprint.of_experiment(experiment)
        self.cut = data.dataset.cut
        self.trained_on = data.trained_on
        self.fingerprint = data.fingerprint()
        self.description = Description(
            model=Blueprint.of_model(experiment),
            preprocessing=extract(Preprocessing, values_of(experiment)),
            nms_iou=learner.model.nms_iou if experiment.nms_iou is None else experiment.nms_iou,
            classes=data.dataset.classes,
            category_ids=data.dataset.category_ids,
            thresholds=[DEFAULT_THRESHOLD] * len(data.dataset.classes),
            max_detections=experiment.max_detections or detections_needed(data.training + data.validation),
            half_turn=experiment.half_turn,
        )
        self.history: list[Line] = []
        self.unvalidated: Line | None = None  # of an epoch that has been trained, but not yet scored
        self.best_fitness = -math.inf
        self.board: SummaryWriter | None = None

    @property
    def epochs_trained(self) -> int:
        return len(self.history) + (self.unvalidated is not None)

    def resume_from(self, last: Checkpoint) -> None:
        if last.training["data"] != self.fingerprint:
            raise UserError(f"The data changed since {self.run.last} was written. Start anew with --weights.")
        try:
            state = format1.finish_learner(last.training["learner"], self.learner.model, self.experiment.lr_factor)
            self.learner.load_state_dict(state, last.weights)
        except (RuntimeError, LookupError, ValueError) as error:
            raise UserError(
                f"{self.run.last} does not fit what the experiment now builds. Give --exp the copy in the run's "
                "code/ folder, or start anew with --weights."
            ) from error
        self.history = last.training["history"]
        self.unvalidated = last.training["unvalidated"]
        if ranks.leads() and self.run.best.exists():  # the file itself is what a later epoch has to beat
            self.best_fitness = fitness(self.run.metrics)
        elif ranks.leads() and self.history:
            warnings.warn(f"{self.run.best} is gone: it will hold the best of the epochs to come.", stacklevel=1)

    def __enter__(self) -> "Logbook":
        if ranks.leads():
            self.run.write_history(self.history)
            self.board = SummaryWriter(str(self.run.folder), purge_step=len(self.history) + 1)
        return self

    def __exit__(self, *_: object) -> None:
        if self.board:
            self.board.close()

    def save_unvalidated(self, line: Line) -> None:
        self.unvalidated = line
        if ranks.leads():
            self._save_last(self._checkpoint(line))

    def save_epoch(self, line: Line, thresholds: list[float]) -> None:
        self.history.append(line)
        self.unvalidated = None
        if not self.experiment.is_final_of_folds:  # whose thresholds come from the folds
            self.description = dataclasses.replace(self.description, thresholds=thresholds)
        if self.board is None:
            return
        if self.experiment.is_final_of_folds:
            self.run.report.unlink(missing_ok=True)  # of a run that is being extended: it says that the folds are done
        checkpoint = self._checkpoint(line)
        # A fold's images must not choose the model that they are to judge, so there the latest is kept.
        is_best = bool(self.experiment.folds) or fitness(line) > self.best_fitness
        if is_best:  # before last.pt: a kill between the two then only repeats the epoch
            checkpoint.save(self.run.best)
            self.best_fitness = fitness(line)
        self._save_last(checkpoint)
        self.run.write_history(self.history)
        for name, value in line.items():
            if name != "epoch" and value is not None:
                self.board.add_scalar(name, value, line["epoch"])
        self.board.flush()
        if self.verbose:
            print(epoch_summary(line, self.experiment.epochs, is_best and not self.experiment.folds), flush=True)

    def _checkpoint(self, line: Line) -> Checkpoint:
        weights = self.learner.average.model.state_dict()
        return Checkpoint(self.description, weights, self.recipe, self.cut, line, trained_on=self.trained_on)

    def _save_last(self, checkpoint: Checkpoint) -> None:
        training = {
            "learner": self.learner.state_dict(),
            "history": self.history,
            "unvalidated": self.unvalidated,
            "data": self.fingerprint,
        }
        dataclasses.replace(checkpoint, training=training).save(self.run.last)
