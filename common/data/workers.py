"""Making batches in other processes. They hand them over through shared memory, and do without if that is full."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from common.data.loader import Batches
from common.detector import Batch


def stream(batches: Batches, first_step: int, workers: int, pinned: bool) -> Iterator[Batch]:
    cv2.setNumThreads(0)  # OpenCV's own threads would compete with the workers, and do not survive a fork
    if workers:
        batches.source.cache.share_with_workers()
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=range(first_step, len(batches)),
        num_workers=workers,
        collate_fn=_for_the_journey if workers else None,
        pin_memory=pinned,
        generator=torch.Generator(),  # or starting it would draw from the model's random stream
    )
    try:
        arriving = iter(loader)
    except OSError as error:  # even the queues' locks live in shared memory
        if not workers:
            raise
        warnings.warn(f"Loading without workers, which cannot start: {error.strerror}. Is /dev/shm full?", stacklevel=1)
        return stream(batches, first_step, 0, pinned)
    return (batch.map(torch.as_tensor) for batch in arriving)


def _for_the_journey(batch: Any) -> Batch:
    return batch.map(_shared_or_plain)


def _shared_or_plain(tensor: Tensor) -> Tensor | np.ndarray:
    """The queue would share it anyway, but on a thread whose failure loses the batch and so hangs the loader."""
    with contextlib.suppress(RuntimeError):
        return tensor.share_memory_()
    return tensor.numpy()  # goes through the pipe
