"""Turning one image's raw labels into a record, with the checks that all formats share."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from common.data.decoding import UnreadableImage, read_header
from common.data.images import ANNOTATED
from common.data.presets import Preset, recognise
from common.data.readers.files import says_good
from common.data.readers.layout import Layout
from common.data.records import Problem, Record, class_key
from common.errors import UserError


class Label(NamedTuple):
    name: str
    box: tuple[float, float, float, float]  # xyxy
    where: str
    crowd: bool = False
    area: float | None = None


@dataclass
class Annotation:
    labels: list[Label] = field(default_factory=list)
    size: tuple[float, float] | None = None  # the (height, width) that the boxes are measured against, if stated
    relative: bool = False  # boxes are shares of the image
    image_id: int | str = ""
    source: Path | None = None  # its label file, if it has one


Annotated = dict[str, list[tuple[Path, Annotation]]]


def read_label_files(
    layout: Layout, pairs: dict[Path, Path | None], parse: Callable[[Path], Annotation], problems: list[Problem]
) -> Annotated:
    def annotation(image: Path) -> Annotation:
        label = pairs.get(image)
        if label is None:
            problems.append(Problem("missing label", str(image), "no label file; taken as free of defects."))
            return Annotation()
        try:
            before, parsed = len(problems), parse(label)
        except (UserError, OSError) as error:
            problems.append(Problem("malformed label", str(label), str(error).removeprefix(f"{label} "), fatal=True))
            return Annotation(source=label)
        if not parsed.labels and len(problems) == before:
            problems.append(Problem("empty label", str(label), "no boxes; taken as free of defects."))
        parsed.source = label
        return parsed

    annotated = {}
    for split, images in layout.items():
        if any(pairs.get(image) or says_good(image.parent.name) for image in images):
            annotated[split] = [(image, annotation(image)) for image in images]
        elif images:
            problems.append(Problem("unlabelled split", str(images[0].parent), f"no {split} image has labels."))
    return annotated


def name_classes(annotated: Annotated, declared: list[str]) -> tuple[list[str], dict[str, int | None], Preset]:
    """The class list, the index that each spelling stands for (None to drop it), and the preset that applied."""
    used = Counter(label.name for items in annotated.values() for _, found in items for label in found.labels)
    preset = recognise(declared or used)
    spellings: dict[str, str | None] = {}  # where nothing declares the classes, the commonest spelling names each
    for name, _ in used.most_common():
        spellings.setdefault(class_key(name), preset.canonical(name))
    if declared:
        canonical = {name: preset.canonical(name) for name in (*declared, *used)}
        classes = list(dict.fromkeys(filter(None, canonical.values())))
    else:
        canonical = {name: spellings[class_key(name)] for name in used}
        classes = list(preset.classes) or sorted(set(filter(None, canonical.values())), key=class_key)
    return classes, {name: classes.index(to) if to else None for name, to in canonical.items()}, preset


def to_record(
    image: Path, annotation: Annotation, indices: dict[str, int | None], problems: list[Problem]
) -> Record | None:
    try:
        header = read_header(image)
    except UnreadableImage as error:
        problems.append(Problem("unreadable image", str(image), error.reason, fatal=True))
        return None
    if header.pages > 1:
        detail = f"it has {header.pages} pages, and a label cannot say which it means; save each as a file."
        problems.append(Problem("several pages", str(image), detail, fatal=True))
    if header.comment == ANNOTATED:
        detail = "predict has drawn its boxes on this picture. Train on the original image."
        problems.append(Problem("drawn-on image", str(image), detail, fatal=True))
    height, width = size = header.size
    scale_y, scale_x = size if annotation.relative else _scale(image, size, annotation, problems)
    kept: list[Label] = []
    for label in annotation.labels:
        x0, y0, x1, y1 = box = tuple(value * scale for value, scale in zip(label.box, (scale_x, scale_y) * 2))
        clipped = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
        if not label.name:
            problems.append(Problem("malformed label", label.where, "its class has no name.", fatal=True))
        elif indices[label.name] is None:
            problems.append(Problem("dropped class", label.where, f"'{label.name}' is no class of this data set."))
        elif not all(map(math.isfinite, box)) or x1 < x0 or y1 < y0:
            problems.append(Problem("malformed label", label.where, "a box needs a finite, positive size.", True))
        elif x0 > width or y0 > height or x1 < 0 or y1 < 0:
            detail = f"the box lies outside the {width}×{height} image."
            problems.append(Problem("malformed label", label.where, detail, fatal=True))
        elif clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            problems.append(Problem("empty box", label.where, "it has no area, and is dropped."))
        else:
            if max(-x0, -y0, x1 - width, y1 - height) > 0.1:
                problems.append(Problem("clipped box", label.where, "it overshoots the image, and is clipped."))
            if any(other.box == clipped and other.name == label.name for other in kept[-100:]):
                problems.append(Problem("repeated box", label.where, "the same box stands twice."))
            kept.append(label._replace(box=clipped))
    record = Record.of(image, size, [label.box for label in kept], [indices[label.name] or 0 for label in kept])
    record.image_id = annotation.image_id
    for row, label in enumerate(kept):
        record.crowd[row] = label.crowd
        if label.area is not None:
            record.areas[row] = label.area * scale_x * scale_y
    return record


def _scale(image: Path, size: tuple[int, int], annotation: Annotation, problems: list[Problem]) -> tuple[float, float]:
    """(y, x) factors from the size that the labels state to the size that the image has."""
    stated = annotation.size
    if stated is None or not min(stated) > 0 or stated == size:
        return 1, 1
    mismatch = f"it is {size[1]}×{size[0]}, but its labels say {stated[1]:g}×{stated[0]:g}"
    if stated != size[::-1]:
        problems.append(Problem("size mismatch", str(image), f"{mismatch}; the boxes are scaled to fit."))
        return size[0] / stated[0], size[1] / stated[1]
    boxes = [label.box for label in annotation.labels]
    if not boxes or any(box[2] > stated[1] + 1 or box[3] > stated[0] + 1 for box in boxes):
        problems.append(Problem("size mismatch", str(image), f"{mismatch}; the boxes only fit it upright."))
    else:
        detail = f"{mismatch}, so it may have been labelled on its side. Check its boxes and correct the size."
        problems.append(Problem("size mismatch", str(image), detail, fatal=True))
    return 1, 1
