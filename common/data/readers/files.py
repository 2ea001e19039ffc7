"""Finding a data set's files, and telling from a path which split it belongs to."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from common.data.decoding import IMAGE_SUFFIXES, UnreadableImage, read_rgb
from common.errors import UserError
from common.files import OUTPUT_MARKER

MAX_LABEL_BYTES = 32 << 20
MAX_JSON_BYTES = 2 << 30
HEAD_BYTES = 1 << 16
SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "eval"), "val")
# Folder names that say what a file is, not which image it is about.
ROLE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "label", "labels", "lable", "annotation", "annotations"}
ROLE_WORDS |= {"xml", "xmls", "txt", "mask", "masks", "gt", "set", "obj", "data"}
ROLE_WORDS |= {"json", "jsons", "ground", "truth", "groundtruth"}
MASK_FOLDERS = {"masks", "mask_images", "gt", "ground_truth", "ground-truth", "ground truth", "groundtruth"}
LABEL_FOLDERS = {"label", "labels", "annotation", "annotations", "ann", "ann_dir", "segmentationclass"}
MASK_ENDING = re.compile(r"_(GT|gt|mask_?\d?|label)(?=( \(.*\))?$)")
DERIVED_FOLDER = re.compile(r"SegmentationObject\w*|\w+Visualization")  # further renderings of the same labels
GOOD_WORDS = {"good", "ok", "normal", "free"}
GOOD_PHRASE = re.compile(r"(no|non)(defect(s|ive)?|damage)|defectfree|negatives?|backgrounds?")


def list_files(folder: Path) -> list[Path]:
    """Every file below a folder, sorted, following links; not hidden files, archive leftovers or our output."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.")

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if _holds_data(here / name, folder))
        found += [here / name for name in sorted(names) if not name.startswith(".")]
    return found


def _holds_data(folder: Path, root: Path) -> bool:
    if DERIVED_FOLDER.fullmatch(folder.name):
        return False
    if folder.name.startswith((".", "__MACOSX", "@eaDir")) or (folder / OUTPUT_MARKER).exists():
        return False
    if not folder.is_symlink():
        return True
    second_name = folder.resolve().is_relative_to(root.resolve()) and not split_named(folder.name)
    return not second_name and all(folder.resolve() != parent.resolve() for parent in folder.parents)


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [path for path in files if path.name.lower().endswith(suffixes)]


def is_lossy(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg", ".jpe", ".jfif")


def masks_among(files: Iterable[Path]) -> list[Path]:
    """Some names and folders always mean a mask. Others do only if there is an image for it to be the mask of."""
    pictures = with_suffix(files, *IMAGE_SUFFIXES)
    masks = {path for path in pictures if _is_named_as_mask(path)}
    possible = {path for path in pictures if path.stem.lower().endswith("_label") or _is_in(path, LABEL_FOLDERS)}
    stems = {path.stem for path in pictures if path not in masks and path not in possible}
    masks |= {path for path in possible if MASK_ENDING.sub("", path.stem) in stems}

    photographs = {path.with_suffix("") for path in pictures if is_lossy(path)}
    beside = (
        [path for path in pictures if not is_lossy(path) and path.with_suffix("") in photographs] if photographs else []
    )
    sample = beside[:: len(beside) // 8 + 1]
    if 2 * sum(map(_looks_like_a_mask, sample)) > len(sample):  # and not the same picture in two formats
        masks.update(beside)
    return [path for path in pictures if path in masks]


def images_among(files: Iterable[Path]) -> list[Path]:
    pictures = with_suffix(files, *IMAGE_SUFFIXES)
    masks = set(masks_among(pictures))
    return [path for path in pictures if path not in masks]


def _is_named_as_mask(path: Path) -> bool:
    in_mask_folder = path.parent.name.lower() == "mask" or _is_in(path, MASK_FOLDERS) or is_in_its_images_folder(path)
    return in_mask_folder or bool(re.search(r"_(GT|gt|mask_?\d?)( \(.*\))?\.(?i:png|bmp|tiff?)$", path.name))


def is_in_its_images_folder(mask: Path) -> bool:
    """As MVTec LOCO keeps the masks of `crack/007.png` in `ground_truth/crack/007/`."""
    return mask.parent.name.isdecimal() and mask.parts[-4:-3] == ("ground_truth",)


def _is_in(path: Path, folders: set[str]) -> bool:
    return any(name.lower() in folders for name in path.parts[-3:-1])


def _looks_like_a_mask(path: Path) -> bool:
    """Mostly pure black, or else only a few flat colours."""
    try:
        pixels = read_rgb(path).max(2)
    except UnreadableImage:
        return False
    return bool((pixels == 0).mean() > 0.7 or len(np.unique(pixels)) <= 16)


def tidy_name(name: object) -> str:
    """A class's name, with any run of white space as one plain space."""
    return "" if name is None else " ".join(str(name).split())


def says_good(name: str) -> bool:
    """Whether a folder or a flag is named for parts without defects: `good`, `OK_images`, `MT_Free`, `no defect`."""
    found = [word for word in words(name) if word not in ROLE_WORDS]
    return bool(GOOD_WORDS.intersection(found) and "not" not in found or GOOD_PHRASE.fullmatch("".join(found)))


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def split_named(name: str) -> str | None:
    """The split that a folder is named for: `valid`, `train2017` and `test_images` are, `stress-test` is not."""
    rest = [word for word in words(name) if word not in ROLE_WORDS]
    return SPLIT_WORDS.get(rest[0]) if len(rest) == 1 else None


def is_telling(name: str) -> bool:
    """Whether a folder's name says more than which split, or which kind of file, it holds."""
    return not split_named(name) and not (words(name) and set(words(name)) <= ROLE_WORDS)


def split_of(folder: Path, root: Path) -> str | None:
    """The innermost split that a path names. `Steel-val` names one if it stands beside the likes of `Steel-train`."""

    def mentioned(name: str) -> str | None:
        return next((SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS), None)

    depth = len(folder.parts) - len(root.parts) if folder.is_relative_to(root) else 2
    for place in [folder, *folder.parents][:depth]:
        if split := mentioned(place.name):
            neighbours = (mentioned(other.name) for other in place.parent.iterdir() if other.is_dir())
            if split_named(place.name) or any(other not in (None, split) for other in neighbours):
                return split
    return None


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_LABEL_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_LABEL_BYTES >> 20} MiB for a label or list file.")
    return path.read_bytes()


def head_of(path: Path) -> bytes:
    """Enough of a file to tell its format."""
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_JSON_BYTES >> 30} GiB for a JSON file.")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it again as UTF-8.") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    return [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1) if line.strip()]
