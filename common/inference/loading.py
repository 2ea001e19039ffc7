"""Opening a file of weights as a predictor, whether it is a checkpoint or an export."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from common.engine.checkpoint import Checkpoint, load_checkpoint
from common.engine.runtime import Runtime
from common.errors import UserError
from common.experiment import RUNTIME_SETTINGS, Experiment
from common.inference.predictor import Predictor, batch_size_for

# The rest describe the model or its training, and would be silently ignored.
INFERENCE_SETTINGS = (*RUNTIME_SETTINGS, "image_size", "stretch", "tile", "tile_overlap", "batch_size")
INFERENCE_SETTINGS += ("required_recall", "split_seed", "validate_on", "data", "backgrounds")


def load_predictor(
    path: Path, own: Experiment | None, adjust: Callable[[Experiment], Experiment]
) -> tuple[Predictor, Checkpoint]:
    """`adjust` applies the user's settings. Those of the machine that trained the model are left behind."""
    if path.suffix.lower() == ".onnx":
        from common.inference.onnx import open_onnx

        network, nms_iou, checkpoint = open_onnx(path)
    else:
        network, checkpoint = None, load_checkpoint(path, own)
    stored = dataclasses.replace(checkpoint.experiment, **{key: getattr(Experiment, key) for key in RUNTIME_SETTINGS})
    experiment = adjust(stored)
    if fixed := [
        key for key, value in vars(stored).items() if key not in INFERENCE_SETTINGS and value != vars(experiment)[key]
    ]:
        raise UserError(f"{fixed[0]} was fixed in training. These can change: {', '.join(INFERENCE_SETTINGS)}.")
    runtime, classes, thresholds = Runtime.choose(experiment), checkpoint.classes, checkpoint.thresholds
    if network is None:
        return Predictor.of(
            checkpoint.build_model(), experiment, classes, runtime, thresholds, lasting=True
        ), checkpoint
    if experiment.size != stored.size:
        raise UserError(f"{path} was exported at one size. Export it again with this image_size.")
    return Predictor(network, nms_iou, experiment, classes, thresholds, batch_size_for(experiment, runtime)), checkpoint
