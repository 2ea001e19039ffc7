"""Grad-CAM (Selvaraju et al., 2017) on the feature pyramid of any detector."""

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from common.detector import Detector
from common.figures import panels
from common.reports.charts import show_names

EXPLAINED = 5  # of a class's best candidates


def grad_cam(model: Detector, image: Tensor) -> tuple[Tensor, int, float]:
    """For an image (3, H, W): a map (H, W) of the evidence for its best class, that class, and its score.

    The map peaks at that score, so that all images share one scale, on which a good part is dark.
    """
    pyramid: list[Tensor] = []
    with model.head_module().register_forward_pre_hook(lambda _, inputs: pyramid.extend(inputs[0])):
        scores = model.decode(model(image[None].clone().requires_grad_()))[1][0]
    label = int(scores.amax(0).argmax())
    best = scores[:, label].topk(min(EXPLAINED, len(scores))).values
    heat = torch.zeros(image.shape[1:])
    # Gradients are weighted cell by cell: averaging them over a map would blur a local detector's evidence away.
    for features, gradient in zip(pyramid, torch.autograd.grad(best.sum(), pyramid)):
        evidence = (gradient * features.detach()).sum(1, keepdim=True).relu()
        heat += F.interpolate(evidence, heat.shape, mode="bilinear")[0, 0]
    return heat / heat.max().clamp(min=1e-20) * best[0].item(), label, best[0].item()


def grad_cam_figure(model: Detector, images: Tensor, classes: list[str]) -> Figure:
    figure, axes = panels(2, len(images), 2.8, 2.9)
    for image, (above, below) in zip(images, axes.T):
        heat, label, score = grad_cam(model, image)
        for ax in (above, below):
            ax.imshow(image.permute(1, 2, 0).numpy())
            ax.axis("off")
        below.imshow(heat.numpy(), cmap="inferno", alpha=0.6, vmin=0, vmax=1)
        show_names([below.title], [f"{classes[label]} {score:.2f}"], first=label)
    figure.suptitle("Grad-CAM for each image's best class")
    return figure
