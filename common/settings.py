"""The settings that all detectors share, in groups by how long they matter.

An experiment inherits from every group, so to its user they are flat; a function asks for the one that it needs.
The comment beside a setting is its entry in `--help`.
"""

import inspect
import math
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path, PurePath
from typing import Any, ClassVar, Literal

from common.errors import UserError
from common.overrides import extract, read_value
from common.values import AUTO, Size, as_word

STRIDE = 32  # of the coarsest feature map
INPUT_RULE = f"a multiple of {STRIDE}, and at least {2 * STRIDE}"


@dataclass(kw_only=True, frozen=True)
class Settings:
    """A group of settings. Values written in Python are checked just as typed ones are."""

    plannable: ClassVar[tuple[str, ...]] = ()  # the settings that may be AUTO until the data has been read

    def __post_init__(self) -> None:
        _refuse_undeclared(type(self))
        for key, value in vars(self).items():
            if isinstance(value, numbers.Number) and hasattr(value, "item"):  # NumPy's, which no checkpoint may hold
                value = value.item()
            if isinstance(value, str | int | float | PurePath):
                object.__setattr__(self, key, read_value(self, key, value))


def _refuse_undeclared(kind: type[Settings]) -> None:
    """A dataclass ignores a subclass's value for a field unless that subclass is a dataclass too, and annotates it."""
    for base in kind.__mro__:
        declared = inspect.get_annotations(base) if "__dataclass_fields__" in vars(base) else {}
        ignored = [name for name in names_of(kind) if name in vars(base) and name not in declared]
        if ignored:
            raise UserError(
                f"{base.__name__}.{ignored[0]} would be ignored. Pass it as {kind.__name__}({ignored[0]}=...), or give "
                "it a type and put @dataclass(kw_only=True, frozen=True) over the class."
            )


def is_open(settings: Settings, name: str) -> bool:
    """Whether it is left to the planner."""
    return name in settings.plannable and getattr(settings, name) == AUTO


def require(settings: Settings, names: str, rule: str, holds: Callable[[Any], bool]) -> None:
    for name in names.split():
        value = getattr(settings, name)
        if not (is_open(settings, name) or holds(value)):
            raise UserError(f"{name}={as_word(value)}: it must be {rule}.")


def require_non_negative(settings: Settings, group: type[Settings]) -> None:
    """For the numbers that `group` declares. A user's own may be anything."""
    names = [name for name in group.__annotations__ if type(getattr(settings, name)) in (int, float)]
    require(settings, " ".join(names), "a finite number, not below 0", lambda value: 0 <= value < math.inf)


def names_of(*groups: type[Settings]) -> list[str]:
    return [field.name for group in groups for field in fields(group)]


def _both_sides(size: Size) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _is_input_size(size: Size) -> bool:
    return all(side >= 2 * STRIDE and side % STRIDE == 0 for side in _both_sides(size))


@dataclass(kw_only=True, frozen=True)
class Preprocessing(Settings):
    """How an image becomes the model's input. It lasts as long as the model does."""

    image_size: Size = 640  # a side, or HEIGHTxWIDTH; multiples of 32
    bit_depth: int | None = None  # how many bits 16-bit images use; auto finds it in the training data and keeps it
    stretch: bool = False  # stretch images to that size instead of padding them
    tile: int = 0  # cut images into tiles of this many pixels a side; 0 keeps them whole
    tile_overlap: float = 0.2  # the least share of a tile that its neighbour also covers

    @property
    def size(self) -> tuple[int, int]:
        """The network's input as (height, width)."""
        if self.image_size == AUTO:
            raise UserError("image_size=auto is worked out when training reads its data. Here, give a size.")
        return _both_sides(self.image_size)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(self, Preprocessing)
        require(self, "image_size", INPUT_RULE, _is_input_size)
        require(self, "bit_depth", "auto, or from 8 to 16", lambda value: value is None or 8 <= value <= 16)
        require(self, "tile", f"0, or at least {STRIDE}", lambda value: value == 0 or value >= STRIDE)
        require(self, "tile_overlap", "below 1", lambda value: value < 1)


@dataclass(kw_only=True, frozen=True)
class Postprocessing(Settings):
    """How the model's candidates become detections."""

    nms_iou: float | None = None  # drop a box that overlaps a better one by this; auto is 0.7, or no NMS for DETRs
    max_detections: int | None = None  # in an image or tile; auto is 300, or twice the data's most boxes in one
    half_turn: bool = False  # also look at each image upside down, and average: more accurate, at half the speed

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self, "max_detections", "auto, or above 0", lambda value: value is None or value > 0)
        require(self, "nms_iou", "auto, or from 0 to 1", lambda value: value is None or 0 <= value <= 1)


@dataclass(kw_only=True, frozen=True)
class Wishes(Settings):
    """What the thresholds are chosen for."""

    max_false_rejects: float | None = None  # catch all that it can, rejecting at most this share of good parts
    min_caught: float | None = None  # catch this share of defective parts, rejecting as few good ones as it can
    required_recall: float = 0.0  # go by boxes: each class's threshold has the best F1 among those with this recall
    threshold_by: Literal["part", "box"] = "part"  # with none of those three; it is `box` if there are no good parts

    def __post_init__(self) -> None:
        super().__post_init__()
        shares = "max_false_rejects min_caught required_recall"
        require(self, shares, "a share from 0 to 1, such as 0.01", lambda value: value is None or 0 <= value <= 1)
        stated = [name for name in ("max_false_rejects", "min_caught") if getattr(self, name) is not None]
        if self.required_recall:
            stated.append("required_recall")
        elif self.threshold_by == "box":
            stated.append("threshold_by=box")
        if len(stated) > 1:
            raise UserError(f"{stated[0]} and {stated[1]} would each set the threshold: give one of them.")


@dataclass(kw_only=True, frozen=True)
class DataSettings(Wishes):
    """Which images train the model, and which choose its checkpoint and thresholds."""

    data: str = ""  # a data set's folder or data.yaml; with none, training is a demo
    more_data: tuple[str, ...] = ()  # further sets, joined to it by class name; a second --data sets this
    backgrounds: str = ""  # a folder of defect-free images to add to the training set
    repeat: str = ""  # show rare classes more often: `auto`, or factors such as `Hole:2.3,Dent:1.5`
    validate_on: Literal["val", "test", "train"] = "val"  # the split that picks best.pt
    folds: int = 0  # cross-validate: train a final model on train and val, and this many more to check it
    held_out_fold: int = 0  # train only the model that leaves out this fold, counted from 1
    group: str = ""  # images whose names agree in what this pattern captures stay in one split, as in `coil(\d+)`
    split_seed: int = 0  # seeds the splits that we cut, apart from `seed` so that all seeds share them

    @property
    def sources(self) -> list[Path]:
        return [Path(source) for source in (self.data, *self.more_data) if source]

    @property
    def wishes(self) -> Wishes:
        return extract(Wishes, vars(self))

    @property
    def is_final_of_folds(self) -> bool:
        return self.folds > 0 and not self.held_out_fold

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(self, DataSettings)
        require(self, "more_data", "given with `data`", lambda value: bool(self.data) or not value)
        require(self, "folds", "0, or at least 2", lambda value: value != 1)
        require(self, "held_out_fold", "at most `folds`", lambda value: value <= self.folds)
        require(self, "validate_on", "val, with folds", lambda value: value == "val" or not self.folds)
        try:
            re.compile(self.group)
        except re.error as error:
            raise UserError(f"group={self.group}: this is not a regular expression ({error}).") from None


@dataclass(kw_only=True, frozen=True)
class Augmentation(Settings):
    crop: Size = 0  # train on parts of this size, cut from the images once they fit image_size; 0 keeps them whole
    focus: float = 0.75  # the share of crops that are placed round a defect
    mosaic: float = 1.0  # probability; with crops, that a part with room to spare is halved for another
    mosaic_zoom: float = 1.0  # without crops, the scale of a mosaic's four images; 0.5 shows far more boxes
    mixup: float = 0.15  # probability
    mosaic_off_epochs: int = 10  # the last epochs, with neither mosaic nor MixUp
    mosaic_until: float = 1.0  # or both end after this share of the run, if that comes first
    zoom: float = 0.5  # images are scaled by U(1 - zoom, 1 + zoom)
    shift: float = 0.1  # and moved by up to this share of their size; a crop passes their edge by as much of its own
    aspect: float = 0.0  # one side is stretched, and the other squeezed, by a factor of up to 1 + this
    hue: float = 0.015  # the largest turn of the hue circle
    saturation: float = 0.7  # gain of 1 ± this
    brightness: float = 0.4  # gain of 1 ± this
    contrast: float = 0.0  # gain of 1 ± this, about the mean
    flip_horizontal: float = 0.5  # probability
    flip_vertical: float = 0.0  # probability
    quarter_turns: float = 0.0  # probability of a turn by 90, 180 or 270 degrees
    rotation: float = 0.0  # a further turn of up to this many degrees; a box grows to enclose its turned self
    blur: float = 0.0  # Gaussian blur, with a sigma of up to this many pixels
    noise: float = 0.0  # Gaussian noise, with a sigma of up to this share of full white
    min_visible: float = 0.1  # a box is dropped once no more than this share of it is in view

    @property
    def crop_size(self) -> tuple[int, int] | None:
        return _both_sides(self.crop) if self.crop else None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(self, Augmentation)
        require(self, "crop", f"0, or {INPUT_RULE}", lambda value: value == 0 or _is_input_size(value))
        shares = "focus mosaic mosaic_until mixup flip_horizontal flip_vertical quarter_turns shift noise"
        require(self, shares, "at most 1", lambda value: value <= 1)
        require(self, "zoom contrast min_visible", "below 1", lambda value: value < 1)
        require(self, "mosaic_zoom", "from 0.25 to 2", lambda value: 0.25 <= value <= 2)
        require(self, "hue", "at most 0.4", lambda value: value <= 0.4)
        require(self, "rotation", "at most 180", lambda value: value <= 180)


@dataclass(kw_only=True, frozen=True)
class Optimisation(Settings):
    """The schedule, which is the same on any number of devices."""

    epochs: int = 200
    epoch_steps: int = 0  # batches an epoch; 0 shows each image once
    minutes: float | None = None  # the effort, from which epochs=auto and epoch_steps=auto are set; auto is 10
    patience: int = 0  # stop once this many epochs have passed without a new best; 0 never stops early
    batch_size: int = 16  # images a batch, which the ranks share out
    images_per_step: int = 64  # accumulate batches up to this many images an update; 0 never accumulates
    loss_reduction: Literal["sum", "mean"] = "sum"  # over the images of an update
    freeze: str = ""  # parts of the model that do not learn, such as `backbone` or `backbone.[0-4],neck.*.fsf`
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
    ema_ramp: float = 2000.0  # the decay at update t is ema_decay * (1 - exp(-t / ema_ramp))
    ema_horizon: float = 0.0  # if set, the average spans this share of the updates so far, whatever the run's length
    seed: int = 42

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(self, Optimisation)
        require(self, "epochs batch_size lr clip_norm ema_ramp", "above 0", lambda value: value > 0)
        require(self, "minutes", "auto, or above 0", lambda value: value is None or value > 0)
        require(self, "momentum ema_decay", "below 1", lambda value: value < 1)


@dataclass(kw_only=True, frozen=True)
class RuntimeSettings(Settings):
    """Where and how fast a job runs. These last for one launch."""

    device: str = "auto"  # cpu, cuda, cuda:1, ...
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    workers: int | None = None  # loader processes a rank; auto fits them to the cores
    cache_gb: float = 8.0  # of decoded images in memory, a rank; the rest go to a temporary file. 0 keeps none
    sync_batchnorm: bool | None = None  # over the ranks; auto does so when each has under 16 images of a batch
    compile: bool | None = None  # torch.compile, which takes minutes to start; auto leaves it off
    cuda_graphs: bool | None = None  # auto uses them for our own models, on one GPU and without torchrun

    def __post_init__(self) -> None:
        super().__post_init__()
        require_non_negative(self, RuntimeSettings)
