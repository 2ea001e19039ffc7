"""The format of what we store, and the way up to it from each earlier one.

A stored file names every setting. So adding, renaming or reinterpreting one after a release takes a new version, with
a migration that states the old meaning; `tests/stored` fails until it has one.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from common.errors import UserError
from common.store import format1

FORMAT_VERSION = 2
Kind = Literal["checkpoint", "config", "export"]
MIGRATIONS: dict[int, dict[Kind, Callable[[dict[str, Any]], dict[str, Any]]]] = {  # each to the next version
    1: {"checkpoint": format1.checkpoint, "config": format1.config, "export": format1.export},
}


def upgrade(stored: dict[str, Any], kind: Kind, path: Path) -> dict[str, Any]:
    """In memory only: the file stays as it is."""
    version = stored["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, from a later release: upgrade defectdet to open it.")
    for older in range(version, FORMAT_VERSION):
        stored = MIGRATIONS[older][kind](stored)
    return stored
