"""Writing predictions as they come: JSON, CSV, YOLO text, pre-labels, and annotated images and videos."""

import contextlib
import csv
import functools
import itertools
import json
import os
import types
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common.data.images import encode_annotated, map_ahead
from common.files import open_atomically, write_atomically
from common.inference.predictor import Prediction, Predictor
from common.inference.prelabels import CocoLabels, copy_image, write_labelme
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


class _Written(NamedTuple):
    prediction: Prediction
    video_frame: np.ndarray | None = None
    coco_image: Path | None = None


def write_predictions(
    predictions: Iterable[Prediction],
    names: dict[Path, Path],
    out: Path,
    formats: Collection[str],
    predictor: Predictor,
    live: bool = False,
) -> Generator[Prediction, None, None]:
    """Passes the predictions on. A file is whole or absent: after an interrupt, the listings hold what was done."""
    write_own_files = functools.partial(_write_own_files, names=names, out=out, formats=formats)
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as current_video:
        listings = [stack.enter_context(listing(out, live)) for kind, listing in LISTINGS.items() if kind in formats]
        coco = CocoLabels(predictor.classes)
        if "coco" in formats:
            stack.callback(coco.write, out / "coco")
        written = map_ahead(write_own_files, predictions, 1 if live else 4, lambda done: done.prediction.image_bytes)
        for prediction, picture, coco_image in written:
            entry = _entry(prediction, predictor.category_ids)
            for add in listings:
                add(entry)
            if coco_image:
                coco.add(coco_image, prediction)
            frame = prediction.frame
            if picture is not None and frame.path:
                if frame.number == 0:
                    current_video.close()
                    video = VideoWriter(out / "images" / f"{names[frame.path]}.mp4", frame.rate, picture.shape)
                    current_video.callback(video.close)
                video.write(picture)
            yield prediction


def _write_own_files(prediction: Prediction, names: dict[Path, Path], out: Path, formats: Collection[str]) -> _Written:
    """Of a camera, which never ends, only the frames that fail are kept."""
    frame, image = prediction.frame, prediction.image
    if image is None or (frame.live and prediction.verdict == "pass"):
        return _Written(prediction)
    name = names[frame.path] if frame.path else Path()
    if frame.number is not None:
        name /= f"{frame.number:06}"
    if "yolo" in formats:
        write_atomically(out / "labels" / f"{name}.txt", _yolo_rows(prediction, image), durable=False)
    if "images" in formats and not frame.rate:
        write_atomically(out / "images" / f"{name}.jpg", encode_annotated(prediction.draw()), durable=False)
    if "labelme" in formats:
        write_labelme(out / "labelme", name, prediction)
    video_frame = prediction.draw() if "images" in formats and frame.rate else None
    coco_image = copy_image(out / "coco" / "images", name, prediction) if "coco" in formats else None
    return _Written(prediction, video_frame, coco_image)


@contextlib.contextmanager
def _growing_listing(path: Path, start: str, ending: str) -> Iterator[Callable[[str], object]]:
    """A camera's frames cannot be had again, so each verdict is in the file at once, whatever happens later."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:

        def write(text: str) -> None:
            file.write(text)
            file.flush()

        write(start)
        try:
            yield write
        finally:
            write(ending)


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
def _json_listing(out: Path, live: bool) -> Iterator[Callable[[Entry], object]]:
    separators = itertools.chain(["\n"], itertools.repeat(",\n"))
    with (_growing_listing if live else _listing)(out / "predictions.json", "[", "\n]\n") as write:
        yield lambda entry: write(next(separators) + json.dumps(entry, ensure_ascii=False))


@contextlib.contextmanager
def _csv_listing(out: Path, live: bool) -> Iterator[Callable[[Entry], object]]:
    heading = "\ufefffile,frame,class,score,x0,y0,x1,y1,error,verdict\r\n"  # the mark makes Excel read it as UTF-8
    with (_growing_listing if live else _listing)(out / "predictions.csv", heading, "") as write:
        sheet = csv.writer(types.SimpleNamespace(write=write))
        yield lambda entry: sheet.writerows(_csv_rows(entry))


LISTINGS = {"json": _json_listing, "csv": _csv_listing}


def _entry(prediction: Prediction, ids: list[int]) -> dict[str, Any]:
    frame = prediction.frame
    entry: dict[str, Any] = {
        "file": frame.live or str(frame.path),
        "frame": frame.number,
        "verdict": prediction.verdict,
    }
    if frame.live:
        entry["dropped"] = frame.dropped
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
    rows = rows or [[*start, *[""] * 6, spreadsheet_text(entry.get("error", ""))]]
    return [[*row, entry["verdict"]] for row in rows]


def _yolo_rows(prediction: Prediction, image: np.ndarray) -> str:
    low, high = np.split(prediction.boxes / (image.shape[1::-1] * 2), 2, axis=1)
    rows = zip(prediction.detections.labels, np.hstack([(low + high) / 2, high - low]))
    return "".join(f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in rows)
