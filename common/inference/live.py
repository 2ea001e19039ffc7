"""Cameras and streams. They do not wait, so a reader that is too slow drops frames, and is told how many."""

import os
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np

from common.errors import UserError

ADDRESS = re.compile(r"(?P<scheme>[a-z][a-z0-9+]+://)(?P<host>[^/?#]*)(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
PATIENCE_MS = 10_000  # for a stream to open, and for each of its frames


class LiveFrame(NamedTuple):
    pixels: np.ndarray  # RGB
    number: int  # among all that the source gave
    dropped: int  # since the last that was taken


def is_live(source: Any) -> bool:
    """A camera's number or a stream's address. A path that exists is a path, whatever it looks like."""
    if isinstance(source, str):
        return (source.isdecimal() or bool(ADDRESS.fullmatch(source))) and not os.path.exists(source)
    return isinstance(source, int)


def public_name(source: str | int) -> str:
    """Only the host: any other part of an address may hold a password, which must reach no output."""
    address = ADDRESS.fullmatch(str(source))
    if not address:
        return f"camera {source}"
    host = address["host"].rpartition("@")[2]
    may_be_a_password = "@" in address["rest"] or not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?", host)
    return "stream" if may_be_a_password else address["scheme"] + host


def open_capture(source: str | int) -> Any:
    if str(source).isdecimal():
        return cv2.VideoCapture(int(source))
    patience = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, PATIENCE_MS, cv2.CAP_PROP_READ_TIMEOUT_MSEC, PATIENCE_MS]
    return cv2.VideoCapture(str(source), cv2.CAP_FFMPEG, patience)


def newest_frames(source: str | int) -> Iterator[LiveFrame]:
    """Raises once the source gives no more, since a line must not take a dead camera for a quiet one."""
    capture = open_capture(source)
    if not capture.isOpened():
        raise UserError(f"Cannot open {public_name(source)}. Is it connected, and not in use by another program?")
    with _Grabber(capture) as grabber:
        taken = -1
        while True:
            number, pixels = grabber.newer_than(taken)
            if pixels is None:
                raise UserError(f"{public_name(source)} stopped after {taken + 1} frames.")
            yield LiveFrame(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), number, dropped=number - taken - 1)
            taken = number


class _Grabber(threading.Thread):
    """Reads all the time and keeps only the newest frame, so that none waits in a buffer."""

    def __init__(self, capture: Any) -> None:
        super().__init__(daemon=True)
        self.capture = capture
        self.changed = threading.Condition()
        self.number = -1
        self.pixels: np.ndarray | None = None
        self.is_over = False

    def run(self) -> None:
        try:
            while not self.is_over:
                is_read, pixels = self.capture.read()
                if not is_read:
                    break
                with self.changed:
                    self.number += 1
                    self.pixels = pixels
                    self.changed.notify()
        finally:
            self.capture.release()
            with self.changed:
                self.is_over = True
                self.changed.notify()

    def newer_than(self, number: int) -> tuple[int, np.ndarray | None]:
        """The pixels are None if there will be no such frame."""
        with self.changed:
            self.changed.wait_for(lambda: self.number > number or self.is_over)
            return self.number, self.pixels if self.number > number else None

    def __enter__(self) -> "_Grabber":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.is_over = True
        self.join(PATIENCE_MS / 1000)
