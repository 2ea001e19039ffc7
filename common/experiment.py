"""Every setting of a run, and the few methods through which a detector plugs into the shared code.

This module and its subclasses import torch only inside methods, so that `--help` answers at once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from common.errors import UserError

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

    from common.data.records import Record
    from common.detector import Criterion, Detector
    from common.engine.checkpoint import Checkpoint
    from common.engine.foreign import ForeignModel

STRIDE = 32
RUNTIME_SETTINGS = ("device", "precision", "workers", "cache_gb", "compile", "cuda_graphs")


@dataclass(kw_only=True, frozen=True)
class Experiment:
    # Data
    data: str = ""  # a data set's folder or data.yaml; with none, training is a demo
    backgrounds: str = ""  # a folder of defect-free images to add to the training set
    repeat: str = ""  # show rare classes more often: `auto`, or factors such as `Hole:2.3,Dent:1.5`
    validate_on: Literal["val", "test", "train"] = "val"  # the split that picks best.pt
    required_recall: float = 0.0  # each class's threshold has the best F1 among those with this recall
    split_seed: int = 0  # seeds the splits that we cut, apart from `seed` so that all seeds share them
    image_size: int | tuple[int, int] = 640  # a side, or HEIGHTxWIDTH; multiples of 32
    bit_depth: int | None = None  # how many bits 16-bit images use; auto finds it in the training data and keeps it
    stretch: bool = False  # stretch images to that size instead of padding them
    tile: int = 0  # cut images into tiles of this many pixels a side; 0 keeps them whole
    tile_overlap: float = 0.2  # the least share of a tile that its neighbour also covers

    # Augmentation
    mosaic: float = 1.0  # probability
    mixup: float = 0.15  # probability
    mosaic_off_epochs: int = 10  # the last epochs, with neither mosaic nor MixUp
    zoom: float = 0.5  # images are scaled by U(1 - zoom, 1 + zoom)
    shift: float = 0.1  # and moved by up to this share of their size
    hue: float = 0.015  # the largest turn of the hue circle
    saturation: float = 0.7  # gain of 1 ± this
    brightness: float = 0.4  # gain of 1 ± this
    flip_horizontal: float = 0.5  # probability
    flip_vertical: float = 0.0  # probability
    min_visible: float = 0.1  # a box is dropped once no more than this share of it is in view

    # Optimisation
    epochs: int = 200
    batch_size: int = 16  # images a device
    images_per_step: int = 64  # accumulate gradients up to this many images over all ranks; 0 never accumulates
    loss_reduction: Literal["sum", "mean"] = "sum"  # over the images of an optimiser step
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: float = 0.01
    final_lr: float = 0.01  # the share of lr at which the cosine ends; 1 keeps it constant
    momentum: float = 0.937  # Nesterov's for SGD and Muon, beta 1 for AdamW
    weight_decay: float = 5e-4  # on convolution and linear weights
    warmup_epochs: float = 3.0
    warmup_steps: int = 0  # in batches; the longer of the two warm-ups applies
    warmup_momentum: float = 0.8  # where SGD's momentum starts
    warmup_bias_lr: float = 0.1  # where the biases' learning rate starts
    clip_norm: float = 10.0
    ema_decay: float = 0.9999
    ema_ramp: float = 2000.0  # the decay at step t is ema_decay * (1 - exp(-t / ema_ramp))
    ema_horizon: float = 0.0  # if set, the average spans this share of the steps so far, whatever the run's length
    seed: int = 42

    # Runtime
    device: str = "auto"  # cpu, cuda, cuda:1, ...
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    workers: int | None = None  # loader processes a rank; auto fits them to the cores
    cache_gb: float = 8.0  # decoded images kept in memory, a rank; less if the machine is short of it
    compile: bool | None = None  # torch.compile; auto uses it for long runs on a GPU
    cuda_graphs: bool = True

    demo: ClassVar[dict[str, Any]] = {}  # the settings that cut a run down to a few minutes on two cores
    modules: ClassVar[tuple[str, ...]] = ()  # the classes whose cost the benchmark lists

    def build_model(self, num_classes: int) -> Detector:
        raise NotImplementedError

    def build_criterion(self) -> Criterion:
        raise NotImplementedError

    def initialise(self, model: Detector, records: list[Record]) -> None:
        """Prepare a new model for its first step. A model that is rebuilt from a checkpoint skips this."""

    def lr_factor(self, parameter_name: str) -> float:
        return 1.0

    def loss_factor(self, loss_name: str, progress: float) -> float:
        """For losses whose weight changes as `progress` goes from 0 to 1."""
        return 1.0

    def figures(self, model: Detector, images: Tensor, other: Detector | None) -> dict[str, Figure]:
        """The paper's own figures of a trained model, by name; `other` is a model to set beside it."""
        return {}

    @classmethod
    def adopt(cls, foreign: ForeignModel) -> Checkpoint | None:
        """Translate another framework's weights, if they belong to this family of detectors."""
        return None

    @property
    def size(self) -> tuple[int, int]:
        """The network's input as (height, width)."""
        return (self.image_size, self.image_size) if isinstance(self.image_size, int) else self.image_size

    def __post_init__(self) -> None:
        def require(names: str, rule: str, holds: Any) -> None:
            for name in names.split():
                if not holds(value := getattr(self, name)):
                    raise UserError(f"{name}={value}: it must be {rule}.")

        numbers = " ".join(field.name for field in fields(self) if type(getattr(self, field.name)) in (int, float))
        require(numbers, "a finite number, not below 0", lambda value: 0 <= value < math.inf)
        require("epochs batch_size lr clip_norm ema_ramp", "above 0", lambda value: value > 0)
        require(
            "mosaic mixup flip_horizontal flip_vertical shift required_recall",
            "at most 1",
            lambda value: value <= 1,
        )
        require("zoom tile_overlap min_visible momentum ema_decay", "below 1", lambda value: value < 1)
        require("bit_depth", "auto, or from 8 to 16", lambda value: value is None or 8 <= value <= 16)
        require("hue", "at most 0.4", lambda value: value <= 0.4)
        require("tile", f"0, or at least {STRIDE}", lambda value: value == 0 or value >= STRIDE)
        require(
            "image_size",
            f"a multiple of {STRIDE}, and at least {2 * STRIDE}",
            lambda _: all(side >= 2 * STRIDE and side % STRIDE == 0 for side in self.size),
        )
