"""Finding a data set's files, and telling from a path which split it belongs to."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from common.data.images import IMAGE_SUFFIXES
from common.errors import UserError
from common.files import OUTPUT_MARKER

MAX_LABEL_BYTES = 32 << 20
SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "eval"), "val")
# Folder names that say what a file is, not which image it is about.
ROLE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "label", "labels", "lable", "annotation", "annotations"}
ROLE_WORDS |= {"xml", "xmls", "txt", "mask", "masks", "gt", "set", "obj", "data"}
MASK_FOLDERS = {"mask", "masks", "gt"}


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
    if folder.name.startswith((".", "__MACOSX", "@eaDir")) or (folder / OUTPUT_MARKER).exists():
        return False
    if not folder.is_symlink():
        return True
    second_name = folder.resolve().is_relative_to(root.resolve()) and not split_named(folder.name)
    return not second_name and all(folder.resolve() != parent.resolve() for parent in folder.parents)


def with_suffix(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [path for path in files if path.name.lower().endswith(suffixes)]


def is_mask(path: Path) -> bool:
    in_mask_folder = path.parent.name.lower() in MASK_FOLDERS or path.parent.parent.name.lower() in ("masks", "gt")
    return in_mask_folder or bool(re.search(r"_(GT|gt|mask)( \(.*\))?\.(?i:png|bmp|tiff?)$", path.name))


def images_among(files: Iterable[Path]) -> list[Path]:
    return [path for path in with_suffix(files, *IMAGE_SUFFIXES) if not is_mask(path)]


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def split_named(name: str) -> str | None:
    """The split that a folder is named for: `valid`, `train2017` and `test_images` are, `stress-test` is not."""
    rest = [word for word in words(name) if word not in ROLE_WORDS]
    return SPLIT_WORDS.get(rest[0]) if len(rest) == 1 else None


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


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it again as UTF-8.") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    return [(number, line.strip()) for number, line in enumerate(read_text(path).splitlines(), 1) if line.strip()]
