"""An image is a good part only if nothing suggests that it has labels: a missed defect teaches the opposite."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from common.data.readers.coco import coco_documents
from common.data.readers.files import is_telling, read_bytes, says_good, split_of, with_suffix
from common.data.readers.labelme import parse_labelme
from common.data.readers.labels import Annotated, Annotation
from common.data.readers.masks import read_mask
from common.data.readers.other_formats import OPAQUE_SUFFIXES, describe, recognise_format
from common.data.readers.pairing import loosely, subject
from common.data.records import Problem, class_key
from common.errors import UserError

IF_GOOD = "If it is a good part, give it an empty label file."


def holds_boxes(path: Path, layout: str) -> bool:
    """For a file that would be a label in that format. One that cannot be read may hold anything."""
    try:
        if layout == "YOLO":
            return bool(re.search(rb"(?m)^\W*\S+([ \t,]+[-.\d]\S*){4}", read_bytes(path)))
        if layout == "VOC":
            return b"<object" in read_bytes(path)
        return bool(parse_labelme(path).labels if layout == "LabelMe" else read_mask(path).regions)
    except UserError:
        return True


def doubt_good_parts(
    annotated: Annotated,
    layout: str,
    candidates: dict[str, list[Path]],
    root: Path,
    files: list[Path],
    problems: list[Problem],
) -> None:
    """`candidates` has, for each format with a file an image, the files that would be its labels."""
    pairs = [pair for split in annotated.values() for pair in split]
    read = {annotation.source for _, annotation in pairs}
    empty = [image for image, annotation in pairs if not annotation.labels]
    unlabelled = [image for image, annotation in pairs if annotation.source is None]
    others = {name: paths for name, paths in candidates.items() if name != layout}
    found = [*_in_other_formats(empty, [image for image, _ in pairs], layout, others, root)]
    if unlabelled or any(problem.kind == "unlabelled split" for problem in problems):
        found += _orphans(layout, unlabelled, problems)
    if unlabelled:
        ours = read.union(*candidates.values())
        found += _in_unread_files(unlabelled, [path for path in files if path not in ours])
        found += _in_class_folders(unlabelled, pairs)
    problems += found


def _in_other_formats(
    empty: list[Path], images: list[Path], layout: str, others: dict[str, list[Path]], root: Path
) -> Iterator[Problem]:
    namesakes = defaultdict(list)
    for image in images:
        namesakes[loosely(image.stem)].append(image)
    lacking = set(empty)
    for other, paths in others.items():
        for path in paths:
            owners = namesakes.get(loosely(subject(path)), [])
            if len(owners) > 1:
                owners = [image for image in owners if split_of(image.parent, root) == split_of(path.parent, root)]
            if owners and lacking.issuperset(owners) and holds_boxes(path, other):
                detail = f"the data set is {layout}, but this image has boxes only in {other}; convert or remove it."
                yield Problem("mixed formats", str(path), detail, fatal=True)


def _orphans(layout: str, unlabelled: list[Path], problems: list[Problem]) -> Iterator[Problem]:
    example = f", while {unlabelled[0].name} has no label" if unlabelled else ", while a split has no labels"
    for problem in problems:
        if problem.kind == "label without image" and holds_boxes(Path(problem.where), layout):
            detail = f"no image has this label's name{example}. Name them alike, or remove the label."
            yield Problem("orphan label", problem.where, detail, fatal=True)


def _in_unread_files(unlabelled: list[Path], files: list[Path]) -> Iterator[Problem]:
    by_stem = {loosely(image.stem): image for image in unlabelled}
    by_name = {loosely(image.name): image for image in unlabelled}
    for path in files:
        image = by_stem.get(loosely(subject(path)))
        if image and (not path.suffix or with_suffix([path], *OPAQUE_SUFFIXES)):
            yield Problem("unread labels", str(path), f"it may hold the labels of {image.name}. {IF_GOOD}", fatal=True)
        known = recognise_format(path)
        if known is None:
            continue
        image = image or next((by_name[name] for name in _names_with_labels(path) if name in by_name), None)
        if image:
            detail = f"it seems to label {image.name}, which has no other labels; {describe(known)} {IF_GOOD}"
            yield Problem("unread labels", str(path), detail, fatal=True)


def _names_with_labels(path: Path) -> list[str]:
    """Those of a COCO file's images that have annotations; of any other file, all that it mentions."""
    with contextlib.suppress(UserError, KeyError, TypeError):
        for document in coco_documents([path]).values():
            labelled = {item["image_id"] for item in document.get("annotations", [])}
            names = [image["file_name"] for image in document["images"] if image["id"] in labelled]
            return [loosely(name.replace("\\", "/").rpartition("/")[2]) for name in names]
    return [loosely(word) for word in re.split(r"""["'/\\,;<>\t\r\n]+""", unquote(path.read_text("utf-8", "replace")))]


def _in_class_folders(unlabelled: list[Path], pairs: list[tuple[Path, Annotation]]) -> Iterator[Problem]:
    """Those named after a class, or set against a folder of good parts. One that holds every image names the set."""
    keys = {class_key(label.name) for _, each in pairs for label in each.labels if not says_good(label.name)}
    shared = len(Path(os.path.commonpath([image.parent for image, _ in pairs])).parts)
    sorting_places = {folder.parent for folder in {image.parent for image, _ in pairs} if says_good(folder.name)}
    for image in unlabelled:
        folders = image.parts[shared:-1]
        is_set_apart = image.parent.parent in sorting_places and is_telling(image.parent.name)
        if keys & set(map(class_key, folders)) or (is_set_apart and not any(map(says_good, folders))):
            detail = f"it lies in a folder of defective parts, but has no label. {IF_GOOD}"
            yield Problem("missing label in a class", str(image), detail, fatal=True)
