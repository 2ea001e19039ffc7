"""Working out the settings that are `auto` from the data and the device. docs/plan.md states the rules in words.

The rules run in order, and each sees what the user and the earlier ones have set. None of them reads a clock or an
image's pixels, so the same labels give the same plan.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.data.records import Record
from common.data.survey import Survey
from common.data.tiles import tile_windows
from common.experiment import Choice, Experiment, Outlook
from common.settings import STRIDE, Preprocessing, is_open
from common.training.scaling import LEAST_LONG_SIDE, Scaling, choose_scaling
from common.values import AUTO

LEAST_CROP, MOST_CROP = 128, 640
WHOLE_ABOVE = 0.625  # the share of an image from which a crop takes all of it
WHOLE_IF_PLENTY = 0.25  # the same where defects are plenty: what lies round them is then worth more than the time
MOST_PIXELS = 2048 * 2048  # that the network takes at once; beyond this, memory and time call for tiles
TILE_INPUT = 1024
FOCUS = 0.75
PASSES = 12  # over whole images; if the time allows fewer, the images shrink,
MOST_HURRIED = 0.6  # but to no less than this share of their sides,
HURRIED_DEFECT = 5  # nor the small defects below this many pixels
FEW_DEFECTS = 2000  # with more, variety matters less than time
DEFAULT_MINUTES = 10.0
VALIDATION_SHARE = 0.06  # of the time, at most, unless a single pass takes more


class Device(NamedTuple):
    name: str
    ample_defect: int  # the size in pixels beyond which more detail does not repay its time
    batch_pixels: int
    batch_multiple: int  # so that the usual numbers of ranks divide a batch
    step_seconds: float  # whatever the batch's size
    training_rate: float  # pixels a second
    validation_rate: float


CPU = Device("two cores", 24, 400_000, 4, step_seconds=0.06, training_rate=3.1e6, validation_rate=9e6)
GPU = Device("a GPU", 40, 1_600_000, 8, step_seconds=0.05, training_rate=20e6, validation_rate=40e6)  # estimated


@dataclasses.dataclass
class Planner:
    experiment: Experiment
    training: Sequence[Record]
    validation: Sequence[Record]
    classes: list[str]
    on_gpu: bool
    reasons: dict[str, str] = dataclasses.field(default_factory=dict, init=False)
    _surveys: dict[int, Survey] = dataclasses.field(default_factory=dict, init=False)  # by tile size

    def settle(self, offline: bool = False, start: dict[str, Any] | None = None) -> tuple[Experiment, dict[str, str]]:
        """The experiment with nothing left `auto`, and the reason for each value that was chosen."""
        if not any(is_open(self.experiment, name) for name in self.experiment.plannable):
            return self.experiment, {}
        self._apply(self.tile, self.image_size)
        outlook = Outlook(self._survey().smallest(self.experiment.size).size, self.on_gpu, offline, start or {})
        for name, choice in self.experiment.plan_model(outlook).items():
            self._take(name, choice)
        self._hurry()
        self._apply(self.crop, self.mosaic, self.focus, self.quarter_turns)
        self._apply(self.batch_size, self.epoch_steps, self.epochs)
        return self.experiment, self.reasons

    def tile(self) -> Choice:
        if self.experiment.image_size != AUTO:
            return Choice(0, "images are fitted whole to the given image_size")
        factor = self._scaling().factor
        height, width = self._survey().shape * factor
        if height * width <= MOST_PIXELS:
            return Choice(0, "the network can take an image whole")
        side = max(STRIDE, round(TILE_INPUT / factor))
        return Choice(side, f"the defects need {height:.0f}×{width:.0f} px, which is too much to take at once")

    def image_size(self) -> Choice:
        shape = self._survey().shape
        factor, reason = self._scaling()
        most = math.sqrt(MOST_PIXELS / shape.prod())
        if factor > most:
            factor, reason = most, "the most that the network takes at once; tile=auto would keep more detail"
        return Choice(_as_input(shape * factor), f"height×width; {reason}")

    def crop(self) -> Choice:
        frame = self.experiment.size
        largest = self._survey().largest(frame)
        side = min(max(STRIDE * math.ceil(largest / STRIDE), LEAST_CROP), MOST_CROP)
        crop = min(side, frame[0]), min(side, frame[1])
        reason = f"the large defects are {largest:.0f} px long"
        share = math.prod(crop) / math.prod(frame)
        if share > WHOLE_ABOVE or (share >= WHOLE_IF_PLENTY and len(self._survey().labels) >= FEW_DEFECTS):
            return Choice(frame, f"{reason}, so a crop would save little")
        return Choice(crop, f"{reason}, so they are learnt in parts" if largest > MOST_CROP else reason)

    def mosaic(self) -> Choice:
        if self.experiment.sample_size == self.experiment.size:
            return Choice(0.0, "a sample is one whole image")
        return Choice(1.0, "crops round small defects share a sample")

    def focus(self) -> Choice:
        if not self.experiment.crop:
            return Choice(0.0, "without crops, all images are shown alike")
        if self.experiment.sample_size != self.experiment.size:
            return Choice(FOCUS, "this share of the crops lies round a defect; the others fall anywhere")
        good = self._survey().good_share
        if good <= 1 - FOCUS:
            return Choice(0.0, f"{1 - good:.0%} of the images have a defect, so none needs favouring")
        return Choice(
            round(1 - (1 - FOCUS) / good, 2), f"good parts are {good:.0%} of the images, but get 25% of a batch"
        )

    def quarter_turns(self) -> Choice:
        survey = self._survey()
        height, width = self.experiment.sample_size
        if not (self.experiment.flip_horizontal and self.experiment.flip_vertical):
            return Choice(0.0, "a flip is switched off, so direction matters")
        if aligned := survey.aligned():
            return Choice(0.0, f"the {aligned} boxes are nearly all wide, or all tall, so direction may matter")
        if len(survey.labels) >= FEW_DEFECTS:
            return Choice(0.0, f"{len(survey.labels):,} defects are varied enough")
        if height != width:
            return Choice(0.0, "a sample is not square")
        return Choice(0.75, f"{len(survey.labels):,} defects are few, and no class is nearly always wide, or tall")

    def batch_size(self) -> Choice:
        multiple = self._device.batch_multiple
        fitting = self._device.batch_pixels / math.prod(self.experiment.sample_size)
        count = multiple * max(1, round(min(fitting, 64) / multiple))
        return Choice(count, f"about {self._device.batch_pixels / 1e6:.1f} million pixels a step")

    def epoch_steps(self) -> Choice:
        settings = self.experiment
        if settings.epochs == AUTO or settings.minutes is not None:
            epochs = self._validations() if settings.epochs == AUTO else settings.epochs
            steps = max(1, round(self._training_seconds(epochs) / self._step_seconds() / epochs))
            return Choice(steps, self._effort(epochs, steps))
        if settings.sample_size == settings.size:
            return Choice(0, "epochs is given, so an epoch shows each image once")
        crops = len(self._survey().sizes) * math.prod(settings.size) / math.prod(settings.sample_size)
        return Choice(math.ceil(crops / settings.batch_size), "epochs is given, so an epoch has the images' pixels")

    def epochs(self) -> Choice:
        if "epoch_steps" in self.reasons:  # which has just been fitted to this count
            return Choice(self._validations(), f"each ends by scoring {len(self.validation)} validation images")
        steps = self.experiment.epoch_steps or math.ceil(len(self._survey().sizes) / self.experiment.batch_size)
        epochs = max(1, round(60 * self._minutes / (steps * self._step_seconds() + self._validation_seconds())))
        return Choice(epochs, self._effort(epochs, steps))

    def _hurry(self) -> None:
        """With more whole images than the time can show, seeing them more often is worth more than their detail."""
        settings, survey = self.experiment, self._survey()
        is_ours = "image_size" in self.reasons and is_open(settings, "crop") and is_open(settings, "epochs")
        if not is_ours or len(survey.labels) < FEW_DEFECTS or self.crop().value != settings.size:
            return
        pixels = 60 * self._minutes * self._device.batch_pixels / self._seconds_for(self._device.batch_pixels)
        passes = pixels / (len(survey.sizes) * math.prod(settings.size))
        least = MOST_HURRIED, HURRIED_DEFECT / survey.smallest(settings.size).size, LEAST_LONG_SIDE / max(settings.size)
        size = _as_input(np.array(settings.size) * min(1, max(math.sqrt(passes / PASSES), *least)))
        if size != settings.size:
            self.experiment = dataclasses.replace(settings, image_size=size)
            too_many = "at {}×{}, the time would show each image only {:.1f} times".format(*settings.size, passes)
            self.reasons["image_size"] = f"height×width; {too_many}"
            self._take("crop", Choice(size, "the large defects are too long for a crop to save much"))
            self._take("mosaic", Choice(0.5, "so that a step shows more of the images"))

    def _scaling(self) -> Scaling:
        return choose_scaling(self._survey(), self._device.ample_defect, self.experiment.finest_cell)

    def _validations(self) -> int:
        """One a minute, or as many as fit their share of the time."""
        affordable = VALIDATION_SHARE * 60 * self._minutes / self._validation_seconds()
        return max(1, round(min(self._minutes, affordable)))

    def _training_seconds(self, epochs: int) -> float:
        """What validation leaves, but at least half of the time. The report scores those images once more."""
        seconds = 60 * self._minutes
        return max(seconds - (epochs + 1) * self._validation_seconds(), seconds / 2)

    def _effort(self, epochs: int, steps: int) -> str:
        training = epochs * steps * self._step_seconds() / 60
        validation = (epochs + 1) * self._validation_seconds() / 60
        times = f"about {training:.1f} minutes on {self._device.name}, and {validation:.1f} to validate"
        return f"{epochs * steps:,} steps in all: {times}"

    def _step_seconds(self) -> float:
        return self._seconds_for(self.experiment.batch_size * math.prod(self.experiment.sample_size))

    def _seconds_for(self, pixels: int) -> float:
        return self._device.step_seconds + self._level_cost() * pixels / self._device.training_rate

    def _validation_seconds(self) -> float:
        settings = self.experiment
        views = sum(len(tile_windows(record.size, settings.tile, settings.tile_overlap)) for record in self.validation)
        pixels = max(1, views) * (2 if settings.half_turn else 1) * math.prod(settings.size)
        return self._level_cost() * pixels / self._device.validation_rate

    def _level_cost(self) -> float:
        return 1.35 if self.experiment.finest_cell < 8 else 1.0

    def _survey(self) -> Survey:
        settings = self.experiment
        tile = 0 if settings.tile == AUTO else settings.tile
        if tile not in self._surveys:
            cutting = Preprocessing(tile=tile, tile_overlap=settings.tile_overlap, stretch=settings.stretch)
            self._surveys[tile] = Survey(self.training, self.classes, cutting)
        return self._surveys[tile]

    def _apply(self, *rules: Callable[[], Choice]) -> None:
        """A rule has the name of its setting."""
        for rule in rules:
            if is_open(self.experiment, rule.__name__):
                self._take(rule.__name__, rule())

    def _take(self, name: str, choice: Choice) -> None:
        if is_open(self.experiment, name):
            self.experiment = dataclasses.replace(self.experiment, **{name: choice.value})
            self.reasons[name] = choice.reason

    @property
    def _device(self) -> Device:
        return GPU if self.on_gpu else CPU

    @property
    def _minutes(self) -> float:
        return self.experiment.minutes or DEFAULT_MINUTES


def _as_input(shape: np.ndarray) -> tuple[int, int]:
    height, width = (max(2 * STRIDE, STRIDE * round(side / STRIDE)) for side in shape.tolist())
    return height, width
