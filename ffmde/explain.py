"""FF-MDE's Figure 9: the backbone's effective receptive field, with and without BBDES."""

import copy

import torch
from matplotlib.figure import Figure
from torch import Tensor

from common.backbones import pyramid_of
from common.detector import Detector
from common.errors import UserError
from common.figures import panels
from ffmde.bbdes import BBDES
from ffmde.model import DETR


def receptive_field(model: DETR, images: Tensor, level: int) -> Tensor:
    """(H, W): how much each pixel moves the central cell of C2...C5 (Luo et al., 2016)."""
    images = images.clone().requires_grad_()
    coarse_to_fine = pyramid_of(model.backbone, images)[::-1]
    features = coarse_to_fine[5 - level]
    centre = features[:, :, features.shape[2] // 2, features.shape[3] // 2]
    field = torch.autograd.grad(centre.sum(), images)[0].abs().sum((0, 1))
    return field / field.max().clamp(min=1e-20)


def figures(model: Detector, images: Tensor, other: Detector | None) -> dict[str, Figure]:
    if not isinstance(model, DETR) or not isinstance(other, DETR | None):
        raise UserError("--beside needs another RT-DETR or FF-MDE checkpoint.")
    detectors = [model] if other is None else [model, other]
    rows = [("with BBDES" if _bbdes_blocks(detector) else "without BBDES", detector) for detector in detectors]
    if other is None and _bbdes_blocks(model):  # no stand-in for a model trained without them, but needs no second run
        silenced = copy.deepcopy(model)
        for block in _bbdes_blocks(silenced):
            block.silence_side_branches()
        rows.append(("side branches off", silenced))

    figure, axes = panels(len(rows), 2, 4.2, 3.9)
    for (name, detector), row in zip(rows, axes):
        maps = pyramid_of(detector.backbone, images[:1])
        for ax, level in zip(row, (2 if len(maps) > 3 else 3, 5)):
            field = receptive_field(detector, images, level)
            cumulative = field.flatten().sort(descending=True).values.cumsum(0)
            pixels = int((cumulative < 0.9 * cumulative[-1]).sum())
            ax.imshow(field.sqrt().numpy(), "viridis")
            ax.set_title(f"C{level}, {name}\n90% of it lies on {pixels} pixels", size=10)
    figure.suptitle("Effective receptive field (square root)")
    return {"receptive-field": figure}


def _bbdes_blocks(detector: DETR) -> list[BBDES]:
    return [module for module in detector.modules() if isinstance(module, BBDES)]
