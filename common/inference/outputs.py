"""Writing predictions as they come: JSON, CSV, YOLO text, and annotated images and videos."""

import contextlib
import csv
import itertools
import json
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from common.data.images import encode_image, map_ahead
from common.errors import UserError
from common.inference.predictor import Prediction
from common.text import spreadsheet_text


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
) -> Iterator[Prediction]:
    """Passes the predictions on. However the stream ends, what was written so far is whole."""

    def write_own_files(prediction: Prediction) -> tuple[Prediction, np.ndarray | None]:
        frame, image = prediction.frame, prediction.image
        if image is None or frame.path is None:
            return prediction, None
        name = names[frame.path] if frame.number is None else names[frame.path] / f"{frame.number:06}"
        if "yolo" in formats:
            _write(out / "labels" / f"{name}.txt", _yolo_rows(prediction, image).encode())
        picture = prediction.draw() if "images" in formats else None
        if picture is not None and frame.number is None:
            _write(out / "images" / f"{name}.jpg", encode_image(picture, ".jpg"))
            return prediction, None
        return prediction, picture

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as current_video:

        def opened(name: str, encoding: str) -> Any:
            return stack.enter_context((out / name).open("w", encoding=encoding, errors="backslashreplace", newline=""))

        if "json" in formats:
            (listing := opened("predictions.json", "utf-8")).write("[")
            stack.callback(listing.write, "\n]\n")
        if "csv" in formats:
            sheet = csv.writer(opened("predictions.csv", "utf-8-sig"))  # the mark makes Excel read it as UTF-8
            sheet.writerow(["file", "frame", "class", "score", "x0", "y0", "x1", "y1", "error"])
        for index, (prediction, picture) in enumerate(map_ahead(write_own_files, predictions, ahead=4)):
            entry, frame = _entry(prediction, ids), prediction.frame
            if "json" in formats:
                listing.write(("," if index else "") + "\n" + json.dumps(entry, ensure_ascii=False))
            if "csv" in formats:
                sheet.writerows(_csv_rows(entry))
            if picture is not None and frame.path:
                if frame.number == 0:
                    current_video.close()
                    video = _open_video(out / "images" / f"{names[frame.path]}.mp4", frame.rate, picture)
                    current_video.callback(video.release)
                video.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
            yield prediction


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _open_video(path: Path, rate: float, first: np.ndarray) -> cv2.VideoWriter:
    path.parent.mkdir(parents=True, exist_ok=True)
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), round(rate, 2) or 25, first.shape[1::-1])
    if not video.isOpened():
        raise UserError(f"Cannot write {path}. Leave the pictures out with --save json,csv.")
    return video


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
