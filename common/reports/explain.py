"""`explain`: Grad-CAM and the papers' own figures, for a trained model."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from common.data.decoding import UnreadableImage
from common.data.images import to_eight_bits
from common.data.tiles import tile_windows
from common.errors import UserError
from common.inference.engines.onnx_runtime import as_input
from common.inference.loading import with_settings
from common.inference.predictor import View
from common.inference.sources import find_files, frames
from common.reports.gradcam import grad_cam_figure
from common.settings import Preprocessing
from common.store.blueprint import Supplied
from common.store.checkpoint import load_checkpoint

IMAGES = 4


def explain(
    weights: str | Path,
    sources: Sequence[str | Path],
    beside: str | Path | None = None,
    experiment: Supplied = None,
    **settings: Any,
) -> dict[str, Figure]:
    """The figures by name, from a few of the images in `sources`. `beside` is a second checkpoint to compare with."""
    files = [file for source in sources for file in find_files(source)]
    checkpoint, _ = with_settings(load_checkpoint(weights), settings)
    images = _some_images(files, checkpoint.description.preprocessing)
    model = checkpoint.build_model(experiment)
    other = load_checkpoint(beside).build_model(experiment) if beside else None
    figures = {"grad-cam": grad_cam_figure(model, images, checkpoint.description.classes)}
    return figures | checkpoint.architecture(experiment).figures(model, images, other)


def _some_images(files: list[Path], settings: Preprocessing) -> Tensor:
    views = []
    for frame in frames(files[:: max(1, len(files) // IMAGES)]):
        try:
            image = to_eight_bits(frame.read(), settings.bit_depth)
        except UnreadableImage as error:
            warnings.warn(f"skipped {error}", stacklevel=1)
            continue
        windows = tile_windows(image.shape[:2], settings.tile, settings.tile_overlap)
        views += [View.of(image, window, settings).pixels for window in windows]
        if len(views) >= IMAGES:
            break
    if not views:
        raise UserError("None of the files could be read.")
    return as_input(torch.from_numpy(np.stack(views[:IMAGES])))
