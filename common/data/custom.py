"""Calling an experiment's own `augment`, so that it is as repeatable as ours and its mistakes are caught."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch

from common.data.effects import Row, visible_part
from common.errors import UserError

Augment = Callable[[np.ndarray, np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray, np.ndarray]]


def apply_custom(augment: Augment, out: np.ndarray, rows: list[Row], seed: int) -> list[Row]:
    table = np.array(rows, np.float32).reshape(-1, 5)
    with _seeded_globally(seed):
        result = augment(out, table[:, :4], table[:, 4].astype(np.int64), np.random.default_rng(seed))
    if not isinstance(result, tuple) or len(result) != 3:
        raise UserError("augment must return three values: image, boxes, labels.")
    image, boxes, labels = map(np.asarray, result)
    if image.shape != out.shape or image.dtype != np.uint8:
        raise UserError(f"augment must return a uint8 image of shape {out.shape}, not {image.dtype} {image.shape}.")
    if boxes.size != 4 * len(labels) or not np.isfinite(boxes).all():
        raise UserError(f"augment must return a finite xyxy box for each of its {len(labels)} labels.")
    boxes = boxes.reshape(-1, 4)
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise UserError("augment returned a box whose corners are swapped: x0 ≤ x1 and y0 ≤ y1 must hold.")
    out[:] = image
    height, width = out.shape[:2]
    return visible_part(np.column_stack([boxes, labels]).tolist(), (0, 0, width, height), min_visible=0)


@contextlib.contextmanager
def _seeded_globally(seed: int) -> Iterator[None]:
    """Libraries of transforms draw from the global generators. PyTorch's is also the model's, so it is put back."""
    random.seed(seed)
    np.random.seed(seed)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
