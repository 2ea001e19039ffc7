"""Pictures of a data set: its duplicates, and what training will see."""

import numpy as np

from common.data.draw import captioned, contact_sheet, draw_boxes
from common.data.images import read_image
from common.data.records import Dataset, Record
from common.data.twins import Twins
from common.detector import Batch

MAX_PAIRS = 48


def duplicates_sheet(dataset: Dataset, twins: Twins) -> np.ndarray | None:
    """Pairs side by side; those that cross splits come first."""
    split = {record: name for name, records in dataset.splits.items() for record in records}
    by_path = {record.path: record for record in split}
    pairs = [(by_path[a], by_path[b]) for a, b in twins.links]
    pairs.sort(key=lambda pair: split[pair[0]] == split[pair[1]])

    def picture(record: Record) -> np.ndarray:
        image = draw_boxes(read_image(record.path), record.boxes, record.labels, dataset.classes, side=192)
        return captioned(image, f"{split[record]}: {record.path.name}", 192)

    sheets = [contact_sheet([picture(a), picture(b)], columns=2, gap=1) for a, b in pairs[:MAX_PAIRS]]
    return contact_sheet(sheets, columns=4, gap=14) if sheets else None


def batch_sheet(batch: Batch, classes: list[str]) -> np.ndarray:
    pictures = [
        draw_boxes(image.numpy(), boxes[valid].numpy(), labels[valid].numpy(), classes, side=384)
        for image, boxes, labels, valid in zip(batch.pixels, *batch.targets)
    ]
    return contact_sheet(pictures, columns=4)
