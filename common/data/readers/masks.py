"""Masks: a box for each connected region that is not black, of the class that its folder or its value names."""

import re
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from common.data.decoding import read_rgb
from common.data.presets import KOLEKTOR
from common.data.readers.class_lists import NAME_FILES, read_names
from common.data.readers.files import ROLE_WORDS, is_lossy, read_lines, says_good, split_named, words
from common.data.readers.labels import Annotated, Annotation, Label
from common.data.records import Problem
from common.errors import UserError

MAX_CLASS_VALUES = 32
VOC_VOID = 0xE0E0C0  # the outline that VOC's masks draw round each object
GREY = 0x010101


class MaskReader:
    """The classes can be told only from all the masks together, so `name_classes` follows the last `parse`."""

    def __init__(self) -> None:
        self.by_value: dict[Path, list[tuple[int, Label]] | None] = {}  # None for a mask with soft edges

    def parse(self, path: Path) -> Annotation:
        pixels = read_rgb(path)
        brightness = pixels.max(2)
        values = _values_of(pixels) if brightness.any() else brightness
        distinct = np.unique(values[values > 0]).tolist()
        soft = is_lossy(path) or _has_specks(values, distinct)
        # Compression and smoothing leave faint specks round each region. A blank JPEG may be faintly speckled all over.
        marked = brightness > max(brightness.max() // 2, 16) if soft else values > 0
        if marked[[0, -1]].all() and marked[:, [0, -1]].all() and not marked.all():
            raise UserError(f"{path} is marked all round its border. Masks must show defects on a black background.")
        self.by_value[path] = None
        if not soft:
            self.by_value[path] = [(value, label) for value in distinct for label in _regions(values == value, path)]
        return Annotation(_regions(marked, path), brightness.shape)

    def name_classes(self, annotated: Annotated, root: Path, files: list[Path], problems: list[Problem]) -> None:
        annotations = [pair for pairs in annotated.values() for pair in pairs]
        values = {value for regions in self.by_value.values() for value, _ in regions or ()}
        is_binary = len(values) < 2 or values == {GREY, 255 * GREY} or min(values) > 240 * GREY
        folders = _class_folders(annotations, root)
        if folders:
            problems.append(Problem("classes from folders", str(root), "each defect takes its folder's name."))
            for image, annotation in annotations:
                annotation.labels = [label._replace(name=folders[image]) for label in annotation.labels]
        elif not is_binary and None not in self.by_value.values():
            names = _names_of_values(sorted(values), files)
            listed = ", ".join(f"{_as_text(value)} is {name}" for value, name in names.items())
            problems.append(Problem("classes from mask values", str(root), f"{listed}. classes.txt can name them."))
            for _, annotation in annotations:
                regions = self.by_value.get(annotation.source or Path()) or []
                annotation.labels = [label._replace(name=names[value]) for value, label in regions]


def _values_of(pixels: np.ndarray) -> np.ndarray:
    """Each pixel's colour as one number."""
    if pixels.dtype == np.uint16:
        pixels = pixels.clip(max=255)
    red, green, blue = pixels.astype(np.int32).transpose(2, 0, 1)
    values = red << 16 | green << 8 | blue
    return np.where(values == VOC_VOID, 0, values)


def _has_specks(values: np.ndarray, distinct: list[int]) -> bool:
    """Whether most of its values occur only in crumbs, as the shades of a soft edge do."""
    if not 2 < len(distinct) <= MAX_CLASS_VALUES:
        return len(distinct) > MAX_CLASS_VALUES
    solid = [cv2.erode((values == value).astype(np.uint8), np.ones((2, 2), np.uint8)).any() for value in distinct]
    return max(distinct) > 127 * GREY and bool(np.mean(solid) <= 0.5)


def _regions(marked: np.ndarray, path: Path) -> list[Label]:
    regions = cv2.connectedComponentsWithStats(marked.astype(np.uint8), connectivity=8)[2][1:]
    return [Label(KOLEKTOR.classes[0], (x, y, x + w, y + h), str(path)) for x, y, w, h, _ in regions.tolist()]


def _class_folders(annotations: list[tuple[Path, Annotation]], root: Path) -> dict[Path, str]:
    """Each image's class, if the folders sort the images into kinds of defect and good parts. Else nothing."""
    names = {image: _telling_folder(image, root) for image, _ in annotations}
    defective = defaultdict(list)
    for image, annotation in annotations:
        defective[names[image]].append(bool(annotation.labels))
    kinds = [name for name, flags in defective.items() if any(flags)]
    are_sorted = all(name and not says_good(name) and np.mean(defective[name]) > 0.6 for name in kinds)
    is_a_series = len(kinds) > 1 and len({re.sub(r"\d", "", name) for name in kinds}) == 1  # part01, part02, ...
    return names if len(defective) > 1 and are_sorted and not is_a_series else {}


def _telling_folder(image: Path, root: Path) -> str:
    for name in reversed(image.parent.parts[len(root.parts) :]):
        if not split_named(name) and not (words(name) and set(words(name)) <= ROLE_WORDS):
            return name
    return ""


def _names_of_values(values: list[int], files: list[Path]) -> dict[int, str]:
    """From CVAT's labelmap.txt, by colour; or from a list of classes, by the value or its place in VOC's palette."""
    named: dict[int, str] = {}
    for path in files:
        if path.name.lower() == "labelmap.txt":
            rows = (re.match(r"([^#:]+):(\d+),(\d+),(\d+)", line) for _, line in read_lines(path))
            named |= {int(row[2]) << 16 | int(row[3]) << 8 | int(row[4]): row[1] for row in rows if row}
        elif path.name.lower() in (*NAME_FILES, "class_names.txt"):
            listed = [name for name in read_names(path) if name.strip("_").lower() not in ("background", "ignore")]
            for number, name in enumerate(listed, 1):
                named |= {number * GREY: name, _voc_colour(number): name}
    return {value: named.get(value, f"class{_as_text(value)}") for value in values}


def _voc_colour(number: int) -> int:
    """The bits of the number are dealt out to red, green and blue, from their highest bits down."""
    return sum(1 << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8) if number >> bit & 1)


def _as_text(value: int) -> str:
    return str(value // GREY) if value % GREY == 0 else f"#{value:06x}"
