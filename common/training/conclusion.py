"""The end of a run: scoring best.pt on the split that chose it, or out of fold, and writing the report."""

import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from common import ranks
from common.experiment import Experiment
from common.inference.evaluation import Evaluation, Scorer, calibrated, warn_of_missed_recall
from common.inference.loading import AWAITS_FOLDS
from common.inference.opening import Split
from common.inference.out_of_fold import fold_folder, pooled
from common.inference.predictor import Predictor
from common.reports.label_errors import write_label_errors
from common.reports.page import write_report
from common.reports.summary import verdict_lines
from common.runtime import Runtime
from common.store.checkpoint import load_checkpoint
from common.text import table
from common.training import messages
from common.training.forgetting import change_rows, compare_with_start
from common.training.inputs import TrainingData
from common.training.request import Request
from common.training.run import Run


def conclude(run: Run, request: Request, data: TrainingData, runtime: Runtime, say: Callable[[str], None]) -> None:
    experiment = request.experiment
    share = experiment.batch_size // ranks.world_size()
    machine = {"device": str(runtime.device), "precision": runtime.precision, "cuda_graphs": False, "batch_size": share}
    has_a_wish = experiment.max_false_rejects is not None or experiment.min_caught is not None
    if has_a_wish:
        machine["precision"] = "fp32"  # in which `predict` settles the close calls that a wish hangs on
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", AWAITS_FOLDS)
        predictor = Predictor.load(run.best, experiment, **machine)
    if experiment.is_final_of_folds:
        evaluation = _calibrate_out_of_fold(run, predictor, data, experiment, machine)
        history = Run(fold_folder(run.folder, 1)).history
        notes = ["The training curves are the first fold's."]
    else:
        split = Split(data.dataset, data.twins, experiment.validate_on, data.leaked)
        scorer = Scorer(predictor, split, experiment.wishes)
        if has_a_wish:
            scorer.choose_thresholds(experiment.validate_on)
            calibrated(load_checkpoint(run.best), predictor.thresholds, experiment.wishes).save(run.best)
        evaluation = scorer.evaluation()
        history = run.history
        notes = ["This split also chose the checkpoint, so all the scores on this page are optimistic."]
    if request.demo:
        notes.insert(0, "DEMO: synthetic defects and a short schedule. These scores say nothing about real data.")
    say(messages.result(run, experiment))
    say("Verdict: " + "\n       ".join(verdict_lines(evaluation.metrics, evaluation.wishes)))
    warn_of_missed_recall(evaluation)

    tables = {}
    changes = compare_with_start(Path(request.weights), predictor, data, experiment, machine) if request.weights else []
    if changes:
        tables["Before and after fine-tuning"] = change_rows(changes)
        say(table(change_rows(changes)))
    if experiment.is_final_of_folds:
        say(f"Labels:  {write_label_errors(run.folder, evaluation)}")
    settings = run.config.recipe.settings
    plots = run.folder / "plots"
    write_report(run.report, run.folder.name, evaluation, run.best, notes, history, settings, plots, tables)
    say(f"Report:  {run.report}")


def _calibrate_out_of_fold(
    run: Run, predictor: Predictor, data: TrainingData, experiment: Experiment, machine: dict[str, Any]
) -> Evaluation:
    """The final model's checkpoints get their thresholds, and best.pt its scores, from the folds."""
    dataset = pooled(data.dataset)
    split = Split(dataset, data.twins, "val", np.ones(len(dataset.split("val")), bool), val_is_out_of_fold=True)
    scorer = Scorer(predictor, split, experiment.wishes)
    scorer.take_out_of_fold(run.best, experiment, machine)
    scorer.choose_thresholds()
    evaluation = scorer.evaluation()
    for path in (run.last, run.best):
        checkpoint = calibrated(load_checkpoint(path), predictor.thresholds, experiment.wishes)
        scores = {name: value for name, value in evaluation.metrics.items() if name in (*checkpoint.metrics, "folds")}
        dataclasses.replace(checkpoint, metrics=checkpoint.metrics | scores).save(path)
    return evaluation
