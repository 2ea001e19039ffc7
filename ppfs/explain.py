"""PPFS-YOLO's own figures: spectral masks (the paper's Figure 10), gate values, and edge prior beside prediction."""

import contextlib
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from common.detector import Detector
from common.figures import panels
from ppfs.fim import FIM
from ppfs.fsf import FSF

PLACES = {"pair_n4": "P4, top-down", "pair_p3": "P3", "pair_p4": "P4, bottom-up"}


def figures(model: Detector, images: Tensor) -> dict[str, Figure]:
    fsfs: dict[str, FSF] = _by_place(model, FSF)
    fims: dict[str, FIM] = _by_place(model, FIM)
    watched = [fsf.gate for fsf in fsfs.values()] + [fim.predictor for fim in fims.values()]
    inputs: dict[nn.Module, Tensor] = {}
    sigmoids: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, arguments: tuple[Tensor, ...], logits: Tensor) -> None:
        inputs[module] = arguments[0]
        sigmoids[module] = logits.sigmoid()

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in watched:
            hooks.enter_context(module.register_forward_hook(record))
        model(images)

    result = {}
    if fsfs:
        gates = {place: sigmoids[fsf.gate] for place, fsf in fsfs.items()}
        result["spectral-masks"] = _masks(fsfs, {place: alpha.shape[-2:] for place, alpha in gates.items()})
        result["gates"] = _gates(gates, images[0])
    if fims:
        maps = {place: (fim.edge_prior(inputs[fim.predictor]), sigmoids[fim.predictor]) for place, fim in fims.items()}
        result["edges"] = _edges(maps, images[0])
    return result


def _by_place(model: Detector, kind: type) -> dict[str, Any]:
    found = {name: module for name, module in model.named_modules() if isinstance(module, kind)}
    return {PLACES.get(name.split(".")[-2], name): module for name, module in found.items()}


def _masks(fsfs: dict[str, FSF], sizes: dict[str, torch.Size]) -> Figure:
    """As they apply at this input size."""
    figure, [axes] = panels(1, len(fsfs), 3.7, 4.4)
    for ax, (place, fsf) in zip(axes, fsfs.items()):
        height, width = sizes[place]
        mask = np.fft.fftshift(fsf.mask_for(height, width).detach().numpy(), 0)
        x = np.fft.rfftfreq(width)
        y = np.fft.fftshift(np.fft.fftfreq(height))
        reach = max(np.abs(mask - 1).max(), 1e-3)
        figure.colorbar(ax.pcolormesh(x, y, mask, cmap="RdBu_r", vmin=1 - reach, vmax=1 + reach))
        ax.set(title=f"{place}: {mask.mean():.3f} ± {mask.std():.3f}", xlabel="horizontal", ylabel="vertical")
    figure.suptitle("Learned spectral masks, by frequency in cycles a cell; 1 passes a frequency unchanged")
    return figure


def _gates(gates: dict[str, Tensor], image: Tensor) -> Figure:
    figure, (maps, histograms) = panels(2, 1 + len(gates), 3.2, 2.8)
    _show_input(image, maps[0], histograms[0])
    for (place, alpha), above, below in zip(gates.items(), maps[1:], histograms[1:]):
        figure.colorbar(above.imshow(alpha[0].mean(0).numpy()))
        above.set(title=f"{place}: mean {alpha.mean():.3f}", xticks=[], yticks=[])
        below.hist(alpha.flatten().numpy(), 50, range=(0, 1))
        below.set(xlabel="α over all images and channels", yticks=[])
    figure.suptitle("FSF's gate α: 1 keeps the spatial path, 0 the frequency path")
    return figure


def _edges(maps: dict[str, tuple[Tensor, Tensor]], image: Tensor) -> Figure:
    figure, (priors, predictions) = panels(2, 1 + len(maps), 3.2, 2.8)
    _show_input(image, priors[0], predictions[0])
    for (place, (prior, edges)), above, below in zip(maps.items(), priors[1:], predictions[1:]):
        for ax, name, values in ((above, "prior P", prior), (below, "predicted Q", edges)):
            figure.colorbar(ax.imshow(values[0].mean(0).numpy(), "magma"))
            ax.set(title=f"{place}: {name}", xticks=[], yticks=[])
    figure.suptitle("FIM's edge prior and its prediction of it, averaged over the channels")
    return figure


def _show_input(image: Tensor, ax: Axes, blank: Axes) -> None:
    ax.imshow(image.permute(1, 2, 0).numpy())
    ax.axis("off")
    blank.axis("off")
