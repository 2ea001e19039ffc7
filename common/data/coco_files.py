"""COCO's results and labels files, through which other detectors and other evaluators meet ours."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.boxes import iou
from common.data.readers.coco import SAVED_INFO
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
    """One split, under the ids by which results name its images."""
    _write_coco(path, dataset, [(record, {"id": record.image_id}) for record in records])


def write_all_labels(path: Path, dataset: Dataset) -> None:
    """Every split as it was read. Images are numbered anew, since each split has ids of its own."""
    records = [(record, name) for name, split in dataset.splits.items() for record in split]
    _write_coco(path, dataset, [(record, {"id": n, "split": name}) for n, (record, name) in enumerate(records, 1)])


def _write_coco(path: Path, dataset: Dataset, entries: list[tuple[Record, dict[str, Any]]]) -> None:
    images = []
    annotations: list[dict[str, Any]] = []
    for record, entry in entries:
        images.append(entry | {"file_name": dataset.name_of(record), "height": record.size[0], "width": record.size[1]})
        for box, label, crowd, area in zip(_as_xywh(record.boxes), record.labels, record.crowd, record.areas):
            ids = {"id": len(annotations) + 1, "image_id": entry["id"], "category_id": dataset.category_ids[label]}
            annotations.append(ids | {"bbox": box, "area": float(area), "iscrowd": int(crowd)})
    categories = [{"id": number, "name": name} for number, name in zip(dataset.category_ids, dataset.classes)]
    document = {"info": SAVED_INFO, "images": images, "annotations": annotations, "categories": categories}
    write_json(path, document, indent=None)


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
    detections = [Detections.of(table) for table in tables]
    _refuse_shifted_classes(path, dataset, records, detections)
    return detections


def _refuse_shifted_classes(path: Path, dataset: Dataset, records: list[Record], detections: list[Detections]) -> None:
    """A file that counts its classes from 1 where the data counts from 0 shows it only if its last class is found."""
    ids = np.array(dataset.category_ids)
    shifts = Counter[int]()
    for record, found in zip(records, detections):
        if len(record.labels) and len(found.labels):
            overlap = iou(torch.from_numpy(record.boxes[:, None]), torch.from_numpy(found.boxes)).numpy()
            best = np.where(overlap >= 0.5, found.scores, -np.inf).argmax(1)
            shifts.update((ids[found.labels[best]] - ids[record.labels])[overlap.max(1) >= 0.5].tolist())
    used = {int(ids[label]) for found in detections for label in found.labels}
    for shift, never_used in ((1, ids.min()), (-1, ids.max())):
        if never_used not in used and shifts[shift] > max(2, 3 * shifts[0], shifts.total() / 2):
            raise UserError(
                f"{path}: its categories are all {'one higher' if shift > 0 else 'one lower'} than those of the boxes "
                f"that they lie on. This data counts from {ids.min()}: renumber them, or give each class by its name."
            )


def _as_xywh(boxes: np.ndarray) -> list[list[float]]:
    return [[x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in boxes.tolist()]
