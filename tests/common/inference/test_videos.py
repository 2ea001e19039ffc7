"""Videos, and what a full disk leaves behind."""

import json
import subprocess
import sys

import cv2
import pytest

from common.data.decoding import UnreadableImage
from common.inference.videos import read_video
from tests.helpers import ROOT, texture

# No file may grow beyond the limit, which fails a write as a full disk does.
ON_A_SMALL_DISK = """
import resource, signal, sys
import common.inference.outputs, common.data.draw
from common.cli import run
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
_, out, *words = sys.argv
print([run("predict", [*words, "--save", kind, "--out", f"{out}/{kind}"]) for kind in ("images", "json")])
"""


def write_video(path, frames):
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (96, 80))
    for seed in range(frames):
        video.write(texture(seed, (80, 96)))
    video.release()
    return path


def test_a_video_of_variable_frame_rate_is_sound(tmp_path):
    content = write_video(tmp_path / "a.avi", 30).read_bytes()
    assert len(list(read_video(tmp_path / "a.avi"))) == 30
    # As a camera that drops frames writes it: their chunks are there, but are not video.
    head, *chunks = content[: content.index(b"idx1")].split(b"00dc")
    empty = b"00dc\0\0\0\0"
    body = head + b"".join(b"00dc" + chunk if n % 3 != 1 else empty for n, chunk in enumerate(chunks))
    (tmp_path / "b.avi").write_bytes(body)
    assert len(list(read_video(tmp_path / "b.avi"))) == 20


def test_a_video_that_is_cut_short_is_damaged(tmp_path):
    content = write_video(tmp_path / "a.avi", 30).read_bytes()
    (tmp_path / "a.avi").write_bytes(content[: len(content) // 2])
    with pytest.raises(UnreadableImage, match="damaged"):
        list(read_video(tmp_path / "a.avi"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs setrlimit")
def test_a_full_disk_is_an_error_and_leaves_no_broken_file(trained, tmp_path):
    words = [tmp_path, "--weights", trained / "best.pt", write_video(tmp_path / "a.avi", 80)]
    ended = subprocess.run([sys.executable, "-c", ON_A_SMALL_DISK, *words], cwd=ROOT, capture_output=True, text=True)
    assert json.loads(ended.stdout.splitlines()[-1]) == [2, 2] and "Traceback" not in ended.stderr
    assert not [path for path in tmp_path.glob("*/**/*") if path.is_file() and path.stat().st_size > 200]
