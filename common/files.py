"""Writing files so that a kill or a full disk never leaves half of one, and so that nothing is overwritten."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from common.errors import UserError

OUTPUT_MARKER = ".defectdet"  # in every folder that we fill, so that none is ever read as part of a data set
LOCK = ".lock"
DEMO_DATA = "demo-data"  # in the folder of a run that made its own


def write_atomically(path: Path, content: bytes | memoryview | str, durable: bool = True) -> None:
    with open_atomically(path, durable) as file:
        file.write(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)


@contextlib.contextmanager
def open_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """The file gets its name only once it is whole. A `durable` one also outlasts a power cut, which takes longer."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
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


@contextlib.contextmanager
def hold(folder: Path, wait: float = 0) -> Iterator[bool]:
    """Keep other processes out of a folder; yields whether that could be done. The lock dies with its process."""
    import filelock

    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK, timeout=wait)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(filelock.Timeout):
            stack.enter_context(lock)
        yield lock.is_locked


@contextlib.contextmanager
def new_folder(named: Path | None, default: Path) -> Iterator[Path]:
    """Hold an empty folder for output: the one `named`, or the first free one of `default`, `default-2`, ..."""
    numbered = (default.with_name(f"{default.name}-{number}") for number in itertools.count(2))
    for folder in [named] if named else itertools.chain([default], numbered):
        if not is_free(folder):
            continue
        with hold(folder) as held:
            if held and is_free(folder):  # another process may have filled it in between
                (folder / OUTPUT_MARKER).touch()
                yield folder
                return
    raise UserError(f"{named} is in use, and is never overwritten. Choose another --out.")


def require_path(path: str | Path, what: str) -> Path:
    found = Path(path).expanduser().absolute()
    if not str(path) or not found.exists():
        raise UserError(f"There is no {what} at '{path}'.")
    return found
