"""Writing a checkpoint as an ONNX file."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data.synthetic import draw_panel
from common.errors import UserError
from common.files import write_atomically
from common.inference.agreement import Agreement, Int8Scores, check_int8, compare_verdicts, open_validation
from common.inference.engines import Engine, engines_for, start_first
from common.inference.engines.onnx_runtime import as_input, network_of, start_session
from common.inference.loading import InferenceSettings, with_settings
from common.inference.network import Decoded
from common.inference.onnx import EndToEnd, metadata_of, trace
from common.inference.opening import Data, Split
from common.inference.predictor import Predictor
from common.inference.quantising import calibration_views, quantise
from common.store.blueprint import Supplied
from common.store.checkpoint import Checkpoint, load_checkpoint
from common.store.description import Description

TOLERANCE = 0.005  # in score, and in a box's coordinates as a share of the image


class Exported(NamedTuple):
    path: Path
    size: tuple[int, int]
    difference: float  # between ONNX Runtime and PyTorch, before any quantising
    agreement: Agreement | None  # on the run's validation images, if they are at hand
    int8: Int8Scores | None = None


def export(
    weights: str | Path,
    out: str | Path | None = None,
    experiment: Supplied = None,
    *,
    end_to_end: bool = False,
    int8: bool = False,
    data: Data = None,
    **settings: Any,
) -> Exported:
    """Writes the file, by default beside the checkpoint, only if ONNX Runtime agrees with PyTorch.

    With `end_to_end`, resizing, tiling, NMS and the thresholds are in it too. With `int8`, its convolutions have 8
    bits, and it is written only if validation bears that. `data` is the run's data set, if that has moved.
    """
    weights = Path(weights)
    kinds = ("-end-to-end" if end_to_end else "") + ("-int8" if int8 else "")
    path = Path(out or weights.with_name(f"{weights.stem}{kinds}.onnx"))
    if path.suffix.lower() != ".onnx":
        raise UserError(f"--out must name a file that ends in .onnx, not {path}.")
    checkpoint, chosen = with_settings(load_checkpoint(weights), settings)
    running = {"engine": chosen.engine, "device": "cpu" if int8 else chosen.device, "precision": chosen.precision}
    if int8 and chosen.engine == "tensorrt":
        raise UserError("--int8 makes files for a CPU. For TensorRT, export without it, and run with precision=fp16.")
    engines = engines_for(chosen.engine, dataclasses.replace(chosen, device=running["device"]), end_to_end)
    model = checkpoint.build_model(experiment)
    checkpoint = dataclasses.replace(checkpoint, description=checkpoint.description.for_model(model))
    description = checkpoint.description
    validation = open_validation(weights, checkpoint, data)
    if int8 and validation is None:
        raise UserError("--int8 needs the images that the model was trained and validated on: name them with --data.")
    if int8 and validation and not any(len(record.labels) for record in validation.records):
        raise UserError("--int8 cannot be checked, since the validation images have no labelled defect.")

    decoded = Decoded(model, description.half_turn)
    proto, difference = _checked_network(decoded, description.preprocessing.size)
    scores = None
    if int8 and validation:
        proto, scores = _checked_int8(proto, decoded, checkpoint, validation, engines)
    if end_to_end:
        from common.inference.end_to_end import graph

        network, proto = proto, graph.end_to_end(proto, description)
        _check_end_to_end(proto, network, description)
    for key, value in metadata_of(checkpoint).items():
        proto.metadata_props.add(key=key, value=value)
    write_atomically(path, proto.SerializeToString())

    agreement = None
    if validation:
        original = Predictor.load(weights, experiment, **settings | {"engine": "auto"})
        exported = Predictor.load(path, **running)
        agreement = compare_verdicts(original, exported, validation.records)
    return Exported(path, description.preprocessing.size, difference, agreement, scores)


def _checked_int8(
    network: Any, decoded: Decoded, checkpoint: Checkpoint, validation: Split, engines: list[Engine]
) -> tuple[Any, Int8Scores]:
    """It is judged in the engine that will run it, and also as on a CPU without half precision."""
    description = checkpoint.description

    def predictor(proto: Any, engine: Engine) -> Predictor:
        batch_size = engine.batch_size(InferenceSettings.batch_size, description.preprocessing.size)
        return Predictor(engine.start(proto.SerializeToString()), description, batch_size)

    in_float, engine = start_first(engines, lambda each: predictor(network, each.in_fp32()))
    training = validation.dataset.splits.get("train") or validation.records
    views = calibration_views(training, description.preprocessing)
    quantised = quantise(network, decoded, views, for_openvino=engine.name == "openvino")
    in_int8 = [predictor(quantised, each) for each in dict.fromkeys([engine, engine.in_fp32()])]
    return quantised, check_int8(in_float, in_int8, validation, checkpoint.data.wishes)


def _checked_network(decoded: Decoded, size: tuple[int, int]) -> tuple[Any, float]:
    panels = _panels(size)
    any_batch = {0: torch.export.Dim("batch")}
    proto = trace(
        decoded, (as_input(panels[:2]),), (any_batch,), input_names=["images"], output_names=["boxes", "scores"]
    )
    network = network_of(start_session(proto.SerializeToString()))
    with torch.no_grad():
        differences = [_difference(decoded(as_input(batch)), network(batch), size) for batch in (panels, panels[:1])]
    difference = float(np.max(differences))
    if difference < TOLERANCE:
        return proto, difference
    cause = f"ONNX Runtime differs from PyTorch by {difference:.3g}, so nothing was written."
    if not _sensitivity(decoded, as_input(panels), size) < difference / 10:
        raise UserError(
            f"{cause} The model itself is numerically unstable: rounding its input changes its answers as much. "
            "Train it for longer, or with a lower lr."
        )
    raise UserError(f"{cause} Upgrade both.")


def _check_end_to_end(whole: Any, network: Any, description: Description) -> None:
    """Against `Predictor` round the same network, by how far each panel's best detection passes its threshold."""
    panels = list(_panels((2 * description.preprocessing.size[0] // 3, description.preprocessing.size[1] + 50)).numpy())
    thresholds = np.array(description.thresholds)
    margins = []
    for proto, run in ((whole, EndToEnd), (network, network_of)):
        predictor = Predictor(run(start_session(proto.SerializeToString())), description, batch_size=1)
        found = [prediction.detections for prediction in predictor(panels, colour="rgb")]
        margins.append([(each.scores - thresholds[each.labels]).max(initial=0) for each in found])
    if not np.allclose(margins[0], margins[1], atol=10 * TOLERANCE):
        raise UserError("The end-to-end graph differs from predict, so nothing was written. Upgrade onnxruntime.")


@torch.no_grad()
def _sensitivity(decoded: Decoded, images: Tensor, size: tuple[int, int]) -> float:
    """How far PyTorch is from itself when the input changes by about what one runtime's rounding does."""
    noise = 1e-6 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return _difference(decoded(images), decoded(images + noise), size)


def _panels(size: tuple[int, int]) -> Tensor:
    random = np.random.default_rng(0)
    sides = (min(size) // 6, min(size) // 2)
    return torch.from_numpy(np.stack([draw_panel(random, size, sides)[0] for _ in range(3)]))


def _difference(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor], size: tuple[int, int]) -> float:
    """How far nine in ten of our 100 best candidates are from their nearest. Ties in top-k may reorder the rest."""
    a, b = (torch.cat([boxes / max(size), scores], -1) for boxes, scores in (ours, theirs))
    best = ours[1].amax(-1).argsort(descending=True)[:, :100, None]
    return torch.cdist(a.take_along_dim(best, 1), b, p=torch.inf).amin(-1).quantile(0.9, 1).max().item()
