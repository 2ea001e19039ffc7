"""What a search for duplicates found. A run keeps it, so that later commands need not decode every image again."""

import contextlib
import hashlib
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.data.records import Record
from common.files import write_atomically

SEARCH_FILE = "duplicates.npz"  # in a run's folder
METHOD = 1  # raise it with any change to what a search finds, so that kept ones are made again


class Search(NamedTuple):
    question: str  # a digest of all that the answer depends on
    links: np.ndarray  # (L, 2) the numbers of images that show the same picture, enough to join each family of them
    digests: np.ndarray  # (N,) of each image's pixels
    imprints: np.ndarray  # (N, PROJECTIONS)
    bit_depth: int  # that the 16-bit files among them use, or 0

    def save(self, folder: Path) -> None:
        content = io.BytesIO()
        np.savez(content, **self._asdict())
        write_atomically(folder / SEARCH_FILE, content.getbuffer())

    @classmethod
    def kept_in(cls, folder: Path) -> "Search | None":
        """A missing or damaged file only costs a new search."""
        try:
            with np.load(folder / SEARCH_FILE) as stored:
                question, links, digests, imprints, bit_depth = (stored[name] for name in cls._fields)
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            return None
        return cls(str(question), links, digests, imprints, int(bit_depth))


def question_of(records: Sequence[Record], held_out: Sequence[bool], among_the_rest: bool) -> str:
    """It changes with any label, and whenever an image's file is written, moved or replaced."""
    digest = hashlib.sha256(ascii((METHOD, list(held_out), among_the_rest)).encode())
    for record in records:
        digest.update(ascii(str(record.path)).encode() + record.boxes.tobytes() + record.labels.tobytes())
        with contextlib.suppress(OSError):  # the search itself names a file that is gone
            status = record.path.stat()
            digest.update(ascii((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()
