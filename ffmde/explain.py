"""FF-MDE's Figure 9: the backbone's effective receptive field, with and without BBDES."""

import copy

import torch
from matplotlib.figure import Figure
from torch import Tensor

from common.detector import Detector
from common.errors import UserError
from common.plots.charts import panels
from ffmde.bbdes import BBDES
from ffmde.model import DETR


def receptive_field(model: DETR, images: Tensor, level: int) -> Tensor:
    """(H, W): how much each pixel moves the central cell of C2...C5 (Luo et al., 2016)."""
    images = images.clone().requires_grad_()
    features = model.backbone(images)[level - 2]
    centre = features[:, :, features.shape[2] // 2, features.shape[3] // 2]
    field = torch.autograd.grad(centre.sum(), images)[0].abs().sum((0, 1))
    return field / field.max().clamp(min=1e-20)


def figures(model: Detector, images: Tensor, other: Detector | None) -> dict[str, Figure]:
    if not isinstance(model, DETR) or not isinstance(other, DETR | None):
        raise UserError("--beside needs another RT-DETR or FF-MDE checkpoint.")

    def blocks(detector: DETR) -> list[BBDES]:
        return [module for module in detector.modules() if isinstance(module, BBDES)]

    rows = [("with BBDES" if blocks(own) else "without BBDES", own) for own in filter(None, (model, other))]
    if other is None and blocks(model):  # no stand-in for a model trained without them, but it needs no second run
        rows.append(("side branches off", silenced := copy.deepcopy(model)))
        for block in blocks(silenced):
            block.silence_side_branches()
    figure, axes = panels(len(rows), 2, 4.2, 3.9)
    for (name, own), row in zip(rows, axes):
        for ax, level in zip(row, (2, 5)):
            field = receptive_field(own, images, level)
            ranked = field.flatten().sort(descending=True).values.cumsum(0)
            ax.imshow(field.sqrt().numpy(), "viridis")
            ax.set_title(
                f"C{level}, {name}\n90% of it lies on {int((ranked < 0.9 * ranked[-1]).sum())} pixels", size=10
            )
    figure.suptitle("Effective receptive field (square root)")
    return {"receptive-field": figure}
