"""A procedural data set for the demo and the tests: dents, holes and rust on ribbed steel, among harmless stains."""

from pathlib import Path

import cv2
import numpy as np

from common.data.images import encode_image
from common.files import write_atomically

CLASSES = ("dent", "hole", "rust")
PAINTS = [(60, 90, 150), (70, 125, 95), (150, 152, 155), (185, 185, 178), (80, 130, 160), (110, 115, 125)]
Box = tuple[int, int, int, int]


def write_synthetic(
    folder: Path,
    counts: dict[str, int],
    size: tuple[int, int] = (160, 160),
    defect_sides: tuple[int, int] = (24, 64),
    seed: int = 0,
) -> Path:
    """Write a YOLO data set with `counts` images in each split, and return its folder."""
    for number, (split, count) in enumerate(counts.items()):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image, defects = draw_panel(np.random.default_rng([seed, number, index]), size, defect_sides)
            scale = np.array([size[1], size[0]] * 2)
            rows = [
                (label, *(np.array([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]) / scale).round(6))
                for label, (x0, y0, x1, y1) in defects
            ]
            name, text = f"{split}_{index:04}", "".join(" ".join(map(str, row)) + "\n" for row in rows)
            (folder / "images" / split / f"{name}.jpg").write_bytes(encode_image(image, ".jpg"))
            (folder / "labels" / split / f"{name}.txt").write_text(text, encoding="utf-8")
    splits = "".join(f"{split}: images/{split}\n" for split in counts)
    write_atomically(folder / "data.yaml", f"{splits}names: [{', '.join(CLASSES)}]\n")
    return folder


def draw_panel(
    random: np.random.Generator, size: tuple[int, int], defect_sides: tuple[int, int]
) -> tuple[np.ndarray, list[tuple[int, Box]]]:
    """An RGB image and its (class, box) pairs. One panel in ten is sound."""
    height, width = size
    ribs = np.sin(np.arange(width) * 2 * np.pi / random.uniform(14, 36) + random.uniform(0, 7))
    light = 1 + 0.1 * np.tanh(2 * ribs) + 0.07 * _clouds(random, size, 60) + 0.02 * _clouds(random, size, 2)
    image = (light[..., None] * PAINTS[random.integers(len(PAINTS))] * random.uniform(0.8, 1.15)).astype(np.float32)

    kinds = ["stain"] * random.integers(0, 3)
    kinds += [CLASSES[label] for label in random.integers(3, size=random.integers(1, 4) * (random.random() > 0.1))]
    defects: list[tuple[int, Box]] = []
    for kind in kinds:
        h, w = np.minimum(random.uniform(*defect_sides) * random.uniform(0.75, 1.25, 2), size).astype(int)
        x, y = random.integers(width - w + 1), random.integers(height - h + 1)
        if any(x < x1 and x0 < x + w and y < y1 and y0 < y + h for _, (x0, y0, x1, y1) in defects):
            continue
        left, top, across, down = cv2.boundingRect(_mark(image[y : y + h, x : x + w], kind, random).astype(np.uint8))
        if kind != "stain":
            defects.append((CLASSES.index(kind), (x + left, y + top, x + left + across, y + top + down)))
    return image.clip(0, 255).astype(np.uint8), defects


def _mark(patch: np.ndarray, kind: str, random: np.random.Generator) -> np.ndarray:
    """Paint one mark over the patch, and return where it is."""
    size = patch.shape[0], patch.shape[1]
    y, x = np.meshgrid(np.linspace(-1, 1, size[0]), np.linspace(-1, 1, size[1]), indexing="ij")
    ragged = {"dent": 0.02, "hole": 0.07, "rust": 0.13, "stain": 0.13}[kind]
    radius = np.hypot(x, y) * (1.12 + ragged * _clouds(random, size, max(3, min(size) // 4)).clip(-0.9, 2))

    def blend(colour: np.ndarray, cover: np.ndarray) -> None:
        patch[:] += (colour - patch) * cover.clip(0, 1)[..., None]

    if kind == "dent":  # a bowl lit from above
        patch *= (1 + 0.75 * y * ((1 - radius) * 6).clip(0, 1))[..., None]
    elif kind == "hole":
        blend(np.array([215.0, 215, 210]), (1 - radius) * 12)
        blend(np.array([14.0, 12, 12]), (0.86 - radius) * 14)
    elif kind == "rust":
        blend(np.array([150, 72, 30]) * (1 + 0.25 * _clouds(random, size, 3))[..., None], (1 - radius) * 10)
    else:  # the colour of rust or of a shadow, but smooth and without an edge
        blend(np.array([[135.0, 90, 55], [45, 45, 45]])[random.integers(2)], 0.55 * (1 - radius**2))
    return radius < 1


def _clouds(random: np.random.Generator, size: tuple[int, int], grain: int) -> np.ndarray:
    coarse = random.standard_normal((size[0] // grain + 2, size[1] // grain + 2), np.float32)
    return cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC)
