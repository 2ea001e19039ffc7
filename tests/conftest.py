import os
from pathlib import Path

import pytest
import torch

from common.cli import run
from common.data.synthetic import write_synthetic
from tests.helpers import TINY


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    """Finds a file or folder under $DEFECTDET_DATA, and skips the test if it is absent."""

    def find(name):
        folder = os.environ.get("DEFECTDET_DATA")
        if not folder or not (Path(folder) / name).exists():
            pytest.skip(f"needs {name} in $DEFECTDET_DATA")
        return Path(folder).resolve() / name

    return find


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return write_synthetic(tmp_path_factory.mktemp("tiny"), {"train": 8, "val": 21, "test": 4}, (64, 80), (16, 32))


@pytest.fixture(scope="session")
def easy_data(tmp_path_factory):
    return write_synthetic(tmp_path_factory.mktemp("easy"), {"train": 160, "val": 40, "test": 20}, (80, 96), (20, 40))


@pytest.fixture(scope="session")
def trained(easy_data, tmp_path_factory):
    """The folder of a PPFS-YOLO run that has learnt the easy set."""
    out = tmp_path_factory.mktemp("runs") / "yolo"
    recipe = [
        "epochs=16",
        "batch_size=8",
        "image_size=96",
        "warmup_epochs=1",
        "mosaic=0",
        "mixup=0",
        "zoom=0.1",
        "precision=auto",
    ]
    assert run("train", ["--exp", "ppfs", "--data", str(easy_data), "--out", str(out), *TINY["ppfs"], *recipe]) == 0
    return out


@pytest.fixture(scope="session")
def detr_run(tiny_data, tmp_path_factory):
    """The folder of a two-epoch FF-MDE run."""
    out = tmp_path_factory.mktemp("runs") / "detr"
    assert run("train", ["--exp", "ffmde", "--data", str(tiny_data), "--out", str(out), *TINY["ffmde"]]) == 0
    return out
