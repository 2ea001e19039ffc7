"""Decoded pixels, shared by the loader's workers: in memory as far as that goes, and then in a temporary file."""

import contextlib
import mmap
import os
import tempfile
import warnings
import weakref
from multiprocessing import reduction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from common import machine


class Room(NamedTuple):
    """In bytes."""

    memory: int = 0
    disk: int = 0


def cache_room(cache_gb: float, workers: int) -> Room:
    """All ranks and jobs together keep to a third of the memory, and half of the free shared memory and disk."""
    memory = machine.memory_bytes() / 3
    if workers:
        memory = min(memory, machine.free_shared_bytes() / 2)
    disk = machine.free_disk_bytes(disk_folder()) / 2 if cache_gb else 0
    return Room(int(min(cache_gb * 2**30, memory / machine.sharers())), int(disk / machine.sharers()))


def disk_folder() -> Path:
    return Path(os.environ.get("TMPDIR") or "/var/tmp")


class PixelCache:
    """A slot for each of the first items, as many as there is room for."""

    def __init__(self, lengths: np.ndarray, room: Room) -> None:
        self.starts = np.cumsum([0, *lengths])
        self.in_memory = self._items_within(room.memory)
        self.memory = torch.empty(self.starts[self.in_memory], dtype=torch.uint8)
        self.disk: _Overflow | None = None
        count = self._items_within(len(self.memory) + room.disk)
        if count > self.in_memory:
            with contextlib.suppress(OSError):  # the folder is read-only, or has filled up since
                self.disk = _Overflow.create(int(self.starts[count]) - len(self.memory))
        self.filled = torch.zeros(count if self.disk else self.in_memory, dtype=torch.bool)

    def __len__(self) -> int:
        return len(self.filled)

    def slot(self, item: int) -> np.ndarray:
        start, end = self.starts[item : item + 2]
        if self.disk and item >= self.in_memory:
            return self.disk.bytes[start - len(self.memory) : end - len(self.memory)]
        return self.memory.numpy()[start:end]

    def share_with_workers(self) -> None:
        try:
            self.memory.share_memory_()
            self.filled.share_memory_()
        except RuntimeError:  # something else took the shared memory since the room was measured
            warnings.warn("Images are decoded at each use, since /dev/shm has no room for the cache.", stacklevel=1)
            self.memory = torch.empty(0, dtype=torch.uint8)
            self.filled = torch.zeros(0, dtype=torch.bool)
            self.disk = None

    def _items_within(self, length: int) -> int:
        return int(np.searchsorted(self.starts, length, side="right")) - 1


class _Overflow:
    """A mapped file without a name, so that it is gone with its processes however they end."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.bytes = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)

    @classmethod
    def create(cls, length: int) -> "_Overflow":
        with tempfile.TemporaryFile(dir=disk_folder()) as file:
            os.posix_fallocate(file.fileno(), 0, length)  # or writing to the map on a full disk would kill the process
            return cls(os.dup(file.fileno()))

    def __reduce__(self) -> tuple[Any, ...]:
        """For workers that are spawned instead of forked."""
        return _reopen, (reduction.DupFd(self.descriptor),)


def _reopen(handle: Any) -> _Overflow:
    return _Overflow(handle.detach())
