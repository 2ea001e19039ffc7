"""`read_dataset` tells the format from the files, and reads any of them into records. It never writes."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from common.data.presets import KOLEKTOR
from common.data.readers.class_lists import find_config
from common.data.readers.coco import SAVED_INFO, coco_documents, read_coco
from common.data.readers.files import head_of, images_among, list_files, masks_among, with_suffix
from common.data.readers.good_parts import doubt_good_parts, holds_boxes
from common.data.readers.labelme import LABELME_SIGN, parse_labelme
from common.data.readers.labels import Annotated, name_classes, read_label_files, to_record
from common.data.readers.layout import arrange
from common.data.readers.masks import read_masks
from common.data.readers.other_formats import OPAQUE_SUFFIXES, describe, recognise_format
from common.data.readers.pairing import bare_name, loosely, pair_labels, subject
from common.data.readers.voc import parse_voc
from common.data.readers.yolo import label_files, read_yolo
from common.data.records import SPLITS, Dataset, Problem, Record
from common.errors import UserError
from common.files import OUTPUT_MARKER

Candidates = dict[str, list[Path]]  # for each format with a file an image, the files that would be its labels


def read_dataset(source: Path) -> Dataset:
    """A folder, a data.yaml or a COCO file, with its splits as they lie. What is wrong goes into `problems`."""
    source = Path(os.path.abspath(source))
    root = _root_of(source)
    files = list_files(root)
    problems: list[Problem] = []
    candidates = _candidates(files)
    layout, annotated, declared = _read_labels(source, root, files, candidates, problems)
    doubt_good_parts(annotated, layout, candidates, root, files, problems)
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
    if not any(len(record.labels) for records in splits.values() for record in records):
        _explain_absence(root, files, candidates, readable=bool(classes and splits), problems=problems)
    ids = [category_ids.get(index, index) for index in range(len(classes))]
    held_out = (KOLEKTOR if layout == "masks" else preset).held_out
    description = f"{layout}, {preset.name}" if preset.name else layout
    return Dataset(root, description, classes, ids, splits, problems, held_out)


def _root_of(source: Path) -> Path:
    if not source.exists():
        raise UserError(f"There is no data set at {source}.")
    known = recognise_format(source) if source.is_file() else None
    if source.is_file() and not with_suffix([source], ".yaml", ".yml", ".json"):
        cause = describe(known) if known else "name its folder, its data.yaml or its COCO JSON file."
        raise UserError(f"{source} is not a data set: {cause}")
    root = source if source.is_dir() else source.parent
    if (root / OUTPUT_MARKER).exists() and (root / "images").is_dir():
        raise UserError(
            f"{root} is predict's output, with boxes drawn on its images. "
            "Train on the original images, or on the folder that --save labelme writes."
        )
    return root.parent if source.suffix.lower() == ".json" and root.name.lower() == "annotations" else root


def _candidates(files: list[Path]) -> Candidates:
    """In the order of preference where a set comes in several formats: those that name their classes come first."""
    return {
        "VOC": [path for path in with_suffix(files, ".xml") if b"<annotations>" not in head_of(path)],
        "LabelMe": [path for path in with_suffix(files, ".json") if LABELME_SIGN.search(head_of(path))],
        "YOLO": label_files(files),
        "masks": masks_among(files),
    }


def _read_labels(
    source: Path, root: Path, files: list[Path], candidates: Candidates, problems: list[Problem]
) -> tuple[str, Annotated, dict[str, int]]:
    """The format, its labels, and the classes that it declares with their numbers."""
    images = images_among(files)
    names = {loosely(bare_name(image.name)) for image in images}
    paired = {name: [path for path in paths if loosely(subject(path)) in names] for name, paths in candidates.items()}
    is_yaml = source.is_file() and source.suffix.lower() != ".json"
    config = source if is_yaml else find_config(files) if source.is_dir() else None
    configured = is_yaml or bool(config and paired["YOLO"])
    labelme = set(candidates["LabelMe"])
    rest = [path for path in files if path not in labelme]
    documents = {} if configured else _coco_files(source, rest, max(map(len, paired.values())))
    if documents:
        return "COCO", *read_coco(root, files, documents, problems)

    layout = "YOLO" if is_yaml else _choose_layout(paired, prefers_yolo=configured)
    if layout == "YOLO":
        annotated, classes = read_yolo(root, files, config, problems)
        return layout, annotated, {name: number for number, name in enumerate(classes)}
    if layout == "masks":
        return layout, read_masks(root, files, images, candidates[layout], problems), {}
    pairs = pair_labels(images, candidates[layout], root, problems)
    parse = parse_voc if layout == "VOC" else parse_labelme
    return layout, read_label_files(arrange(pairs, files, root, problems), pairs, parse, problems), {}


def _choose_layout(paired: Candidates, prefers_yolo: bool) -> str:
    """The first that leaves out no image which another has boxes for, or failing that, the first with many labels."""
    order = sorted(paired, key=lambda name: name != "YOLO") if prefers_yolo else list(paired)
    most = max(map(len, paired.values()))
    present = [name for name in order if paired[name]]
    for name in present:
        covered = {loosely(subject(path)) for path in paired[name]}
        strays = ((path, other) for other in present for path in paired[other] if loosely(subject(path)) not in covered)
        if not any(holds_boxes(path, other) for path, other in strays):
            return name
    return next(name for name in order if len(paired[name]) >= most / 2)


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
    # What --save-labels left in the folder must not hide the labels that it was made from.
    originals = {path: document for path, document in documents.items() if document.get("info") != SAVED_INFO}
    if originals or labelled_otherwise:
        documents = originals
    listed = sum(len(document["images"] or ()) for document in documents.values())
    return documents if listed >= labelled_otherwise else {}


def _explain_absence(
    root: Path, files: list[Path], candidates: Candidates, readable: bool, problems: list[Problem]
) -> None:
    """No box was read. Raises, with the true cause, unless that is in `problems` or the set is of good parts alone."""
    ours = {*candidates["VOC"], *candidates["LabelMe"]}
    for path in (path for path in files if path not in ours):
        known = recognise_format(path)
        if known and not coco_documents([path]):
            raise UserError(f"{path}: {describe(known)}")
    if readable or any(problem.fatal for problem in problems):
        return
    for layout, paths in candidates.items():
        orphan = next((path for path in paths if holds_boxes(path, layout)), None)
        if orphan:
            raise UserError(
                f"{orphan} looks like a {layout} label, but no image in {root} has its name. "
                "Name the folder that holds both images and labels, and name each pair alike."
            )
    opaque = Counter(path.suffix for path in with_suffix(files, *OPAQUE_SUFFIXES, ".zip", ".rar", ".7z", ".tar", ".gz"))
    if opaque:
        found = ", ".join(f"{count} {suffix}" for suffix, count in opaque.items())
        raise UserError(f"{root} has no labels that we read, but {found} files. Unpack them, or convert them to COCO.")
    raise UserError(f"Found no labelled images in {root}. Name the folder that holds both images and labels.")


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
