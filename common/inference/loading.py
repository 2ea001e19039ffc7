"""Opening a file of weights for inference, whether it is a checkpoint or an export, with the user's settings."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError
from common.inference.engines import Engine, EngineName, engines_for, start_first
from common.inference.engines.onnx_runtime import start_session
from common.inference.network import HalfPrecision, Network, batch_that_fits, deploy
from common.inference.onnx import EndToEnd, read_export
from common.overrides import extract, override, values_of
from common.runtime import Runtime
from common.settings import Postprocessing, Preprocessing, RuntimeSettings, Wishes, names_of, require
from common.store.blueprint import Supplied
from common.store.checkpoint import Checkpoint, load_checkpoint
from common.values import as_word

AWAITS_FOLDS = "This model has no thresholds yet, since its folds have not finished. Go on with train --resume."


@dataclasses.dataclass(kw_only=True, frozen=True)
class InferenceSettings(RuntimeSettings, Postprocessing, Preprocessing):
    """What can change after training. The machine that trained the model has no say in it."""

    batch_size: int = 16  # at most
    engine: EngineName = "auto"  # what runs an .onnx file; auto takes the fastest that is installed

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "batch_size", "above 0", lambda value: value > 0)


def with_settings(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> tuple[Checkpoint, InferenceSettings]:
    """The checkpoint as the changes describe it. One that would do nothing is refused rather than ignored."""
    if checkpoint.awaits_folds:
        warnings.warn(AWAITS_FOLDS, stacklevel=1)
    description = checkpoint.description
    changeable = names_of(InferenceSettings)
    trained = checkpoint.recipe.settings if checkpoint.recipe else {}
    trained = trained | (description.model.settings if description.model else {})
    fixed = {key: value for key, value in changes.items() if key in trained and key not in (*changeable, "data")}
    for key, value in fixed.items():
        if as_word(value).lower() == as_word(trained[key]).lower():
            continue
        if key in names_of(Wishes):
            raise UserError(f"{key} needs labels: give it to evaluate, with --calibrate NEW.pt, and use that file.")
        raise UserError(f"{key} was fixed in training. These can change: {', '.join(changeable)}.")

    stored = InferenceSettings(
        **values_of(description.preprocessing), nms_iou=description.nms_iou, half_turn=description.half_turn
    )
    settings = override(stored, {key: value for key, value in changes.items() if key not in (*fixed, "data")})
    preprocessing = extract(Preprocessing, values_of(settings))
    nms_iou = description.nms_iou if settings.nms_iou is None else settings.nms_iou
    limit = settings.max_detections or description.max_detections
    description = dataclasses.replace(
        description, preprocessing=preprocessing, nms_iou=nms_iou, max_detections=limit, half_turn=settings.half_turn
    )
    return dataclasses.replace(checkpoint, description=description), settings


class Loaded(NamedTuple):
    network: Network | EndToEnd
    checkpoint: Checkpoint  # what is known about it
    batch_size: int  # how many images it should take at a time
    engine: Engine


def open_network(path: Path, supplied: Supplied, changes: Mapping[str, Any]) -> Loaded:
    if path.suffix.lower() == ".onnx":
        return _open_export(path, changes)
    checkpoint, settings = with_settings(load_checkpoint(path), changes)
    if settings.engine != "auto":
        raise UserError(f"engine={settings.engine} runs .onnx files, and {path} is a checkpoint. Export it first.")
    runtime = Runtime.choose(settings)
    model = checkpoint.build_model(supplied)
    assert checkpoint.description.model is not None
    graphs = runtime.uses_graphs(settings.cuda_graphs, checkpoint.description.model.is_tested)
    network = deploy(model, runtime, bool(settings.compile), graphs, settings.half_turn)
    if runtime.precision != "fp32":
        in_fp32 = dataclasses.replace(runtime, precision="fp32")
        network = HalfPrecision(network, lambda: deploy(model, in_fp32, half_turn=settings.half_turn))
    checkpoint = dataclasses.replace(checkpoint, description=checkpoint.description.for_model(model))
    batch_size = batch_that_fits(settings.batch_size, settings.size, runtime.on_gpu)
    return Loaded(network, checkpoint, batch_size, Engine("pytorch", runtime))


def _open_export(path: Path, changes: Mapping[str, Any]) -> Loaded:
    content, is_end_to_end, exported = read_export(path)
    checkpoint, settings = with_settings(exported, changes)
    if settings.size != exported.description.preprocessing.size:
        raise UserError(f"{path} was exported at another size. Export it again with this image_size.")
    if settings.half_turn != exported.description.half_turn:
        raise UserError(f"half_turn is built into {path}. Export it again with this setting.")
    if is_end_to_end and checkpoint.description != exported.description:
        raise UserError(f"Tiling, NMS and the rest are built into {path}. Export it again with these settings.")

    def start(engine: Engine) -> Network | EndToEnd:
        return EndToEnd(start_session(content, engine.runtime.device)) if is_end_to_end else engine.start(content)

    engines = engines_for(settings.engine, settings, is_end_to_end, int8=b"DequantizeLinear" in content)
    network, engine = start_first(engines, start)
    batch_size = 1 if is_end_to_end else engine.batch_size(settings.batch_size, settings.size)
    return Loaded(network, checkpoint, batch_size, engine)
