"""YOLO: a text file an image, and perhaps a data.yaml that says where the splits are."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from common.data.readers.class_lists import ClassLists, read_config
from common.data.readers.files import (
    SPLIT_WORDS,
    images_among,
    list_files,
    read_lines,
    split_named,
    split_of,
    with_suffix,
)
from common.data.readers.labels import Annotated, read_label_files
from common.data.readers.layout import Layout, arrange, listed_images
from common.data.readers.pairing import ImageIndex, pair_labels
from common.data.readers.yolo_rows import RowReader
from common.data.records import Problem
from common.errors import UserError

VOC_LISTS = ("Main", "Segmentation", "Layout", "Action")  # folders in ImageSets


def label_files(files: list[Path]) -> list[Path]:
    other = re.compile(rf"(readme|licen[cs]e).*|{'|'.join([*SPLIT_WORDS, 'trainval', 'classes', 'labels'])}", re.I)
    stems = {image.stem for image in images_among(files)}
    texts = (
        path for path in with_suffix(files, ".txt") if not (path.parent.name in VOC_LISTS and "ImageSets" in path.parts)
    )
    return [path for path in texts if path.stem in stems or not other.fullmatch(path.stem)]


def read_yolo(
    root: Path, files: list[Path], config_path: Path | None, problems: list[Problem]
) -> tuple[Annotated, list[str]]:
    config = read_config(config_path) if config_path else {}
    layout: Layout = {}
    if config_path:
        layout, files = _configured_layout(config, config_path, files, problems)
    pairs = pair_labels(images_among(files), label_files(files), root, problems)
    if not layout:
        layout = arrange(pairs, files, root, problems)
    else:
        used = {image for images in layout.values() for image in images}
        unused = {image: split_of(image.parent, root) for image, label in pairs.items() if label and image not in used}
        forgotten = {"val", "test"} - layout.keys()
        for image, split in unused.items():
            if split in forgotten:
                layout.setdefault(split, []).append(image)
            else:
                problems.append(Problem("image left out", str(image), f"no split of {config_path} holds it."))

    lists = ClassLists(root, config_path, files, problems)
    used_labels = (pairs.get(image) for images in layout.values() for image in images)
    names_by_folder = {label.parent: lists.names_for(label.parent) for label in used_labels if label}
    rows = RowReader("kpt_shape" in config, problems)
    annotated = read_label_files(layout, pairs, lambda path: rows.parse(path, names_by_folder[path.parent]), problems)
    rows.finish()
    names = lists.names
    if not names:
        numbers = [int(label.name[5:]) for items in annotated.values() for _, found in items for label in found.labels]
        names = [f"class{number}" for number in range(max(numbers, default=-1) + 1)]
        problems.append(Problem("unnamed classes", str(root), "no data.yaml or classes.txt names the classes."))
    return annotated, names


def _configured_layout(
    config: dict[str, Any], path: Path, files: list[Path], problems: list[Problem]
) -> tuple[Layout, list[Path]]:
    """The splits that a data.yaml names, and `files` with those added that lie outside its folder."""
    layout: Layout = {}
    known = dict.fromkeys(files)

    def include(folder: Path) -> None:
        labels = Path(*("labels" if part == "images" else part for part in folder.parts))
        for place in (folder, labels):
            if place.is_dir() and (place.resolve() != place or not place.is_relative_to(path.parent)):
                known.update(dict.fromkeys(list_files(place)))

    for key, split in SPLIT_WORDS.items():
        entries = config.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if not isinstance(entry, str):
                raise UserError(f"{path}: `{key}` must be a path or a list of paths.")
            tried = _readings(entry, config.get("path"), path.parent)
            found = next((place for place in tried if place.exists()), None)
            if found is None and entry.lower() not in ("null", "none", "~"):
                detail = f"`{key}: {entry}` was not found. Tried: {', '.join(map(str, tried))}."
                problems.append(Problem("missing split", str(path), detail, fatal=split == "train"))
            elif found and found.is_dir():
                include(found)
                inside = (file for file in known if file.parts[: len(found.parts)] == found.parts)
                layout.setdefault(split, []).extend(images_among(inside))
            elif found:
                written = (Path(os.path.abspath(found.parent / line)).parent for _, line in read_lines(found))
                for folder in dict.fromkeys(written):
                    include(folder)
                index = ImageIndex(images_among(known), path.parent)
                layout.setdefault(split, []).extend(listed_images(found, index, split, problems))
    return {split: list(dict.fromkeys(images)) for split, images in layout.items()}, list(known)


def _readings(entry: str, base: Any, folder: Path) -> list[Path]:
    """Where an entry may point: as written, or with leading parts dropped, as exports and moved folders need."""
    written = PurePosixPath(entry.replace("\\", "/"))
    split = next(filter(None, map(split_named, reversed(written.parts))), None)
    tails = [written.parts[start:] for start in range(1, len(written.parts))]
    shortened = [
        folder.joinpath(*tail) for tail in tails if ".." not in tail and (not split or split in map(split_named, tail))
    ]
    literal = [folder / written]
    if isinstance(base, str):
        literal.insert(0, folder / base.replace("\\", "/") / written)
    # Roboflow writes `../train/images` for a folder beside the file; a neighbouring export must not answer to that.
    roboflow = len(written.parts) > 1 and written.parts[0] == ".." and split_named(written.parts[1])
    ordered = [*shortened, *literal] if roboflow else [*literal, *shortened]
    return list(dict.fromkeys(Path(os.path.abspath(place)) for place in ordered))
