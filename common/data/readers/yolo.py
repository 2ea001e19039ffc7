"""YOLO: a text file an image, with rows `class cx cy w h` or `class x1 y1 x2 y2 x3 y3 ...` in shares of the image."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from common.data.readers.files import (
    SPLIT_WORDS,
    images_among,
    list_files,
    read_bytes,
    read_lines,
    read_text,
    split_named,
    split_of,
    with_suffix,
)
from common.data.readers.labels import Annotated, Annotation, Label, read_label_files
from common.data.readers.layout import Layout, arrange, listed_images
from common.data.readers.pairing import ImageIndex, pair_labels
from common.data.records import Problem
from common.errors import UserError

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "labels.txt", "_darknet.labels")
MAX_CLASSES = 10_000
LOOKS_LIKE_PIXELS = 1.5


def label_files(files: list[Path]) -> list[Path]:
    other = re.compile(rf"(readme|licen[cs]e).*|{'|'.join([*SPLIT_WORDS, 'trainval', 'classes', 'labels'])}", re.I)
    stems = {image.stem for image in images_among(files)}
    texts = (path for path in with_suffix(files, ".txt") if "ImageSets" not in path.parts)
    return [path for path in texts if path.stem in stems or not other.fullmatch(path.stem)]


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.load(read_text(path), yaml.BaseLoader)  # all text, so that a class `no` or `007` keeps its name
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return config if isinstance(config, dict) else {}


def find_config(files: list[Path]) -> Path | None:
    """The topmost YAML file that describes a data set."""
    describing = re.compile(rb"""^(\xef\xbb\xbf|{)?["']?(names|train)["']? *:""", re.MULTILINE)
    configs = _topmost([path for path in with_suffix(files, ".yaml", ".yml") if describing.search(read_bytes(path))])
    if len({path.parent for path in configs}) > 1:
        raise UserError(f"Both {configs[0]} and {configs[-1]} describe a data set: name the one that you mean.")
    return min(configs, key=lambda path: path.stem != "data", default=None)


def _topmost(paths: list[Path]) -> list[Path]:
    depth = min((len(path.parts) for path in paths), default=0)
    return [path for path in paths if len(path.parts) == depth]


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

    names = _class_names(config, config_path, files)
    annotated = read_label_files(
        layout, pairs, lambda path: _parse(path, names, "kpt_shape" in config, problems), problems
    )
    if not names:
        numbers = [int(label.name[5:]) for items in annotated.values() for _, found in items for label in found.labels]
        names = [f"class{number}" for number in range(max(numbers, default=-1) + 1)]
        problems.append(Problem("unnamed classes", str(root), "no data.yaml or classes.txt names the classes."))
    return annotated, names


def _parse(path: Path, names: list[str], keypoints: bool, problems: list[Problem]) -> Annotation:
    annotation = Annotation(relative=True)
    for number, line in read_lines(path):
        try:
            annotation.labels.append(
                _parse_row(" ".join(line.split()[:5]) if keypoints else line, names, f"{path}:{number}")
            )
        except ValueError as error:
            problems.append(Problem("malformed label", f"{path}:{number}", f"{error}: {line[:60]!r}.", fatal=True))
    return annotation


def _parse_row(line: str, names: list[str], where: str) -> Label:
    expected = "expected `class cx cy w h` or a polygon, as numbers with decimal points and spaces between them"
    try:
        index, *values = map(float, line.split())
    except ValueError:
        raise ValueError(expected) from None
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"{expected}, but found {len(values) + 1} values")
    if not (index.is_integer() and 0 <= index < (len(names) or MAX_CLASSES)):
        raise ValueError(f"the class must be a whole number from 0 to {(len(names) or MAX_CLASSES) - 1}")
    if not all(abs(value) <= LOOKS_LIKE_PIXELS for value in values):
        raise ValueError("coordinates must be shares of the image from 0 to 1, not pixels")
    if len(values) == 4:
        x, y, width, height = values
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return Label(names[int(index)] if names else f"class{int(index)}", box, where)


def _class_names(config: dict[str, Any], source: Path | None, files: list[Path]) -> list[str]:
    names = config.get("names")
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    elif not names:
        listings = _topmost([path for path in files if path.name.lower() in NAME_FILES])
        lists = {path: [line for _, line in read_lines(path)] for path in listings}
        source, names = max(lists.items(), key=lambda item: len(item[1]), default=(source, []))
        for path, own in lists.items():
            if own != names[: len(own)]:  # a labelling tool only ever adds to its list
                raise UserError(f"{source} and {path} number the classes differently: make the labels agree.")
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise UserError(f"{source}: `names` must be a list of class names, or map 0, 1, 2, ... to them without gaps.")
    if len(set(names)) < len(names):
        raise UserError(f"{source}: two classes are called '{max(names, key=names.count)}'; rename one.")
    return names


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
