"""`read_dataset` tells the format from the files, and reads any of them into records. It never writes."""

import os
from pathlib import Path
from typing import Any

from common.data.images import IMAGE_SUFFIXES
from common.data.presets import KOLEKTOR
from common.data.readers.coco import coco_documents, read_coco
from common.data.readers.files import images_among, is_mask, list_files, with_suffix
from common.data.readers.labels import Annotated, name_classes, read_label_files, to_record
from common.data.readers.layout import arrange
from common.data.readers.masks import parse_mask
from common.data.readers.pairing import bare_name, pair_labels, subject
from common.data.readers.voc import parse_voc
from common.data.readers.yolo import find_config, label_files, read_yolo
from common.data.records import SPLITS, Dataset, Problem, Record
from common.errors import UserError


def read_dataset(source: Path) -> Dataset:
    """A folder, a data.yaml or a COCO file, with its splits as they lie. What is wrong goes into `problems`."""
    source = Path(os.path.abspath(source))
    if not source.exists():
        raise UserError(f"There is no data set at {source}.")
    if source.is_file() and not with_suffix([source], ".yaml", ".yml", ".json"):
        raise UserError(f"{source} is not a data set: name its folder, its data.yaml or its COCO JSON file.")
    root = source if source.is_dir() else source.parent
    if source.suffix.lower() == ".json" and root.name.lower() == "annotations":
        root = root.parent
    files, problems = list_files(root), list[Problem]()
    layout, annotated, declared = _read_labels(source, root, files, problems)
    classes, indices, preset = name_classes(annotated, list(declared))
    category_ids = {indices[name]: number for name, number in reversed(declared.items())}

    for name, index in sorted(indices.items()):
        if index is not None and name != classes[index] and name not in declared:
            problems.append(Problem("renamed class", str(root), f"'{name}' is read as '{classes[index]}'."))

    splits = {}
    for split in (split for split in SPLITS if annotated.get(split)):
        records = (to_record(image, annotation, indices, problems) for image, annotation in annotated[split])
        splits[split] = identify([record for record in records if record], root)
    problems = list(dict.fromkeys(problems))
    if not (classes and splits) and not any(problem.fatal for problem in problems):
        raise UserError(f"Found no labelled images in {root}. Name the folder that holds both images and labels.")
    ids = [category_ids.get(index, index) for index in range(len(classes))]
    held_out = (KOLEKTOR if layout == "masks" else preset).held_out
    description = f"{layout}, {preset.name}" if preset.name else layout
    return Dataset(root, description, classes, ids, splits, problems, held_out)


def _read_labels(
    source: Path, root: Path, files: list[Path], problems: list[Problem]
) -> tuple[str, Annotated, dict[str, int]]:
    """The format, its labels, and the classes that it declares with their numbers."""
    images = images_among(files)
    names = {bare_name(image.name) for image in images}
    candidates = {
        "YOLO": label_files(files),
        "VOC": with_suffix(files, ".xml"),
        "masks": [path for path in with_suffix(files, *IMAGE_SUFFIXES) if is_mask(path)],
    }
    paired = {layout: [path for path in paths if subject(path) in names] for layout, paths in candidates.items()}
    most = max(map(len, paired.values()))
    is_yaml = source.is_file() and source.suffix.lower() != ".json"
    config = source if is_yaml else find_config(files) if source.is_dir() else None
    configured = is_yaml or (config and paired["YOLO"])
    if not configured and (documents := _coco_files(source, files, most)):
        return "COCO", *read_coco(root, files, documents, problems)
    # Where a set comes in several formats, VOC names its classes itself; YOLO needs its data.yaml for that.
    preference = ("YOLO", "VOC", "masks") if config else ("VOC", "YOLO", "masks")
    layout = "YOLO" if is_yaml else next(name for name in preference if len(paired[name]) >= most / 2)
    if other := {"YOLO": "VOC", "VOC": "YOLO"}.get(layout):
        covered = set(map(subject, paired[layout]))
        detail = f"the data set is {layout}, but this image is labelled in {other} alone; convert or remove it."
        strays = (path for path in paired[other] if subject(path) not in covered)
        problems += [Problem("mixed formats", str(path), detail, fatal=True) for path in strays]
    if layout == "YOLO":
        annotated, classes = read_yolo(root, files, config, problems)
        return layout, annotated, {name: number for number, name in enumerate(classes)}
    labels = candidates[layout]
    if layout == "masks":  # KolektorSDD2 is often passed on with a stray `10301 (copy).png` and its mask
        images, labels = ([path for path in paths if not path.stem.endswith(" (copy)")] for paths in (images, labels))
    pairs = pair_labels(images, labels, root, problems)
    parse = parse_voc if layout == "VOC" else parse_mask
    return layout, read_label_files(arrange(pairs, files, root, problems), pairs, parse, problems), {}


def _coco_files(source: Path, files: list[Path], labelled_otherwise: int) -> dict[Path, dict[str, Any]]:
    """Beside labels of another format, a broken JSON file is a stray, and one with fewer images only an export."""
    if source.is_file():
        return coco_documents([source])
    try:
        documents = coco_documents(files)
    except UserError:
        if not labelled_otherwise:
            raise
        return {}
    listed = sum(len(document["images"] or ()) for document in documents.values())
    return documents if listed >= labelled_otherwise else {}


def identify(records: list[Record], root: Path) -> list[Record]:
    """Sort by image id, as COCO's tools do. Without ids of its own a split uses file names, or paths if they repeat."""
    stems = [record.path.stem for record in records]
    numbers = [int(stem) if stem.isdecimal() else stem for stem in stems]
    paths = [Path(os.path.relpath(record.path, root)).as_posix() for record in records]
    for ids in ([record.image_id for record in records], numbers, stems, paths):
        if "" not in ids and len(set(ids)) == len(ids) and len(set(map(type, ids))) == 1:
            for record, image_id in zip(records, ids):
                record.image_id = image_id
            break
    return sorted(records, key=lambda record: record.image_id)
