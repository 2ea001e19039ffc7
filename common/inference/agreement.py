"""Whether an export gives its checkpoint's verdicts on real parts."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError
from common.inference.opening import open_split, own_data
from common.inference.predictor import Prediction, Predictor
from common.store.blueprint import Supplied
from common.store.checkpoint import Checkpoint


class Agreement(NamedTuple):
    parts: int
    differences: list[str]  # a line for each part whose verdict differs


def compare_verdicts(
    weights: Path, checkpoint: Checkpoint, exported: Path, experiment: Supplied, settings: dict[str, Any]
) -> Agreement | None:
    """On the run's validation images, against what `predict` says on this machine. None if those are not at hand."""
    sources = own_data(weights, checkpoint)
    if not sources or not all(source.exists() for source in sources):
        return None
    try:
        split = open_split(sources, checkpoint.data, checkpoint=checkpoint, run_folder=weights.parent)
    except UserError as error:
        warnings.warn(f"The validation images cannot be read. {error}", stacklevel=1)
        return None
    paths = [record.path for record in split.records]
    pairs = zip(Predictor.load(weights, experiment, **settings)(paths), Predictor.load(exported)(paths))
    differences = [
        f"{ours.frame.name}: {_outcome(ours)} with the checkpoint, {_outcome(theirs)} with the export"
        for ours, theirs in pairs
        if ours.verdict != theirs.verdict
    ]
    return Agreement(len(paths), differences)


def _outcome(prediction: Prediction) -> str:
    if prediction.verdict != "fail":
        return prediction.verdict
    return f"fail ({prediction.names[0]} {prediction.scores[0]:.3f})"
