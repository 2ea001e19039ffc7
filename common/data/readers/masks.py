"""Masks, as KolektorSDD2 ships them: one box for each connected region that is not black."""

from pathlib import Path

import cv2
import numpy as np

from common.data.images import read_pixels
from common.data.presets import KOLEKTOR
from common.data.readers.labels import Annotation, Label
from common.errors import UserError


def parse_mask(path: Path) -> Annotation:
    pixels = np.atleast_3d(read_pixels(path)).max(2)
    lossy = path.suffix.lower() in (".jpg", ".jpeg", ".jfif")  # compression leaves faint specks round each region
    marked = pixels > 127 * lossy
    if marked[[0, -1]].all() and marked[:, [0, -1]].all() and not marked.all():
        raise UserError(f"{path} is marked all round its border. Masks must show defects on a black background.")
    regions = cv2.connectedComponentsWithStats(marked.astype(np.uint8), connectivity=8)[2][1:]
    labels = [Label(KOLEKTOR.classes[0], (x, y, x + w, y + h), str(path)) for x, y, w, h, _ in regions.tolist()]
    return Annotation(labels, pixels.shape)
