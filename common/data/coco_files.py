"""COCO's results and labels files, through which other detectors and other evaluators meet ours."""

from pathlib import Path
from typing import Any

import numpy as np

from common.data.readers.files import read_json
from common.data.records import Dataset, Detections, Record
from common.errors import UserError
from common.files import write_json


def write_results(path: Path, dataset: Dataset, records: list[Record], detections: list[Detections]) -> None:
    rows = [
        {"image_id": record.image_id, "category_id": dataset.category_ids[label], "bbox": box, "score": score}
        for record, found in zip(records, detections)
        for box, score, label in zip(_as_xywh(found.boxes), found.scores.tolist(), found.labels.tolist())
    ]
    write_json(path, rows, indent=None)


def write_labels(path: Path, dataset: Dataset, records: list[Record]) -> None:
    images, annotations = [], list[dict[str, Any]]()
    for record in records:
        name = dataset.name_of(record)
        images.append({"id": record.image_id, "file_name": name, "height": record.size[0], "width": record.size[1]})
        for box, label, crowd, area in zip(_as_xywh(record.boxes), record.labels, record.crowd, record.areas):
            ids = {"id": len(annotations) + 1, "image_id": record.image_id, "category_id": dataset.category_ids[label]}
            annotations.append(ids | {"bbox": box, "area": float(area), "iscrowd": int(crowd)})
    categories = [{"id": number, "name": name} for number, name in zip(dataset.category_ids, dataset.classes)]
    write_json(path, {"info": {}, "images": images, "annotations": annotations, "categories": categories}, indent=None)


def read_results(path: Path, dataset: Dataset, records: list[Record]) -> list[Detections]:
    """An `image_id` is the image's id or file name; a `category_id` is the class's number or name."""
    if not path.is_file():
        raise UserError(f"There is no results file {path}.")
    rows = read_json(path)
    if not isinstance(rows, list):
        raise UserError(f"{path} is not a COCO results file: that is a list of detections.")
    images: dict[str, int] = {}
    for names in zip(*((record.path.name, record.path.stem, str(record.image_id)) for record in records)):
        if len(set(names)) == len(names):
            images |= {name: index for index, name in enumerate(names)}
    labels = {str(key): label for keys in (dataset.classes, dataset.category_ids) for label, key in enumerate(keys)}
    hint = "evaluate --save-labels writes the ids that are expected."
    found: list[list[tuple[float, ...]]] = [[] for _ in records]
    for number, row in enumerate(rows, 1):
        try:
            x, y, width, height = map(float, row["bbox"])
            image, category, score = str(row["image_id"]), str(row["category_id"]), float(row["score"])
        except (KeyError, TypeError, ValueError):
            raise UserError(f"{path}: detection {number} needs an image_id, category_id, bbox and score.") from None
        if image not in images:
            raise UserError(f"{path}: detection {number} is on image {image}, which this split lacks. {hint}")
        if category not in labels:
            raise UserError(f"{path}: detection {number} has category {category}, which the data lacks. {hint}")
        found[images[image]].append((x, y, x + width, y + height, score, labels[category]))
    tables = [np.array(own).reshape(-1, 6) for own in found]
    if not all(np.isfinite(table).all() for table in tables):
        raise UserError(f"{path} holds a box or score that is not a finite number.")
    return [Detections.of(table) for table in tables]


def _as_xywh(boxes: np.ndarray) -> list[list[float]]:
    return [[x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in boxes.tolist()]
