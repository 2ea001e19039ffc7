"""Opening a file of weights as a predictor, whether it is a checkpoint or an export."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from common.engine.checkpoint import Checkpoint, load_checkpoint
from common.engine.runtime import Runtime
from common.errors import UserError
from common.experiment import RUNTIME_SETTINGS, Experiment
from common.inference.predictor import Predictor, batch_size_for
from common.settings import override

# The rest describe the model or its training, and would be silently ignored.
INFERENCE_SETTINGS: tuple[str, ...] = (*RUNTIME_SETTINGS, "image_size", "stretch", "tile", "tile_overlap", "batch_size")
INFERENCE_SETTINGS += ("bit_depth", "data")


def for_inference(trained: Experiment, settings: Sequence[str] = (), calibrates: bool = False) -> Experiment:
    """`settings` are the user's key=value words. Those of the machine that trained the model are left behind."""
    stored = dataclasses.replace(
        trained, **{key: getattr(Experiment, key) for key in (*RUNTIME_SETTINGS, "batch_size")}
    )
    experiment = override(stored, settings)
    if experiment.required_recall != stored.required_recall and not calibrates:
        raise UserError(
            "required_recall needs labels: give it to evaluate, with --calibrate NEW.pt, and use that file."
        )
    for key, value in vars(experiment).items():
        if key not in (*INFERENCE_SETTINGS, "required_recall") and value != getattr(stored, key):
            raise UserError(f"{key} was fixed in training. These can change: {', '.join(INFERENCE_SETTINGS)}.")
    return experiment


def load_predictor(
    path: Path, own: Experiment | None, settings: Sequence[str], calibrates: bool = False
) -> tuple[Predictor, Checkpoint]:
    if path.suffix.lower() != ".onnx":
        checkpoint = load_checkpoint(path, own)
        experiment, model = for_inference(checkpoint.experiment, settings, calibrates), checkpoint.build_model()
        runtime = Runtime.choose(experiment)
        return Predictor.of(model, experiment, checkpoint.classes, runtime, checkpoint.thresholds, True), checkpoint

    from common.inference.onnx import open_onnx

    network, nms_iou, checkpoint = open_onnx(path)
    experiment = for_inference(checkpoint.experiment, settings, calibrates)
    if experiment.size != checkpoint.experiment.size:
        raise UserError(f"{path} was exported at another size. Export it again with this image_size.")
    batch_size = batch_size_for(experiment, on_gpu=False)
    return Predictor(network, nms_iou, experiment, checkpoint.classes, checkpoint.thresholds, batch_size), checkpoint
