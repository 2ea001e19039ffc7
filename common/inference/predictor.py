"""Images to detections in their own coordinates. Validation, evaluation and prediction all go through here."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.data.images import FILL, UnreadableImage, fitted_size, map_ahead, resize, to_eight_bits
from common.data.records import Detections
from common.data.tiles import Window, tile_windows
from common.detector import Detector
from common.engine.runtime import Runtime
from common.errors import UserError
from common.evaluation.operating import DEFAULT_THRESHOLD
from common.experiment import Experiment
from common.inference.network import MIN_SCORE, Network, deploy, select
from common.inference.seams import merge_tiles
from common.inference.sources import Frame, Source, frames
from common.settings import as_word

CPU_BATCH_PIXELS = 16 * 224 * 224  # larger batches fall out of a CPU's cache


@dataclass
class Prediction:
    """What was found in one image, best first. If it could not be read, `error` says why and there are no boxes."""

    frame: Frame
    detections: Detections
    classes: list[str]
    image: np.ndarray | None = None  # (H, W, 3) RGB
    error: str | None = None

    @property
    def boxes(self) -> np.ndarray:
        return self.detections.boxes

    @property
    def scores(self) -> np.ndarray:
        return self.detections.scores

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.detections.labels]

    def draw(self) -> np.ndarray:
        """An RGB copy of the image with the detections on it."""
        from common.plots.draw import draw_boxes

        if self.image is None:
            raise UserError(self.error)
        return draw_boxes(self.image, self.boxes, self.detections.labels, self.classes, self.scores)


@dataclass
class View:
    """An image or one of its tiles, fitted to the network's input."""

    pixels: np.ndarray
    window: Window
    placed: Window  # where it lies in `pixels`

    @classmethod
    def of(cls, image: np.ndarray, window: Window, experiment: Experiment) -> "View":
        part = image[window[1] : window[3], window[0] : window[2]]
        height, width = fitted_size(part.shape[:2], experiment.size, experiment.stretch)
        top, left = (experiment.size[0] - height) // 2, (experiment.size[1] - width) // 2
        pixels = np.full((*experiment.size, 3), FILL, np.uint8)
        pixels[top : top + height, left : left + width] = resize(part, (height, width))
        return cls(pixels, window, (left, top, left + width, top + height))

    def to_image(self, rows: np.ndarray) -> np.ndarray:
        """Map rows that start with a box back to the image; those that lie wholly in the padding are dropped."""
        (low, high), (start, end) = np.reshape(self.window, (2, 2)), np.reshape(self.placed, (2, 2))
        corners = ((rows[:, :4].reshape(-1, 2, 2) - start) * ((high - low) / (end - start)) + low).clip(low, high)
        rows[:, :4] = corners.reshape(-1, 4)
        return rows[(rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])]


@dataclass
class Predictor:
    """
    predictor = Predictor.load("best.pt")
    for prediction in predictor("photos/"):
        print(prediction.frame.name, prediction.names, prediction.boxes, prediction.scores)
    """

    network: Network
    nms_iou: float | None
    experiment: Experiment
    classes: list[str]
    thresholds: list[float]
    batch_size: int

    @classmethod
    def of(
        cls,
        model: Detector,
        experiment: Experiment,
        classes: list[str],
        runtime: Runtime,
        thresholds: Sequence[float] = (),
        lasting: bool = False,
    ) -> "Predictor":
        """Compiling and capturing are worth their start-up only for a `lasting` predictor."""
        network = deploy(model, runtime, lasting and bool(experiment.compile), lasting and experiment.cuda_graphs)
        thresholds = thresholds_of(thresholds, classes)
        return cls(network, model.nms_iou, experiment, classes, thresholds, batch_size_for(experiment, runtime.on_gpu))

    @classmethod
    def load(cls, weights: str | Path, own: Experiment | None = None, **settings: Any) -> "Predictor":
        """From a checkpoint or an exported .onnx file. `settings` are an experiment's, such as `tile=512`."""
        from common.inference.loading import load_predictor

        words = [f"{key}={as_word(value)}" for key, value in settings.items()]
        return load_predictor(Path(weights), own, words)[0]

    def __call__(self, source: Source, threshold: float | None = None) -> Iterator[Prediction]:
        """A prediction for each image or video frame, lazily and in order, at the stored thresholds by default."""
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"The threshold must lie between 0 and 1, not {threshold}.")
        thresholds = self.thresholds if threshold is None else [threshold] * len(self.classes)
        return self._stream(frames(source), thresholds)

    def all_detections(self, paths: Iterable[Path]) -> list[Detections]:
        """Everything down to the lowest score, as AP needs it."""
        detections = []
        for prediction in self._stream(map(Frame.of_file, paths), [0.0] * len(self.classes)):
            if prediction.error:
                raise UserError(prediction.error)
            detections.append(prediction.detections)
        return detections

    def _stream(self, inputs: Iterable[Frame], thresholds: list[float]) -> Iterator[Prediction]:
        # Faint pieces can take part in a merge, so tiles are thresholded only afterwards.
        floor = MIN_SCORE if self.experiment.tile else max(MIN_SCORE, min(thresholds) - 1e-6)
        prepared = map_ahead(self._prepare, inputs, ahead=2 if self.experiment.tile else 2 * self.batch_size)
        waiting: deque[tuple[Prediction, list[View]]] = deque()
        results: deque[np.ndarray] = deque()

        def views() -> Iterator[View]:
            for prediction, own in prepared:
                waiting.append((prediction, own))
                yield from own

        upcoming = views()
        while (batch := list(itertools.islice(upcoming, self.batch_size))) or waiting:
            if batch:
                candidates = self.network(torch.from_numpy(np.stack([view.pixels for view in batch])))
                tables = select(*candidates, self.nms_iou, floor)
                results.extend(view.to_image(table.numpy()) for view, table in zip(batch, tables))
            while waiting and len(waiting[0][1]) <= len(results):
                prediction, own = waiting.popleft()
                if own:
                    rows = merge_tiles([results.popleft() for _ in own], [view.window for view in own])
                    prediction.detections = Detections.of(rows).above(thresholds)
                yield prediction

    def _prepare(self, frame: Frame) -> tuple[Prediction, list[View]]:
        prediction = Prediction(frame, Detections.of(np.empty((0, 6), np.float32)), self.classes)
        try:
            prediction.image = image = to_eight_bits(frame.read(), self.experiment.bit_depth)
        except UnreadableImage as error:
            prediction.error = str(error)
            return prediction, []
        windows = tile_windows(image.shape[:2], self.experiment.tile, self.experiment.tile_overlap)
        return prediction, [View.of(image, window, self.experiment) for window in windows]


def thresholds_of(stored: Sequence[float], classes: list[str]) -> list[float]:
    """Another framework's checkpoint has none."""
    return list(stored) or [DEFAULT_THRESHOLD] * len(classes)


def batch_size_for(experiment: Experiment, on_gpu: bool) -> int:
    fitting = max(1, CPU_BATCH_PIXELS // (experiment.size[0] * experiment.size[1]))
    return experiment.batch_size if on_gpu else min(experiment.batch_size, fitting)
