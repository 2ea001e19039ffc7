"""What a run says: its banner, a line an epoch, and its result."""

from collections import Counter

import numpy as np

from common import ranks
from common.data.cache import disk_folder
from common.data.records import Dataset, Record
from common.data.source import ImageSource
from common.data.survey import Survey
from common.detector import Detector
from common.experiment import Experiment
from common.runtime import Runtime
from common.store.blueprint import Blueprint
from common.store.checkpoint import Checkpoint
from common.store.protocols import Trial, departures, papers_row
from common.training import parallel
from common.training.inputs import TrainingData
from common.training.request import Request
from common.training.run import Line, Run
from common.values import as_word

SPELT_OUT = ("size mismatch", "class absent", "splits cut anew", "classes from", "own class list")  # kinds of note
SHRUNK_SHARE = 0.25  # of a class, above which shrinking is worth a warning


def banner(request: Request, data: TrainingData, runtime: Runtime) -> str:
    experiment = request.experiment
    dataset = data.dataset
    split = experiment.validate_on
    lines = []
    if request.demo:
        lines.append("DEMO: synthetic defects, small images and a short schedule. Train on your own with --data PATH.")
    cut = " (cut from the training images)" if split in dataset.cut else ""
    counts = f"{len(data.training)} train and {len(data.validation)} {split} images{cut}"
    if experiment.is_final_of_folds:
        counts = f"{len(data.training)} images of train and val"
    if "test" in dataset.cut and split != "test":
        counts += f"; {len(dataset.split('test'))} more are held out as test"
    lines.append(f"Data:    {dataset.root} ({dataset.layout}): {counts}")
    lines.append(f"Classes: {', '.join(dataset.classes)}")
    notes = Counter(problem.kind for problem in dataset.problems)
    if notes:
        lines.append(f"Notes:   {', '.join(f'{kind} ({count})' for kind, count in notes.items())}; see check_data")
        lines += [f"         {problem}" for problem in dataset.problems if problem.kind.startswith(SPELT_OUT)][:4]
    if experiment.is_final_of_folds:
        lines.append(
            f"Folds:   {experiment.folds + 1} runs. The first, the final model, trains on val too, so its epochs' "
            "scores flatter it. The others each leave a fold out, and give its real scores and its thresholds."
        )
    elif data.leaked.any():
        lines.append(
            f"Leak:    {data.leaked.sum()} of the {len(data.validation)} {split} images have a near-duplicate in "
            "training. Scores marked `unseen` leave them out."
        )
    size = "{}×{}".format(*experiment.size)
    if experiment.sample_size != experiment.size:
        size += " in crops of {}×{}".format(*experiment.sample_size)
    epochs = "1 epoch" if experiment.epochs == 1 else f"{experiment.epochs} epochs"
    lines.append(f"Recipe:  {request.name}, {size}, batch {experiment.batch_size}, {epochs}")
    lines += [] if request.demo else protocol_lines(request, dataset)
    lines += plan_lines(experiment, request.plan)
    lines.append(f"Device:  {runtime}{_shares(experiment)}")
    return "\n".join(lines)


def protocol_lines(request: Request, dataset: Dataset) -> list[str]:
    """For an experiment that is a row of a paper's table."""
    found = papers_row(request.name, dataset.layout)
    if found is None:
        return []
    trial = Trial(Blueprint.of_experiment(request.experiment).settings, request.weights, len(dataset.split("train")))
    table, row = found
    differing = "; ".join(departures(trial, table, row))
    verdict = f"departs from its protocol: {differing}" if differing else "follows its protocol"
    return [f"Paper:   {table.title}", f"         This run {verdict}."]


def plan_lines(experiment: Experiment, plan: dict[str, str]) -> list[str]:
    """Each as it would be typed, to make it easy to override."""
    words = {name: f"{name}={as_word(getattr(experiment, name))}" for name in plan}
    heads = ["Plan:", *[""] * len(plan)]
    return [f"{head:<9}{words[name]:<20}  {reason}" for head, (name, reason) in zip(heads, plan.items())]


def shrunk_too_far(experiment: Experiment, records: list[Record], classes: list[str]) -> str | None:
    cell = experiment.finest_cell
    shares = Survey(records, classes, experiment).shrunk_below(cell, experiment.size)
    name = max(shares, key=lambda name: shares[name])
    if shares[name] <= SHRUNK_SHARE:
        return None
    return (
        f"image_size={as_word(experiment.image_size)} shrinks {shares[name]:.0%} of the {name} boxes below {cell} px, "
        "the model's finest cell, so it will miss most of those. Use image_size=auto tile=auto crop=auto."
    )


def cache_note(source: ImageSource) -> str | None:
    """Only if the decoded images do not fit in memory."""
    cache = source.cache
    notes = []
    if cache.disk:
        gigabytes = len(cache.disk.bytes) / 2**30
        notes.append(f"{gigabytes:.1f} GB of decoded images lie in a temporary file in {disk_folder()}.")
    if len(cache) < len(source):
        notes.append(
            f"Only {100 * len(cache) // len(source)}% of the images fit, and the rest are decoded at each use, which "
            "is slow. Raise cache_gb or workers, or on Linux set TMPDIR to a larger disk."
        )
    return f"Cache:   {' '.join(notes)}" if notes else None


def other_architecture(start: Checkpoint, experiment: Experiment) -> str | None:
    """Why parts of the model may start afresh."""
    ours = Blueprint.of_model(experiment).settings
    theirs = start.description.model.settings if start.description.model else {}
    words = [f"{key}={as_word(value)}" for key, value in theirs.items() if ours.get(key, value) != value]
    return f"         That model was built with {' '.join(words)}." if words else None


def frozen_summary(model: Detector) -> str | None:
    frozen = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    total = sum(parameter.numel() for parameter in model.parameters())
    return f"Frozen:  {frozen:,} of {total:,} parameters, with their BatchNorm statistics" if frozen else None


def too_few_candidates(model: Detector, source: ImageSource) -> str | None:
    most = int(np.diff(source.row_starts).max())
    if model.max_boxes is None or most <= model.max_boxes:
        return None
    return f"Crowded: an image has {most} boxes, but the model can find only {model.max_boxes}. Tile, or add `queries`."


def epoch_summary(line: Line, epochs: int, is_best: bool) -> str:
    losses = {name.removeprefix("loss/"): value for name, value in line.items() if name.startswith("loss/")}
    parts = [f"epoch {line['epoch']:>{len(str(epochs))}}/{epochs}"]
    parts += [f"{name} {value:.3f}" for name, value in losses.items()]
    parts.append(f"mAP50 {100 * line['map50']:4.1f}  mAP50:95 {100 * line['map']:4.1f}")
    if line.get("unseen_map50") is not None:
        parts.append(f"(unseen {100 * line['unseen_map50']:.1f} / {100 * line['unseen_map']:.1f})")
    parts.append(f"{line['images_per_s']:.0f} images/s")
    if line["skipped_steps"]:
        parts.append(f"skipped {line['skipped_steps']} non-finite steps")
    if is_best:
        parts.append("best")
    return "  ".join(parts)


def result(run: Run, experiment: Experiment) -> str:
    best = run.metrics
    lines = []
    if len(run.history) < experiment.epochs:
        lines.append(f"Stopped: no better epoch within patience={experiment.patience}.")
    scores = f"{100 * best['map50']:.1f} mAP50 and {100 * best['map']:.1f} mAP50:95"
    if experiment.is_final_of_folds:
        lines.append(f"Final:   {run.best}: {scores} out of fold")
    else:
        lines.append(f"Best:    {run.best}, from epoch {best['epoch']}: {scores} on {experiment.validate_on}")
    if best["map50"] < 0.1:
        lines.append(
            "         It finds next to nothing yet. Train for longer, on more images, or at a larger image_size."
        )
    return "\n".join(lines)


def _shares(experiment: Experiment) -> str:
    if ranks.world_size() == 1:
        return ""
    synchronised = parallel.synchronises(experiment.sync_batchnorm, experiment.batch_size)
    share = experiment.batch_size // ranks.world_size()
    return f"; each rank takes {share} of a batch, with BatchNorm over {'all ranks' if synchronised else 'its own'}"
