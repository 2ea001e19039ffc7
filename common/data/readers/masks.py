"""Masks: a box for each connected region that is not black, of the class that its folder or its value names."""

import functools
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from common.data.decoding import read_opacity, read_rgb
from common.data.presets import KOLEKTOR
from common.data.readers.files import is_lossy
from common.data.readers.labels import Annotated, Annotation, Label, read_label_files
from common.data.readers.layout import arrange
from common.data.readers.mask_classes import GREY, class_folders, listed_names, value_as_text
from common.data.readers.pairing import gather_labels
from common.data.records import Problem
from common.errors import UserError

MAX_CLASS_VALUES = 32
FAINT = 16  # compression and smoothing leave specks up to this bright round each region
VOC_VOID = 0xE0E0C0  # the outline that VOC's masks draw round each object
WHITE = 255 * GREY


class Mask(NamedTuple):
    regions: list[Label]
    by_value: dict[int, list[Label]] | None  # None if its edges are soft
    size: tuple[int, int]


def read_masks(
    root: Path, files: list[Path], images: list[Path], masks: list[Path], problems: list[Problem]
) -> Annotated:
    # KolektorSDD2 is often passed on with a stray `10301 (copy).png` and its mask.
    images, masks = ([path for path in paths if not path.stem.endswith(" (copy)")] for paths in (images, masks))
    gathered = gather_labels(images, masks, root, problems)
    firsts = {image: own[0] if own else None for image, own in gathered.items()}
    with_first = {own[0]: own for own in gathered.values() if own}
    read = functools.cache(read_mask)

    def parse(first: Path) -> Annotation:
        own = [read(path) for path in with_first[first]]
        if len({mask.size for mask in own}) > 1:
            raise UserError(f"{first} and {with_first[first][-1]} are masks of one image, but differ in size.")
        return Annotation([region for mask in own for region in mask.regions], own[0].size)

    annotated = read_label_files(arrange(firsts, files, root, problems, good_folders=True), firsts, parse, problems)
    pairs = [pair for split in annotated.values() for pair in split]
    marked = {image: {path: read(path) for path in gathered[image]} for image, found in pairs if found.labels}
    folders = class_folders({image: list(marked.get(image, ())) for image, _ in pairs}, root)
    all_masks = {path: mask for own in marked.values() for path, mask in own.items()}
    named = _named_regions(all_masks, folders, listed_names(files), root, problems)
    for image, annotation in pairs:
        regions = (region for path in marked.get(image, ()) for region in named[path])
        annotation.labels = list({(region.name, region.box): region for region in regions}.values())
    return annotated


def read_mask(path: Path) -> Mask:
    pixels, opacity = read_rgb(path), read_opacity(path)
    if opacity is not None and (opacity == 0).mean() > 0.5:  # strokes of any colour on a clear layer
        pixels[pixels.max(2) == 0] = 255
        pixels[opacity < 128] = 0
    brightness = pixels.max(2)
    values = _values_of(pixels) if brightness.any() else brightness
    distinct = np.unique(values[values > 0]).tolist()
    soft = is_lossy(path) or _has_specks(values, distinct)
    marked = _without_specks(brightness, path) if soft else values > 0
    border = np.concatenate([marked[0], marked[-1], marked[:, 0], marked[:, -1]])
    if border.mean() > 0.9 and not (marked.all() and (soft or len(distinct) == 1)):
        raise UserError(f"{path} is marked all round its border. Masks must show defects on a black background.")
    by_value = None if soft else {value: _regions(values == value, path) for value in distinct}
    return Mask(_regions(marked, path), by_value, brightness.shape)


def _named_regions(
    masks: dict[Path, Mask], folders: dict[Path, str], listed: dict[int, str], root: Path, problems: list[Problem]
) -> dict[Path, list[Label]]:
    """By values that a list names; else by folders; else by values that differ; else all of one class."""
    values = {value for mask in masks.values() for value in mask.by_value or ()}
    if len(values) > 1 and values - listed.keys() == {WHITE}:
        values.remove(WHITE)
        problems.append(Problem("classes from mask values", str(root), "255 is in no class list, and is ignored."))
    is_binary = len(values) < 2 or values == {GREY, WHITE} or min(values) > 240 * GREY
    are_listed = bool(values) and values <= listed.keys()
    if folders and (is_binary or not are_listed):
        problems.append(Problem("classes from folders", str(root), "each defect takes its folder's name."))
        return {path: [region._replace(name=folders[path]) for region in mask.regions] for path, mask in masks.items()}
    soft = [path for path, mask in masks.items() if mask.by_value is None]
    if 2 * len(soft) > len(masks) or (is_binary and (soft or not are_listed)):
        return {path: mask.regions for path, mask in masks.items()}
    for path in soft:
        detail = "its values are blurred, so its classes cannot be told. Save it as PNG, resized by nearest neighbour."
        problems.append(Problem("malformed label", str(path), detail, fatal=True))
    names = {value: listed.get(value, f"class{value_as_text(value)}") for value in sorted(values)}
    said = ", ".join(f"{value_as_text(value)} is {name}" for value, name in names.items())
    problems.append(Problem("classes from mask values", str(root), f"{said}. classes.txt can name them."))
    return {
        path: [
            each._replace(name=name) for value, name in names.items() for each in (mask.by_value or {}).get(value, ())
        ]
        for path, mask in masks.items()
    }


def _without_specks(brightness: np.ndarray, path: Path) -> np.ndarray:
    """Each region is cut at half its own brightness, since one class may be much dimmer than another."""
    solid = cv2.morphologyEx(brightness, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    nearby = cv2.dilate(brightness, np.ones((15, 15), np.uint8))
    marked = (brightness > max(brightness.max() // 2, FAINT)) | (solid > np.maximum(nearby // 2, FAINT))
    if not marked.any() and solid.max() > 1 and np.median(brightness) == 0:
        raise UserError(f"{path} has marks too faint to tell from compression. Save it as PNG.")
    return marked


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
