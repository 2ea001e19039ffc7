"""Export to ONNX, and running what was exported.

The file maps `images` (batch, 3, H, W), RGB in [0, 1], to `boxes` (batch, N, 4) and `scores` (batch, N, K) before NMS.
"""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.data.images import FILL
from common.data.synthetic import draw_panel
from common.engine.checkpoint import FORMAT_VERSION, Checkpoint
from common.errors import UserError
from common.experiment import Experiment
from common.files import write_atomically
from common.inference.network import Decoded, Network
from common.inference.predictor import thresholds_of

try:
    import onnxruntime
except ImportError as error:
    raise UserError("ONNX needs three more packages: pip install onnx onnxruntime onnxscript") from error

PREPROCESSING = ("bit_depth", "stretch", "tile", "tile_overlap")
TOLERANCE = 0.005  # in score, and in a box's coordinates as a share of the image


def export(checkpoint: Checkpoint, path: Path) -> float:
    """Writes the file only if ONNX Runtime agrees with PyTorch, and returns how closely it does."""
    experiment, model = checkpoint.experiment, checkpoint.build_model()
    decoded, random = Decoded(model), np.random.default_rng(0)
    sides = (min(experiment.size) // 6, min(experiment.size) // 2)
    panels = torch.from_numpy(np.stack([draw_panel(random, experiment.size, sides)[0] for _ in range(3)]))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's notes about its own internals
        program = torch.onnx.export(
            decoded,
            (_as_input(panels[:2]),),
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:  # stack traces, with the paths of the machine that exported
        del node.metadata_props[:]
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": checkpoint.classes,
        "category_ids": checkpoint.category_ids,
        "thresholds": thresholds_of(checkpoint.thresholds, checkpoint.classes),
        "nms_iou": model.nms_iou,
        "preprocessing": {"size": experiment.size, "colour": "RGB", "divide_by": 255, "pad_value": FILL}
        | {key: getattr(experiment, key) for key in PREPROCESSING},
        "splits": {"split_seed": experiment.split_seed, "validate_on": experiment.validate_on, "cut": checkpoint.cut},
    }
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    content = proto.SerializeToString()

    network = _network(_session(content))
    with torch.no_grad():
        error = max(
            _difference(decoded(_as_input(batch)), network(batch), experiment) for batch in (panels, panels[:1])
        )
    if not error < TOLERANCE:
        raise UserError(f"ONNX Runtime differs from PyTorch by {error:.3g}, so nothing was written. Upgrade both.")
    write_atomically(path, content)
    return error


def open_onnx(path: Path) -> tuple[Network, float | None, Checkpoint]:
    """The network, its NMS threshold, and its metadata as a checkpoint without weights."""
    try:
        session = _session(path.read_bytes())
        stored = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
        version, preprocessing, splits = stored["format_version"], stored["preprocessing"], stored["splits"]
    except Exception as error:  # the runtime has an exception class for each way in which a file can be bad
        raise UserError(f"{path} is missing or damaged, or was not written by our export.") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, from a later release: upgrade defectdet to open it.")
    cut = splits.pop("cut")
    settings = {key: preprocessing[key] for key in PREPROCESSING} | splits
    experiment = Experiment(image_size=tuple(preprocessing["size"]), **settings)
    checkpoint = Checkpoint(experiment, stored["classes"], {}, stored["category_ids"], cut, stored["thresholds"])
    return _network(session), stored["nms_iou"], checkpoint


def _session(content: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoding needs the cores in between
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _as_input(images: Tensor) -> Tensor:
    return (images.permute(0, 3, 1, 2) / 255).contiguous()


def _network(session: Any) -> Network:
    def network(images: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = session.run(None, {"images": _as_input(images).numpy()})
        return torch.from_numpy(boxes), torch.from_numpy(scores)

    return network


def _difference(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor], experiment: Experiment) -> float:
    """How far nine in ten of our 100 best candidates are from their nearest. Ties in top-k may reorder the rest."""
    a, b = (torch.cat([boxes / max(experiment.size), scores], -1) for boxes, scores in (ours, theirs))
    best = ours[1].amax(-1).argsort(descending=True)[:, :100, None]
    return torch.cdist(a.take_along_dim(best, 1), b, p=torch.inf).amin(-1).quantile(0.9, 1).max().item()
