"""Reading and writing videos through OpenCV, which reports neither a damaged file nor a full disk by itself."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from common.data.decoding import UnreadableImage
from common.errors import UserError

VIDEO_SUFFIXES = {".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v", ".mpg", ".mpeg", ".wmv", ".mts", ".flv", ".3gp"}
USUAL_RATE = 25.0


def read_video(path: Path) -> Iterator[tuple[np.ndarray, float]]:
    """Each frame in RGB, with the video's rate. After the last, it raises if there should have been more."""
    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
    rate = video.get(cv2.CAP_PROP_FPS) or USUAL_RATE
    promised = video.get(cv2.CAP_PROP_FRAME_COUNT)
    times = []
    try:
        while True:
            is_read, pixels = video.read()
            if not is_read:
                break
            times.append(video.get(cv2.CAP_PROP_POS_MSEC) / 1000)
            yield cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), rate
    finally:
        video.release()
    if not times or (len(times) < promised - 1 and _ends_early(times, promised / rate)):
        raise UnreadableImage(
            path, f"the video is damaged, or in an unknown format; {len(times)} frames could be read."
        )


def _ends_early(times: list[float], duration: float) -> bool:
    """Some containers promise only their duration times a rate, which a variable rate never meets. The clock does."""
    longest_frame = np.diff(times).max(initial=0)
    return bool(max(times) + 2 * longest_frame < 0.97 * duration)


class VideoWriter:
    """Leaves a video that plays to its end, or none."""

    def __init__(self, path: Path, rate: float, size: tuple[int, ...]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.frames = 0
        self.video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), round(rate, 2), size[1::-1])
        if not self.video.isOpened():
            raise self._failure()

    def write(self, picture: np.ndarray) -> None:
        self.video.write(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR))
        self.frames += 1

    def close(self) -> None:
        self.video.release()
        written = cv2.VideoCapture(str(self.path.absolute()), cv2.CAP_FFMPEG)  # its index is the last thing written
        frames = written.get(cv2.CAP_PROP_FRAME_COUNT)
        written.release()
        if frames != self.frames:
            raise self._failure()

    def _failure(self) -> UserError:
        self.path.unlink(missing_ok=True)
        return UserError(f"Cannot write {self.path}: is the disk full? --save json,csv leaves the pictures out.")
