"""A font that can draw a name in any script, or failing that, a stand-in that can be read."""

import functools
import unicodedata
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font

BUNDLED = str(Path(matplotlib.get_data_path()) / "fonts" / "ttf" / "DejaVuSans.ttf")


@functools.cache
def legible(name: str, stand_in: str) -> tuple[str, str]:
    """The text to draw and its font file. Without a font for `name`, its drawable part follows `stand_in`."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if _covers(BUNDLED, name):
        return name, BUNDLED
    from matplotlib.font_manager import findSystemFonts

    for path in sorted(findSystemFonts()):
        if "lastresort" not in path.lower() and _covers(path, name):
            return name, path
    return " ".join([stand_in, *"".join(letter for letter in name if _covers(BUNDLED, letter)).split()]), BUNDLED


def _covers(path: str, text: str) -> bool:
    try:
        font = FT2Font(path)
    except (RuntimeError, OSError, TypeError):
        return False
    return font.scalable and all(font.get_char_index(ord(letter)) for letter in text)
