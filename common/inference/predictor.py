"""Images to detections in their own coordinates. Validation, evaluation and prediction all go through here."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy.special import expit, logit

from common.data.decoding import UnreadableImage
from common.data.images import FILL, HELD_BYTES, fitted_size, map_ahead, resize, to_eight_bits
from common.data.records import Detections
from common.data.tiles import Window, tile_windows
from common.errors import UserError
from common.inference.live import is_live
from common.inference.loading import open_network
from common.inference.network import MIN_SCORE, HalfPrecision, Network, select
from common.inference.onnx import EndToEnd
from common.inference.seams import merge_tiles
from common.inference.sources import Colour, Frame, Source, frames
from common.settings import Preprocessing
from common.store.blueprint import Supplied
from common.store.description import Description

CLOSE_CALL = 0.25  # in logits, from a threshold; half precision moves a score by less


@dataclass
class Prediction:
    """What was found in one image, best first. If it is unreadable, `error` says why and the rest raises."""

    frame: Frame
    classes: list[str]
    image: np.ndarray | None = None  # (H, W, 3) RGB
    error: str | None = None
    _detections: Detections | None = field(default=None, repr=False)

    @property
    def detections(self) -> Detections:
        """An unreadable image must never pass for one without defects."""
        if self._detections is None:
            raise UserError(self.error)
        return self._detections

    @property
    def verdict(self) -> Literal["pass", "fail", "error"]:
        """Any detection fails a part."""
        if self._detections is None:
            return "error"
        return "fail" if len(self._detections.labels) else "pass"

    @property
    def boxes(self) -> np.ndarray:
        return self.detections.boxes

    @property
    def scores(self) -> np.ndarray:
        return self.detections.scores

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.detections.labels]

    @property
    def image_bytes(self) -> int:
        return 0 if self.image is None else self.image.nbytes

    def draw(self) -> np.ndarray:
        """An RGB copy of the image with the detections and the verdict on it."""
        from common.data.draw import draw_boxes, stamp

        if self.image is None:
            raise UserError(self.error)
        picture = draw_boxes(self.image, self.boxes, self.detections.labels, self.classes, self.scores)
        stamp(picture, passed=self.verdict == "pass")
        return picture


@dataclass
class View:
    """An image or one of its tiles, fitted to the network's input."""

    pixels: np.ndarray
    window: Window
    placed: Window  # where it lies in `pixels`

    @classmethod
    def of(cls, image: np.ndarray, window: Window, settings: Preprocessing) -> "View":
        part = image[window[1] : window[3], window[0] : window[2]]
        height, width = fitted_size(part.shape[:2], settings.size, settings.stretch)
        top, left = (settings.size[0] - height) // 2, (settings.size[1] - width) // 2
        pixels = np.full((*settings.size, 3), FILL, np.uint8)
        pixels[top : top + height, left : left + width] = resize(part, (height, width))
        return cls(pixels, window, (left, top, left + width, top + height))

    def to_image(self, rows: np.ndarray) -> np.ndarray:
        """Map rows that start with a box back to the image; those that lie wholly in the padding are dropped."""
        (low, high), (start, end) = np.reshape(self.window, (2, 2)), np.reshape(self.placed, (2, 2))
        corners = ((rows[:, :4].reshape(-1, 2, 2) - start) * ((high - low) / (end - start)) + low).clip(low, high)
        rows[:, :4] = corners.reshape(-1, 4)
        return rows[(rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])]


def require_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"The threshold must lie between 0 and 1, not {threshold}.")


class Predictor:
    """
    predictor = Predictor.load("best.pt")
    for prediction in predictor("photos/"):
        print(prediction.frame.name, prediction.names, prediction.boxes, prediction.scores)
    """

    def __init__(self, network: Network | EndToEnd, description: Description, batch_size: int) -> None:
        self.network = network
        self.preprocessing = description.preprocessing
        self.nms_iou = description.nms_iou
        self.max_detections = description.max_detections
        self.classes = description.classes
        self.category_ids = description.category_ids
        self.thresholds = list(description.thresholds)
        self.batch_size = batch_size
        self.least_score = max(self.thresholds) if isinstance(network, EndToEnd) else 0.0  # down to which it finds all

    @classmethod
    def load(cls, weights: str | Path, own: Supplied = None, **settings: Any) -> "Predictor":
        """From a checkpoint or an exported .onnx file, with settings such as `tile=512` or `device="cpu"`.

        `own` is the experiment or its file, needed only if it changed the model.
        """
        network, checkpoint, batch_size, _ = open_network(Path(weights), own, settings)
        return cls(network, checkpoint.description, batch_size)

    def __call__(self, source: Source, threshold: float | None = None, colour: Colour = None) -> Iterator[Prediction]:
        """A prediction for each image or video frame, lazily and in order, at the stored thresholds by default.

        `colour` says in which order a colour array has its channels: "rgb", or "bgr" as OpenCV gives them. A camera's
        number or a stream's address gives its newest frame each time, until it fails.
        """
        thresholds = self.thresholds if threshold is None else self.for_all_classes(threshold)
        if is_live(source):  # one at a time: a frame that waited for a batch would be stale
            return (prediction for frame in frames(source) for prediction in self._stream([frame], thresholds))
        return self._stream(frames(source, colour), thresholds)

    def for_all_classes(self, threshold: float) -> list[float]:
        require_threshold(threshold)
        if threshold < self.least_score:
            raise UserError(
                f"This export has a threshold of {self.least_score:.3f} built in, and cannot go lower. "
                f"Export again what evaluate --threshold {threshold} --calibrate NEW.pt saves."
            )
        return [threshold] * len(self.classes)

    def all_detections(self, paths: Iterable[Path]) -> list[Detections]:
        """Everything down to the lowest score, as AP needs it."""
        stream = self._stream(map(Frame.of_file, paths), self.thresholds, keeps_all=True)
        return [prediction.detections for prediction in stream]

    def _stream(
        self, inputs: Iterable[Frame], thresholds: list[float], keeps_all: bool = False
    ) -> Iterator[Prediction]:
        if isinstance(self.network, EndToEnd):
            return self._end_to_end(self.network, inputs, thresholds)
        return self._in_batches(self.network, inputs, thresholds, keeps_all)

    def _end_to_end(self, network: EndToEnd, inputs: Iterable[Frame], thresholds: list[float]) -> Iterator[Prediction]:
        for prediction in map_ahead(self._read, inputs, ahead=2):
            if prediction.image is not None:
                prediction._detections = network(prediction.image).above(thresholds)
            yield prediction

    def _in_batches(
        self, network: Network, inputs: Iterable[Frame], thresholds: list[float], keeps_all: bool
    ) -> Iterator[Prediction]:
        doubtful, sure = (expit(logit(thresholds) + margin).tolist() for margin in (-CLOSE_CALL, CLOSE_CALL))
        # Faint pieces can take part in a merge, so tiles are thresholded only afterwards.
        floor = MIN_SCORE if keeps_all or self.preprocessing.tile else max(MIN_SCORE, min(doubtful) - 1e-6)
        for prediction, views, tables in self._detect_all(network, inputs, floor):
            if views:
                found = _joined(tables, views)
                is_close_call = len(found.above(doubtful).labels) and not len(found.above(sure).labels)
                if is_close_call and isinstance(network, HalfPrecision):
                    found = _joined([self._detect(network.exact, [view], floor)[0] for view in views], views)
                prediction._detections = found if keeps_all else found.above(thresholds)
            yield prediction

    def _detect_all(
        self, network: Network, inputs: Iterable[Frame], floor: float
    ) -> Iterator[tuple[Prediction, list[View], list[np.ndarray]]]:
        """Each image with the rows of each of its views. Batches are filled across images."""
        ahead = 2 if self.preprocessing.tile else 2 * self.batch_size
        prepared = map_ahead(self._prepare, inputs, ahead, weigh=lambda result: result[0].image_bytes)
        waiting: deque[tuple[Prediction, list[View]]] = deque()
        results: deque[np.ndarray] = deque()

        def views() -> Iterator[View]:
            for prediction, its_views in prepared:
                waiting.append((prediction, its_views))
                yield from its_views

        def next_batch() -> list[View]:
            """A short one if its images are large; but of few lengths, since a GPU captures a graph for each."""
            batch = []
            for view in upcoming:
                batch.append(view)
                held = sum(prediction.image_bytes for prediction, _ in list(waiting)[:-1])
                if len(batch) == self.batch_size or (held > HELD_BYTES and len(batch).bit_count() == 1):
                    break
            return batch

        upcoming = views()
        while True:
            batch = next_batch()
            if not batch and not waiting:
                return
            if batch:
                results.extend(self._detect(network, batch, floor))
            while waiting and len(waiting[0][1]) <= len(results):
                prediction, its_views = waiting.popleft()
                yield prediction, its_views, [results.popleft() for _ in its_views]

    def _detect(self, network: Network, batch: list[View], floor: float) -> list[np.ndarray]:
        candidates = network(torch.from_numpy(np.stack([view.pixels for view in batch])))
        tables = select(*candidates, self.nms_iou, floor, self.max_detections)
        return [view.to_image(table.numpy()) for view, table in zip(batch, tables)]

    def _read(self, frame: Frame) -> Prediction:
        try:
            return Prediction(frame, self.classes, to_eight_bits(frame.read(), self.preprocessing.bit_depth))
        except UnreadableImage as error:
            return Prediction(frame, self.classes, error=str(error))

    def _prepare(self, frame: Frame) -> tuple[Prediction, list[View]]:
        prediction = self._read(frame)
        image = prediction.image
        if image is None:
            return prediction, []
        windows = tile_windows(image.shape[:2], self.preprocessing.tile, self.preprocessing.tile_overlap)
        return prediction, [View.of(image, window, self.preprocessing) for window in windows]


def _joined(tables: list[np.ndarray], views: list[View]) -> Detections:
    return Detections.of(merge_tiles(tables, [view.window for view in views]))
