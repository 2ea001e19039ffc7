import platform
import re
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch

from common.data.readers import read_dataset
from common.data.tiles import tile_windows
from common.inference import Predictor, export
from common.inference.agreement import compare_verdicts
from common.inference.end_to_end.stages import Fit, Join, Windows
from common.inference.predictor import View
from common.inference.seams import merge_tiles
from common.settings import Preprocessing
from tests.helpers import ROOT, command, make, refusal

pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def exports():
    return []


@pytest.fixture
def exported(exports, trained, tmp_path_factory, traced_once):
    if not exports:
        out = tmp_path_factory.mktemp("export") / "best-end-to-end.onnx"
        exports.append(export(trained / "best.pt", out, end_to_end=True))
    return exports[0]


def panel_of(easy_data, rows, columns):
    tiles = [cv2.imread(str(path))[..., ::-1] for path in sorted(easy_data.glob("images/val/*"))[: rows * columns]]
    return np.vstack([np.hstack(tiles[row * columns : (row + 1) * columns]) for row in range(rows)])


def assert_alike(ours, theirs, thresholds, pixels):
    """But for detections so near their threshold that a grey level decides."""
    for one, other in ((ours, theirs), (theirs, ours)):
        for box, score, label in zip(*one):
            if score > thresholds[label] + 0.02:
                near = (np.abs(other.boxes - box).max(1) < pixels) & (other.labels == label)
                assert near.any() and np.abs(other.scores[near] - score).min() < 0.02


@pytest.mark.parametrize("seed", range(40))
def test_fitting_gives_opencvs_pixels_even_for_noise(seed):
    random = np.random.default_rng(seed)
    image = random.integers(0, 256, (*np.exp(random.uniform(0, 6.5, 2)).astype(int), 3), np.uint8)
    settings = Preprocessing(image_size=(64, 96), stretch=seed % 4 == 0)
    view = View.of(image, (0, 0, *image.shape[1::-1]), settings)
    images, placed = Fit(settings)(torch.from_numpy(image), torch.tensor(image.shape[:2]))
    assert tuple(placed.tolist()) == view.placed
    errors = np.abs((255 * images[0]).round().permute(1, 2, 0).numpy() - view.pixels)
    assert errors.max() <= 1
    if not settings.stretch and platform.machine() == "x86_64":  # where OpenCV's rounding is known
        assert errors.mean() < 0.01


def test_windows_are_the_predictors():
    random = np.random.default_rng(0)
    for _ in range(300):
        size, tile, overlap = random.integers(1, 900, 2), int(random.integers(32, 400)), random.integers(8) / 10
        windows = Windows(Preprocessing(tile=tile, tile_overlap=overlap))(torch.from_numpy(size))
        assert list(map(tuple, windows.tolist())) == tile_windows(size.tolist(), tile, overlap)


@pytest.mark.parametrize("seed", range(20))
def test_joining_gives_the_predictors_boxes(seed):
    random = np.random.default_rng(seed)
    windows = tile_windows((300, 700), 100, 0.2)
    low = random.uniform(0, (600, 250), (seed % 8, 2))
    defects = np.hstack([low, low + np.exp(random.uniform(2, 6, low.shape))])
    tables = []
    for window in windows:
        boxes = (defects + random.normal(0, 1, defects.shape)).clip(window[:2] * 2, window[2:] * 2)
        rows = np.column_stack([boxes, random.uniform(0.1, 1, len(low)), np.arange(len(low)) % 2]).astype(np.float32)
        tables.append(rows[(rows[:, 2:4] > rows[:, :2]).all(1)])
    rows = np.vstack([np.hstack([table, np.tile(window, (len(table), 1))]) for table, window in zip(tables, windows)])
    joined = Join()(torch.from_numpy(rows).float(), torch.tensor([300, 700]))
    np.testing.assert_allclose(joined[:, :6], merge_tiles(tables, windows), atol=1e-4)


def test_the_file_finds_what_the_checkpoint_does_at_any_size(exported, trained, easy_data):
    assert exported.agreement == (40, [])
    checkpoint, file = Predictor.load(trained / "best.pt", precision="fp32"), Predictor.load(exported.path)
    found = 0
    for number, path in enumerate(sorted(easy_data.glob("images/test/*"))):
        zoom = 0.7 + 0.3 * number
        image = cv2.resize(cv2.imread(str(path)), None, fx=zoom, fy=zoom * (1.3 if number % 2 else 1))
        ours, theirs = (next(predictor(image, colour="bgr")).detections for predictor in (checkpoint, file))
        assert_alike(ours, theirs, file.thresholds, zoom)
        assert (np.diff(theirs.scores) <= 0).all()
        found += len(theirs.labels)
    assert found > 15
    assert next(file(np.full((1, 1), 120, np.uint8))).verdict == "pass"


def test_tiling_is_inside_the_file(trained, easy_data, tmp_path, traced_once):
    settings = {"tile": 96, "tile_overlap": 0.3, "precision": "fp32"}
    file = Predictor.load(export(trained / "best.pt", tmp_path / "a.onnx", end_to_end=True, **settings).path)
    checkpoint = Predictor.load(trained / "best.pt", **settings)
    for image in (panel_of(easy_data, 4, 5), panel_of(easy_data, 1, 3), panel_of(easy_data, 1, 1)):
        ours, theirs = (next(predictor(image, colour="rgb")).detections for predictor in (checkpoint, file))
        assert_alike(ours, theirs, file.thresholds, 0.5)
        assert len(theirs.labels) >= image.size // (2 * 80 * 96 * 3)
    assert next(file(np.full((200, 300), 120, np.uint8))).verdict == "pass"


def test_the_documented_script_needs_neither_us_nor_pytorch(exported, trained, easy_data):
    script = re.search(r"```python\n(import json.*?onnxruntime.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1]
    guard = "import sys; sys.modules.update(torch=None, common=None, cv2=None)\n"
    paths = sorted(easy_data.glob("images/test/*"))
    words = [sys.executable, "-c", guard + script, *paths]
    lines = subprocess.run(words, cwd=exported.path.parent, capture_output=True, text=True, check=True).stdout
    verdicts = [line.split()[1] for line in lines.splitlines() if not line.startswith(" ")]
    assert verdicts == [found.verdict for found in Predictor.load(trained / "best.pt", precision="fp32")(paths)]
    assert set(verdicts) == {"pass", "fail"}


def test_what_is_built_in_cannot_be_changed(exported, easy_data, tmp_path, capsys):
    words = ["--weights", exported.path, easy_data / "images/test", "--out", tmp_path / "out"]
    assert "cannot go lower" in refusal(capsys, "predict", *words, "--threshold", "0.001")
    assert "built into" in refusal(capsys, "predict", *words, "tile=64")
    assert "built into" in refusal(capsys, "evaluate", "--weights", exported.path, "--data", easy_data, "min_caught=1")
    assert command("evaluate", "--weights", exported.path, "--data", easy_data) == 0
    assert "AP is too low" in capsys.readouterr().err
    assert command("predict", *words, make(tmp_path, {"bad.jpg": b"?"}) / "bad.jpg") == 1


def test_parts_whose_verdicts_differ_are_named(exported, trained, easy_data, tmp_path):
    torch.save(torch.load(trained / "best.pt") | {"thresholds": [1.0] * 3}, tmp_path / "blind.pt")
    predictors = Predictor.load(tmp_path / "blind.pt"), Predictor.load(exported.path)
    parts, differences = compare_verdicts(*predictors, read_dataset(easy_data).split("val"))
    assert parts == 40 and len(differences) > 20
    assert re.search(r"val_\d+.jpg: pass with the checkpoint, fail \(\w+ 0\.\d+\) with the export", differences[0])
