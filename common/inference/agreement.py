"""Whether an export can stand in for its checkpoint on real parts: its verdicts, and what 8 bits cost it."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from common.data.records import Record
from common.errors import UserError
from common.inference.detecting import make_room
from common.inference.evaluation import Scorer
from common.inference.opening import Data, Split, open_split, own_data
from common.inference.predictor import Prediction, Predictor
from common.settings import Wishes
from common.store.checkpoint import Checkpoint

MOST_MAP50_LOST = 0.005


class Agreement(NamedTuple):
    parts: int
    differences: list[str]  # a line for each part whose verdict differs


class Int8Scores(NamedTuple):
    """mAP50 on validation."""

    in_float: float
    in_int8: float  # the lower, if the rest of the network can run in two precisions


def open_validation(weights: Path, checkpoint: Checkpoint, data: Data) -> Split | None:
    """None if no `data` is named, and the run's own is not at hand."""
    if data:
        return open_split(data, checkpoint.data, checkpoint=checkpoint, run_folder=weights.parent)
    sources = own_data(weights, checkpoint)
    if not sources or not all(source.exists() for source in sources):
        return None
    try:
        return open_split(sources, checkpoint.data, checkpoint=checkpoint, run_folder=weights.parent)
    except UserError as error:
        warnings.warn(f"The validation images cannot be read. {error}", stacklevel=1)
        return None


def compare_verdicts(checkpoint: Predictor, export: Predictor, records: Sequence[Record]) -> Agreement:
    paths = [record.path for record in records]
    differences = [
        f"{ours.frame.name}: {_outcome(ours)} with the checkpoint, {_outcome(theirs)} with the export"
        for ours, theirs in zip(checkpoint(paths), export(paths))
        if ours.verdict != theirs.verdict
    ]
    return Agreement(len(paths), differences)


def check_int8(in_float: Predictor, in_int8: Sequence[Predictor], validation: Split, wishes: Wishes) -> Int8Scores:
    """Refuses a network that loses too much mAP50, or breaks a wish that the thresholds were chosen for."""

    def metrics(predictor: Predictor) -> dict[str, Any]:
        make_room(predictor, validation.records, {})
        return Scorer(predictor, validation, wishes).evaluation().metrics

    before, afters = metrics(in_float), list(map(metrics, in_int8))
    for after in afters:
        losses = int8_losses(before, after, wishes)
        if losses:
            raise UserError(
                f"In 8 bits, on the {len(validation.records)} validation images, {'; '.join(losses)}. "
                "So nothing was written: export it without --int8."
            )
    return Int8Scores(before["map50"], min(after["map50"] for after in afters))


def int8_losses(before: dict[str, Any], after: dict[str, Any], wishes: Wishes) -> list[str]:
    """Both are as `evaluate` gives them. A wish that was not met before may be missed by as much, but no more."""
    losses = []
    if before["map50"] - after["map50"] > MOST_MAP50_LOST:
        change = f"from {100 * before['map50']:.2f} to {100 * after['map50']:.2f}"
        losses.append(f"mAP50 falls {change}, by more than {100 * MOST_MAP50_LOST:g}")

    # Each wish: what it is about, that share before and after, and the sign of a change for the worse.
    rates = before["inspection"], after["inspection"]
    watched = [
        ("max_false_rejects", "the share of good parts rejected", [each["falsely_rejected"] for each in rates], +1),
        ("min_caught", "the share of defective parts caught", [each["caught"] for each in rates], -1),
    ]
    for name in before["classes"]:
        recalls = [each["classes"][name]["recall"] for each in (before, after)]
        watched.append(("required_recall", f"the recall of {name}", recalls, -1))
    for wish, what, (was, now), worse in watched:
        limit = getattr(wishes, wish)
        if limit is not None and was is not None and worse * now > max(worse * limit, worse * was):
            losses.append(f"{what} goes from {was:.1%} to {now:.1%}, against {wish}={limit:g}")
    return losses


def _outcome(prediction: Prediction) -> str:
    if prediction.verdict != "fail":
        return prediction.verdict
    return f"fail ({prediction.names[0]} {prediction.scores[0]:.3f})"
