"""On a fake camera: no test opens a device or an address."""

import threading
import time

import cv2
import numpy as np
import pytest

from common.inference import Predictor
from common.inference.live import is_live, public_name
from tests.helpers import command, read_json, refusal

SECRET = "rtsp://admin:p@ss@camera.invalid/line?token=abc"


class Camera:
    """It gives as many frames as it is `allowed` to, at once."""

    def __init__(self, images, allowed=99):
        self.images = iter(images)
        self.allowed = threading.Semaphore(allowed)
        self.given = 0
        self.is_released = False

    def isOpened(self):
        return True

    def read(self):
        self.allowed.acquire(timeout=2)
        image = next(self.images, None)
        self.given += 1
        return image is not None, image

    def release(self):
        self.is_released = True


@pytest.fixture
def images(easy_data):
    return [cv2.imread(str(path)) for path in sorted(easy_data.glob("images/test/*"))]


def test_a_slow_reader_gets_the_newest_frame_and_the_count_of_those_dropped(trained, images, monkeypatch):
    camera = Camera(images, allowed=1)
    monkeypatch.setattr("common.inference.live.open_capture", lambda source: camera)
    predictions = Predictor.load(trained / "best.pt")(0)
    first = next(predictions)
    camera.allowed.release(5)
    while camera.given < 6:
        time.sleep(0.01)
    time.sleep(0.05)
    second = next(predictions)
    assert [(each.frame.name, each.frame.dropped) for each in (first, second)] == [("camera 0#0", 0), ("camera 0#5", 4)]
    np.testing.assert_array_equal(second.image, images[5][..., ::-1])
    camera.allowed.release(99)
    predictions.close()
    del predictions
    assert camera.is_released


def test_a_stream_that_stops_is_an_error_keeps_its_results_and_hides_its_password(
    trained, images, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("common.inference.live.open_capture", lambda source: Camera(images))
    assert command("predict", "--weights", trained / "best.pt", SECRET, "--out", tmp_path) == 2
    printed = capsys.readouterr()
    entries = read_json(tmp_path / "predictions.json")
    dropped = sum(entry["dropped"] for entry in entries)
    assert len(entries) + dropped == 20 and f"not inspected: {dropped}." in printed.out
    assert "rtsp://camera.invalid stopped after 20 frames" in printed.err
    kept = [int(path.stem) for path in sorted(tmp_path.glob("images/*.jpg"))]
    assert kept == [entry["frame"] for entry in entries if entry["verdict"] == "fail"]
    everything = str(printed) + "".join(path.read_text() for path in tmp_path.glob("predictions.*"))
    assert "admin" not in everything and "abc" not in everything


def test_a_camera_that_does_not_open_leaves_nothing(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("common.inference.live.open_capture", lambda source: cv2.VideoCapture())
    words = ["--weights", trained / "best.pt", "--out", tmp_path / "out"]
    assert "Cannot open camera 3" in refusal(capsys, "predict", *words, 3) and not (tmp_path / "out").exists()
    assert "only source" in refusal(capsys, "predict", *words, 3, tmp_path)


def test_a_folder_named_like_a_camera_is_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").mkdir()
    assert [is_live(source) for source in ("0", "1", 1, SECRET, "a/b.jpg")] == [True, False, True, True, False]


@pytest.mark.parametrize(
    "rest", ["u:secret@h/a", "u:a/secret@h", "u:secret#1@h", "h/v?user=a@b.c&pwd=secret", "h:554/pwd=secret&ch=1.sdp"]
)
def test_no_password_is_part_of_a_name(rest):
    assert public_name(f"rtsp://{rest}") in ("stream", "rtsp://h", "rtsp://h:554")
