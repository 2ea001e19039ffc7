"""Writing files so that a kill or a full disk never leaves half of one."""

import json
import os
from pathlib import Path
from typing import Any

from common.errors import UserError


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


def new_folder(wanted: Path) -> Path:
    """Create `wanted` or, if that is taken, the first free one of `wanted-2`, `wanted-3`, ..."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    folder, number = wanted, 1
    while True:
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
            folder = wanted.with_name(f"{wanted.name}-{number}")
        else:
            return folder
