"""Writing a checkpoint as an ONNX file."""

import dataclasses
import logging
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.data.synthetic import draw_panel
from common.errors import UserError
from common.files import write_atomically
from common.inference.loading import with_settings
from common.inference.network import Decoded
from common.inference.onnx import as_input, metadata_of, network_of, require_onnx, start_session
from common.store.blueprint import Supplied
from common.store.checkpoint import load_checkpoint

TOLERANCE = 0.005  # in score, and in a box's coordinates as a share of the image


class Exported(NamedTuple):
    path: Path
    size: tuple[int, int]
    difference: float  # between ONNX Runtime and PyTorch


def export(
    weights: str | Path, out: str | Path | None = None, experiment: Supplied = None, **settings: Any
) -> Exported:
    """Writes the file, by default beside the checkpoint, only if ONNX Runtime agrees with PyTorch."""
    path = Path(out or Path(weights).with_suffix(".onnx"))
    if path.suffix.lower() != ".onnx":
        raise UserError(f"--out must name a file that ends in .onnx, not {path}.")
    require_onnx()
    checkpoint, _ = with_settings(load_checkpoint(weights), settings)
    model = checkpoint.build_model(experiment)
    checkpoint = dataclasses.replace(checkpoint, description=checkpoint.description.for_model(model))
    decoded = Decoded(model, checkpoint.description.half_turn)
    size = checkpoint.description.preprocessing.size
    panels = _panels(size)

    proto = _trace(decoded, as_input(panels[:2]))
    for key, value in metadata_of(checkpoint).items():
        proto.metadata_props.add(key=key, value=value)
    content = proto.SerializeToString()

    network = network_of(start_session(content))
    with torch.no_grad():
        differences = [_difference(decoded(as_input(batch)), network(batch), size) for batch in (panels, panels[:1])]
    difference = float(np.max(differences))
    if not difference < TOLERANCE:
        cause = f"ONNX Runtime differs from PyTorch by {difference:.3g}, so nothing was written."
        if not _sensitivity(decoded, as_input(panels), size) < difference / 10:
            raise UserError(
                f"{cause} The model itself is numerically unstable: rounding its input changes its answers as much. "
                "Train it for longer, or with a lower lr."
            )
        raise UserError(f"{cause} Upgrade both.")
    write_atomically(path, content)
    return Exported(path, size, difference)


@torch.no_grad()
def _sensitivity(decoded: Decoded, images: Tensor, size: tuple[int, int]) -> float:
    """How far PyTorch is from itself when the input changes by about what one runtime's rounding does."""
    noise = 1e-6 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return _difference(decoded(images), decoded(images + noise), size)


def _panels(size: tuple[int, int]) -> Tensor:
    random = np.random.default_rng(0)
    sides = (min(size) // 6, min(size) // 2)
    return torch.from_numpy(np.stack([draw_panel(random, size, sides)[0] for _ in range(3)]))


def _trace(decoded: Decoded, images: Tensor) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's notes about its own internals
        program = torch.onnx.export(
            decoded,
            (images,),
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
    return proto


def _difference(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor], size: tuple[int, int]) -> float:
    """How far nine in ten of our 100 best candidates are from their nearest. Ties in top-k may reorder the rest."""
    a, b = (torch.cat([boxes / max(size), scores], -1) for boxes, scores in (ours, theirs))
    best = ours[1].amax(-1).argsort(descending=True)[:, :100, None]
    return torch.cdist(a.take_along_dim(best, 1), b, p=torch.inf).amin(-1).quantile(0.9, 1).max().item()
