"""Writing predictions as they come: JSON, CSV, YOLO text, and annotated images and videos."""

import contextlib
import csv
import itertools
import json
import os
import types
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.data.images import encode_annotated, map_ahead
from common.files import open_atomically, write_atomically
from common.inference.predictor import Prediction
from common.inference.videos import VideoWriter
from common.text import spreadsheet_text

Entry = dict[str, Any]  # of one image in predictions.json


def output_names(files: list[Path]) -> dict[Path, Path]:
    """A name without a suffix for each file's outputs: its path below the folder that all share, made unique."""
    absolute = [Path(os.path.abspath(file)) for file in files]
    shared = os.path.commonpath([file.parent for file in absolute])
    names, taken = {}, set()
    for file, path in zip(files, absolute):
        path = path.relative_to(shared)
        options = itertools.chain([path.with_suffix(""), path], (Path(f"{path}-{n}") for n in itertools.count(2)))
        names[file] = next(name for name in options if str(name).casefold() not in taken)
        taken.add(str(names[file]).casefold())
    return names


def write_predictions(
    predictions: Iterable[Prediction], names: dict[Path, Path], out: Path, formats: Collection[str], ids: list[int]
) -> Generator[Prediction, None, None]:
    """Passes the predictions on. A file is whole or absent: after an interrupt, the listings hold what was done."""

    def write_own_files(prediction: Prediction) -> tuple[Prediction, np.ndarray | None]:
        """Returns the picture too, if it is to go into a video."""
        frame, image = prediction.frame, prediction.image
        if image is None or frame.path is None:
            return prediction, None
        name = names[frame.path] if frame.number is None else names[frame.path] / f"{frame.number:06}"
        if "yolo" in formats:
            write_atomically(out / "labels" / f"{name}.txt", _yolo_rows(prediction, image), durable=False)
        if "images" in formats and not frame.rate:
            write_atomically(out / "images" / f"{name}.jpg", encode_annotated(prediction.draw()), durable=False)
        return prediction, prediction.draw() if "images" in formats and frame.rate else None

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as current_video:
        listings = [stack.enter_context(listing(out)) for kind, listing in LISTINGS.items() if kind in formats]
        for prediction, picture in map_ahead(write_own_files, predictions, ahead=4):
            entry = _entry(prediction, ids)
            for add in listings:
                add(entry)
            frame = prediction.frame
            if picture is not None and frame.path:
                if frame.number == 0:
                    current_video.close()
                    video = VideoWriter(out / "images" / f"{names[frame.path]}.mp4", frame.rate, picture.shape)
                    current_video.callback(video.close)
                video.write(picture)
            yield prediction


@contextlib.contextmanager
def _listing(path: Path, start: str, ending: str) -> Iterator[Callable[[str], object]]:
    """An interrupt keeps it, properly ended. A failure to write, here or elsewhere, leaves none."""
    interrupt: BaseException | None = None
    with open_atomically(path) as file:

        def write(text: str) -> None:
            file.write(text.encode("utf-8", "backslashreplace"))

        write(start)
        try:
            yield write
        except (KeyboardInterrupt, GeneratorExit) as error:
            interrupt = error
        write(ending)
    if interrupt:
        raise interrupt


@contextlib.contextmanager
def _json_listing(out: Path) -> Iterator[Callable[[Entry], object]]:
    separators = itertools.chain(["\n"], itertools.repeat(",\n"))
    with _listing(out / "predictions.json", "[", "\n]\n") as write:
        yield lambda entry: write(next(separators) + json.dumps(entry, ensure_ascii=False))


@contextlib.contextmanager
def _csv_listing(out: Path) -> Iterator[Callable[[Entry], object]]:
    heading = "\ufefffile,frame,class,score,x0,y0,x1,y1,error\r\n"  # the mark makes Excel read it as UTF-8
    with _listing(out / "predictions.csv", heading, "") as write:
        sheet = csv.writer(types.SimpleNamespace(write=write))
        yield lambda entry: sheet.writerows(_csv_rows(entry))


LISTINGS = {"json": _json_listing, "csv": _csv_listing}


def _entry(prediction: Prediction, ids: list[int]) -> dict[str, Any]:
    entry: dict[str, Any] = {"file": str(prediction.frame.path), "frame": prediction.frame.number}
    if prediction.image is None:
        return entry | {"error": prediction.error, "detections": []}
    boxes, scores, labels = (column.tolist() for column in prediction.detections)
    found = [
        {
            "class": prediction.classes[label],
            "category_id": ids[label],
            "score": round(score, 5),
            "box": [round(x, 2) for x in box],
        }
        for box, score, label in zip(boxes, scores, labels)
    ]
    return entry | {"height": prediction.image.shape[0], "width": prediction.image.shape[1], "detections": found}


def _csv_rows(entry: dict[str, Any]) -> list[list[Any]]:
    """An image in which nothing was found has a row too, so that it can be told from one that was never seen."""
    start = [spreadsheet_text(entry["file"]), entry["frame"]]
    rows = [
        [*start, spreadsheet_text(found["class"]), found["score"], *found["box"], ""] for found in entry["detections"]
    ]
    return rows or [[*start, *[""] * 6, spreadsheet_text(entry.get("error", ""))]]


def _yolo_rows(prediction: Prediction, image: np.ndarray) -> str:
    low, high = np.split(prediction.boxes / (image.shape[1::-1] * 2), 2, axis=1)
    rows = zip(prediction.detections.labels, np.hstack([(low + high) / 2, high - low]))
    return "".join(f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in rows)
