"""An experiment: all the settings of a run, and the methods to override (docs/extending.md).

This module and its subclasses import torch only inside methods, so that `--help` answers at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from common.errors import UserError
from common.settings import (
    Augmentation,
    DataSettings,
    Optimisation,
    Postprocessing,
    Preprocessing,
    RuntimeSettings,
    Settings,
)

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np
    from matplotlib.figure import Figure
    from torch import Tensor
    from torch.optim import Optimizer

    from common.detector import BoxCensus, Criterion, Detector


class Outlook(NamedTuple):
    """What a model is chosen for."""

    small_defect: float  # its size at the network's input, in pixels
    on_gpu: bool
    offline: bool  # nothing may be downloaded
    start: dict[str, Any]  # the settings of the model in --weights, if there is one


class Choice(NamedTuple):
    value: Any
    reason: str


@dataclass(kw_only=True, frozen=True)
class Architecture(Settings):
    """A model's settings and the methods that build it: all that inference needs of an experiment."""

    modules: ClassVar[tuple[str, ...]] = ()  # the classes whose cost the benchmark lists

    def build_model(self, num_classes: int) -> Detector:
        """With random weights, and without reading any file or the network."""
        raise NotImplementedError

    def figures(self, model: Detector, images: Tensor, other: Detector | None) -> dict[str, Figure]:
        """The paper's own figures of a trained model, by name; `other` is a model to set beside it."""
        return {}

    @classmethod
    def adopt(cls, tensors: dict[str, Tensor], num_classes: int) -> tuple[Architecture, dict[str, Tensor]] | None:
        """Another framework's weights under our names, and their architecture, if they are of this family."""
        return None


@dataclass(kw_only=True, frozen=True)
class Experiment(
    RuntimeSettings, Optimisation, Augmentation, Postprocessing, Preprocessing, DataSettings, Architecture
):
    # The settings that cut a run down to a few minutes on two cores.
    demo: ClassVar[dict[str, Any]] = {"image_size": 160, "epochs": 2, "warmup_steps": 30}
    plannable: ClassVar[tuple[str, ...]] = (
        *("tile", "image_size", "crop", "mosaic", "focus", "quarter_turns"),
        *("batch_size", "epoch_steps", "epochs"),
    )

    @property
    def sample_size(self) -> tuple[int, int]:
        """The (height, width) of what the model trains on."""
        return self.crop_size or self.size

    @property
    def finest_cell(self) -> int:
        """The side in pixels of a cell of the finest level that the model has, or could be given."""
        return 8

    def plan_model(self, outlook: Outlook) -> dict[str, Choice]:
        """Values for the settings that a subclass adds to `plannable`. Only those that are `auto` are taken."""
        return {}

    def build_criterion(self) -> Criterion:
        """If it is a module, its parameters learn beside the model's, and are kept for resuming."""
        raise NotImplementedError

    def load_pretrained(self, model: Detector) -> None:
        """Give a new model its backbone's weights. It is skipped if `--weights` supplies all of those."""

    def initialise(self, model: Detector, census: BoxCensus) -> None:
        """Fit a new model's starting values to the training data, before `--weights` is applied."""

    def augment(
        self, image: np.ndarray, boxes: np.ndarray, labels: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Follows the built-in augmentation: (H, W, 3) uint8 RGB, (N, 4) pixel xyxy and (N,) classes."""
        return image, boxes, labels

    def lr_factor(self, parameter_name: str) -> float:
        """How much faster than `lr` a parameter learns. 0 freezes it."""
        return 1.0

    def build_optimizer(self, groups: list[dict[str, Any]]) -> Optimizer | None:
        """For PyTorch's parameter groups, which carry their weight decay. None leaves it to the `optimizer` setting."""
        return None

    def after_epoch(self, metrics: dict[str, Any], model: Detector, folder: Path) -> None:
        """On the first rank, once the epoch is saved: its line of metrics.jsonl, and the averaged model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds and self.patience:
            raise UserError("patience would let a fold's own images choose its model: leave it out with folds.")
        if hasattr(self, "loss_factor"):
            raise UserError("loss_factor is no longer called: weight the losses in your criterion, by batch.progress.")
