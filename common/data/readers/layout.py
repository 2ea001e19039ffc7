"""Which images form which split, for the formats that have one label file an image."""

import functools
from collections import defaultdict
from pathlib import Path

from common.data.readers.files import ROLE_WORDS, SPLIT_WORDS, read_lines, says_good, split_named, split_of, with_suffix
from common.data.readers.pairing import ImageIndex
from common.data.records import Problem

Layout = dict[str, list[Path]]


def listed_images(listing: Path, index: ImageIndex, split: str, problems: list[Problem]) -> list[Path]:
    images = []
    for number, line in read_lines(listing):
        found = index.find_one(line, listing, split, f"{listing}:{number}")
        if isinstance(found, Problem):
            problems.append(found)
        else:
            images.append(found)
    return list(dict.fromkeys(images))


def split_lists(files: list[Path], images: list[Path]) -> dict[str, Path]:
    """Files such as `train.txt` that list a split's images. VOC's `ImageSets/Main` comes first."""
    stems = {image.stem for image in images}
    texts = [path for path in with_suffix(files, ".txt") if path.stem not in stems]
    lists: dict[str, Path] = {}
    for names in (SPLIT_WORDS, {"trainval": "train"}):
        for path in sorted(texts, key=lambda path: path.parent.name != "Main"):
            if (split := names.get(path.stem.lower())) and path.parent.name not in ("Segmentation", "Layout"):
                lists.setdefault(split, path)
    return lists


def arrange(
    pairs: dict[Path, Path | None], files: list[Path], root: Path, problems: list[Problem], good_folders: bool = False
) -> Layout:
    """By list files where there are any, else by folder names; what neither places is training data.

    Sets of masks keep their good parts, which have none, in `good_folders`.
    """
    labelled_folders = {image.parent for image, label in pairs.items() if label}
    labelled_tops = {folder.parts[: len(root.parts) + 1] for folder in labelled_folders}

    @functools.cache
    def belongs(folder: Path) -> bool:  # a preview beside the README does not, nor another tool's `runs/train`
        top = folder.parts[: len(root.parts) + 1]
        named = [part for part in folder.parts[len(root.parts) :] if part.lower() in ROLE_WORDS or split_named(part)]
        if good_folders and any(map(says_good, folder.parts[len(root.parts) :])):
            return True
        return folder in labelled_folders or bool(named) and (top in labelled_tops or top[-1] == named[0])

    index = ImageIndex((image for image in pairs if belongs(image.parent)), root)
    lists = split_lists(files, list(pairs))
    layout = {split: listed_images(listing, index, split, problems) for split, listing in lists.items()}
    placed = {image for images in layout.values() for image in images}
    by_folder = defaultdict(list)
    for image in (image for image in pairs if image not in placed):
        split = split_of(image.parent, root) or "train"
        if not belongs(image.parent):
            problems.append(Problem("image left out", str(image), "nothing in its folder has labels."))
        elif layout.get(split):
            problems.append(Problem("image left out", str(image), f"it is not listed in {lists[split]}."))
        else:
            by_folder[split].append(image)
    folders = {image.parent: split_of(image.parent, root) for image in by_folder.get("train", [])}
    for folder in (folder for folder, split in folders.items() if not split and "train" in folders.values()):
        problems.append(Problem("folder in no split", str(folder), "its images are added to the training split."))
    return layout | {split: images for split, images in by_folder.items() if images}
