"""Our ONNX files: tracing one, its metadata, and reading it back.

The file maps `images` (batch, 3, H, W), RGB in [0, 1], to `boxes` (batch, N, 4) and `scores` (batch, N, K) before NMS.
An end-to-end one maps `image` (H, W, 3), uint8 RGB of any size, to its detections.
"""

import contextlib
import io
import json
import logging
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from common.data.records import Detections
from common.errors import UserError
from common.inference.engines.onnx_runtime import library, open_unoptimised
from common.overrides import values_of
from common.settings import DataSettings
from common.store.blueprint import Blueprint
from common.store.checkpoint import Checkpoint
from common.store.description import Description
from common.store.versions import FORMAT_VERSION, upgrade


class Export(NamedTuple):
    content: bytes
    is_end_to_end: bool
    checkpoint: Checkpoint  # its metadata, without weights


@dataclass(frozen=True)
class EndToEnd:
    session: Any

    def __call__(self, image: np.ndarray) -> Detections:
        return Detections(*self.session.run(["boxes", "scores", "labels"], {"image": image}))


def trace(module: nn.Module, examples: tuple[Tensor, ...], free_axes: tuple[dict[int, Any], ...], **names: Any) -> Any:
    for logger in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):  # the exporter's notes on its internals
        warnings.simplefilter("ignore")
        try:
            program = torch.onnx.export(
                module, examples, dynamic_shapes=free_axes, opset_version=18, dynamo=True, verbose=False, **names
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0][:160]
            raise UserError(f"PyTorch cannot export this model, so nothing was written: {cause}") from error
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:  # stack traces, with the paths of the machine that exported
        del node.metadata_props[:]
    _copy_left_factors(proto.graph)
    return proto


def _copy_left_factors(graph: Any) -> None:
    """The exporter stores equal constants once, but OpenCV 4 cannot share one that is on the left of a product."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    used = set()
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[0] in stored:
            if node.input[0] in used:
                copy = graph.initializer.add()
                copy.CopyFrom(stored[node.input[0]])
                copy.name = node.input[0] = f"{copy.name}_for_{node.name}"
            used.add(node.input[0])


def metadata_of(checkpoint: Checkpoint) -> dict[str, str]:
    """The description, and the splits for `evaluate`. An export is passed around, so it names no path."""
    data = checkpoint.data
    description = checkpoint.description.to_stored()
    assert checkpoint.description.model is not None
    description["model"] = checkpoint.description.model.public().to_stored()
    splits = {"split_seed": data.split_seed, "validate_on": data.validate_on, "cut": checkpoint.cut}
    metadata = {"format_version": FORMAT_VERSION, **description, "splits": splits, "wishes": values_of(data.wishes)}
    return {key: json.dumps(value) for key, value in metadata.items()}


def read_export(path: Path) -> Export:
    library()
    try:
        content = path.read_bytes()
        session = open_unoptimised(content)
        stored = upgrade(_our_metadata(session.get_modelmeta().custom_metadata_map), "export", path)
        description = Description.from_stored(stored)
        splits = stored["splits"]
        data = DataSettings(split_seed=splits["split_seed"], validate_on=splits["validate_on"], **stored["wishes"])
    except UserError:
        raise
    except Exception as error:  # the runtime has an exception class for each way in which a file can be bad
        raise UserError(f"{path} is missing or damaged, or was not written by our export.") from error
    recipe = Blueprint(None, DataSettings.__name__, values_of(data))  # all that an export keeps of its own
    return Export(content, session.get_inputs()[0].name == "image", Checkpoint(description, {}, recipe, splits["cut"]))


def _our_metadata(metadata: dict[str, str]) -> dict[str, Any]:
    """Ours are JSON. Tools that quantise or optimise a file add plain text of their own."""
    ours = {}
    for key, value in metadata.items():
        with contextlib.suppress(json.JSONDecodeError):
            ours[key] = json.loads(value)
    return ours
