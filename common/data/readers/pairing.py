"""Which label file belongs to which image, and which image a name in a list or a COCO file means."""

import filecmp
import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from common.data.decoding import IMAGE_SUFFIXES
from common.data.readers.files import MASK_ENDING, ROLE_WORDS, is_in_its_images_folder, split_named, split_of, words
from common.data.records import Problem


def bare_name(name: str) -> str:
    """A name without its image extension, in the one Unicode form that macOS and others can share."""
    stem, dot, suffix = unicodedata.normalize("NFC", name).rpartition(".")
    return stem if dot and f".{suffix.lower()}" in IMAGE_SUFFIXES else stem + dot + suffix


def subject(label: Path) -> str:
    """The bare name of the image that a label file is about."""
    if is_in_its_images_folder(label):
        return label.parent.name
    return bare_name(MASK_ENDING.sub("", label.stem) if label.suffix.lower() in IMAGE_SUFFIXES else label.stem)


def loosely(name: str) -> str:
    """Without what tools and file systems change in a name: its case, and percent signs for letters."""
    return unicodedata.normalize("NFC", unquote(name)).casefold().strip()


@functools.lru_cache(maxsize=4096)
def _place(folder: Path) -> tuple[str, ...]:
    """A folder's path without the parts that tell images from labels, so that twin folders compare equal."""
    kept = (
        part
        for part in folder.parts
        if not (words(part) and set(words(part)) <= ROLE_WORDS and not re.search(r"\d", part))
    )
    return tuple((split_named(part) or part) + re.sub(r"\D", "", part) for part in kept)


def pair_labels(images: list[Path], labels: list[Path], root: Path, problems: list[Problem]) -> dict[Path, Path | None]:
    """Each image's one label file."""
    found = gather_labels(images, labels, root, problems)
    for image, own in found.items():
        if any(not filecmp.cmp(own[0], other, shallow=False) for other in own[1:]):
            detail = f"it has label files that differ, {own[0]} and {own[1]}; remove one."
            problems.append(Problem("ambiguous label", str(image), detail, fatal=True))
    return {image: own[0] if own else None for image, own in found.items()}


def gather_labels(
    images: list[Path], labels: list[Path], root: Path, problems: list[Problem]
) -> dict[Path, list[Path]]:
    """Each image's label files: those in the twin folder or beside it, or else those left of that name."""
    in_place = defaultdict(list)
    for label in labels:
        in_place[_place(label.parent), subject(label)].append(label)
    found = {image: in_place.get((_place(image.parent), bare_name(image.name)), []) for image in images}

    claimed = {label for own in found.values() for label in own}
    unlabelled = ImageIndex([image for image, own in found.items() if not own], root)
    for label in (label for label in labels if label not in claimed):
        folder = label.parent.parent if is_in_its_images_folder(label) else label.parent
        owners = unlabelled.find(f"{folder.name}/{subject(label)}", near=folder)
        if not owners:
            problems.append(Problem("label without image", str(label), "no image has this name."))
            continue
        found[owners[0]] = [*found[owners[0]], label]
        for other in owners[1:]:
            if filecmp.cmp(owners[0], other, shallow=False):
                found.pop(other, None)
                problems.append(Problem("image filed twice", str(other), f"a copy of {owners[0]}; counted once."))
            else:
                detail = f"it could belong to {owners[0]} or to {other}; rename one."
                problems.append(Problem("ambiguous label", str(label), detail, fatal=True))
    return found


class ImageIndex:
    """Looks images up by a path that was written on another machine, or before the folder moved."""

    def __init__(self, images: Iterable[Path], root: Path) -> None:
        self.root = root
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self.by_name[loosely(bare_name(image.name))].append(image)

    def find(self, written: str, near: Path, split: str | None = None) -> list[Path]:
        """The best matches: by how much of the written path they end with, then by split, then by nearness."""
        parts = PurePosixPath(written.replace("\\", "/")).parts or ("",)
        candidates = self.by_name.get(loosely(bare_name(parts[-1])), [])
        if len(candidates) < 2:
            return candidates
        split = split or split_of(near, self.root)

        def shared(a: Iterable[str], b: Iterable[str]) -> int:
            return [*(x == y for x, y in zip(a, b)), False].index(False)

        def fit(image: Path) -> tuple[int, ...]:
            return (
                bare_name(image.name) == bare_name(parts[-1]),
                shared(reversed(image.parts[:-1]), reversed(parts[:-1])),
                split_of(image.parent, self.root) == split,
                shared(image.parts, near.parts),
                image.name == parts[-1],
            )

        best = max(map(fit, candidates))
        return [image for image in candidates if fit(image) == best]

    def find_one(self, written: str, source: Path, split: str | None, where: str) -> Path | Problem:
        found = self.find(written, source.parent, split)
        if len(found) == 1:
            return found[0]
        if found:
            return Problem("ambiguous image", where, f"'{written}' could be {found[0]} or {found[1]}.", fatal=True)
        return Problem("missing image", where, f"'{written}' is not under {self.root}; restore or unlist it.", True)
