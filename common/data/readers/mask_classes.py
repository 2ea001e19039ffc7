"""What the regions of masks are called: by the folders that sort them, or by a list that names their values."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from common.data.readers.class_lists import NAME_FILES, read_names
from common.data.readers.files import LABEL_FOLDERS, MASK_FOLDERS, is_telling, read_lines, says_good

GREY = 0x010101  # a colour is one number, 0xRRGGBB
NO_CLASS = re.compile(r"_*(background|bg|ignore|unlabell?ed|void|none|good|ok|normal)_*", re.IGNORECASE)


def class_folders(masks_of: dict[Path, list[Path]], root: Path) -> dict[Path, str]:
    """Each mask's class, if folders sort the images, or else the masks, into kinds of defect. Else nothing."""
    names = {image: _telling_folder(image, root) for image in masks_of}
    defective = defaultdict(list)
    for image, masks in masks_of.items():
        defective[names[image]].append(bool(masks))
    kinds = {name for name, flags in defective.items() if any(flags)}
    if len(defective) > 1 and _are_classes(kinds) and all(np.mean(defective[name]) > 0.6 for name in kinds):
        return {mask: names[image] for image, masks in masks_of.items() for mask in masks}
    own = {mask: _telling_folder(mask, root) for masks in masks_of.values() for mask in masks}
    kinds = set(own.values())
    return own if len(kinds) > 1 and _are_classes(kinds) and kinds.isdisjoint(names.values()) else {}


def listed_names(files: list[Path]) -> dict[int, str]:
    """From CVAT's labelmap.txt, by colour; or from a list of classes, by the value or its place in VOC's palette."""
    named: dict[int, str] = {}
    for path in files:
        if path.name.lower() == "labelmap.txt":
            rows = (re.match(r"([^#:]+):(\d+),(\d+),(\d+)", line) for _, line in read_lines(path))
            named |= {int(row[2]) << 16 | int(row[3]) << 8 | int(row[4]): row[1] for row in rows if row}
        elif path.name.lower() == "_classes.csv":  # Roboflow's
            rows = (re.fullmatch(r"(\d+), *(.+)", line) for _, line in read_lines(path))
            named |= {int(row[1]) * GREY: row[2] for row in rows if row}
        elif path.name.lower() in (*NAME_FILES, "class_names.txt"):
            names = read_names(path)
            while names and NO_CLASS.fullmatch(names[0]):
                del names[0]
            for number, name in enumerate(names, 1):
                named |= {number * GREY: name, _voc_colour(number): name}
    return named


def value_as_text(value: int) -> str:
    return str(value // GREY) if value % GREY == 0 else f"#{value:06x}"


def _are_classes(names: set[str]) -> bool:
    is_a_series = len(names) > 1 and len({re.sub(r"\d", "", name) for name in names}) == 1  # part01, part02, ...
    return not is_a_series and all(name and not says_good(name) for name in names)


def _telling_folder(path: Path, root: Path) -> str:
    folders = reversed(path.parent.parts[len(root.parts) :])
    return next((name for name in folders if is_telling(name) and name.lower() not in MASK_FOLDERS | LABEL_FOLDERS), "")


def _voc_colour(number: int) -> int:
    """The bits of the number are dealt out to red, green and blue, from their highest bits down."""
    return sum(1 << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8) if number >> bit & 1)
