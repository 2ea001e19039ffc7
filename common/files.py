"""Writing files so that a kill or a full disk never leaves half of one, and so that nothing is overwritten."""

import contextlib
import itertools
import json
import os
import time
from pathlib import Path
from typing import Any

from common.errors import UserError

OUTPUT_MARKER = ".defectdet"  # in every folder that we fill, so that none is ever read as part of a data set


def write_atomically(path: Path, content: bytes | memoryview | str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Any earlier version of it is intact.") from error
    finally:
        if partial.exists():
            partial.unlink()


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    write_atomically(path, json.dumps(content, indent=indent, ensure_ascii=False) + "\n")


def is_free(folder: Path) -> bool:
    """Absent or empty. A log that the shell is writing there does not count."""
    if not folder.is_dir():
        return not folder.exists()
    return all(path.name.startswith(".") or path.suffix == ".log" for path in folder.iterdir())


def refuse_if_taken(folder: Path | None, cure: str = "Choose another --out.") -> None:
    if folder and not is_free(folder):
        raise UserError(f"{folder} is in use, and is never overwritten. {cure}")


def new_folder(wanted: Path) -> Path:
    """Claim `wanted` for output or, if that is taken, the first free one of `wanted-2`, `wanted-3`, ..."""
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        if is_free(folder):
            folder.mkdir(parents=True, exist_ok=True)
            marker = folder / OUTPUT_MARKER
            # Creating the marker is the claim, so jobs that start together differ. An old one has been abandoned.
            with contextlib.suppress(FileExistsError):
                marker.touch(exist_ok=marker.exists() and time.time() - marker.stat().st_mtime > 2)
                break
    return folder
