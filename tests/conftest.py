import gc
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from common.cli import run
from common.data.synthetic import write_synthetic
from common.inference import exporting
from tests.helpers import TINY


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    """Every full collection would walk all of PyTorch, and building models sets off many."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """No test's files need outlast a power cut."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def blank_charts(request, monkeypatch):
    """Drawing a report's charts takes a quarter of a tiny run."""
    if not request.node.get_closest_marker("draws"):
        for module in ("common.reports.page", "common.studies.compare"):
            monkeypatch.setattr(f"{module}.as_png", lambda figure: b"")


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("common.studies.compare.TIMING_SECONDS", 0)


@pytest.fixture
def exports_quickly(monkeypatch):
    """For tests of what surrounds the graph, since tracing a real one takes many seconds."""

    def pixels_as_candidates(self, images):
        return images[:, 0, :8, :7].float().split(4, -1)

    monkeypatch.setattr("common.inference.network.Decoded.forward", pixels_as_candidates)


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
def made_once(tmp_path_factory, request):
    """Calls `make(folder)` in whichever of the test processes first asks for that name."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if hasattr(request.config, "workerinput") else own

    def folder_of(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / f"{name}.done").exists():
                make(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return folder_of


@pytest.fixture(scope="session")
def tiny_data(made_once):
    counts = {"train": 8, "val": 21, "test": 4}
    return made_once("tiny", lambda folder: write_synthetic(folder, counts, (64, 80), (16, 32)))


@pytest.fixture(scope="session")
def easy_data(made_once):
    counts = {"train": 160, "val": 40, "test": 20}
    return made_once("easy", lambda folder: write_synthetic(folder, counts, (80, 96), (20, 40)))


def training(name, data, *words):
    def make(out):
        assert run("train", ["--exp", name, "--data", str(data), "--out", str(out), *TINY[name], *words]) == 0

    return make


@pytest.fixture(scope="session")
def trained(easy_data, made_once):
    """The folder of a PPFS-YOLO run that has learnt the easy set."""
    recipe = "epochs=16 batch_size=8 image_size=96 warmup_epochs=1 mosaic=0 mixup=0 zoom=0.1 precision=auto"
    return made_once("yolo", training("ppfs", easy_data, *recipe.split()))


@pytest.fixture
def traced_once(trained, made_once, monkeypatch):
    """For tests that export nothing but that run's network."""
    onnx = pytest.importorskip("onnx")
    check = exporting._checked_network

    def remembered(*words):
        def make(path):
            proto, difference = check(*words)
            torch.save([proto.SerializeToString(), difference], path)

        content, difference = torch.load(made_once("traced", make), weights_only=False)
        return onnx.load_from_string(content), difference

    monkeypatch.setattr(exporting, "_checked_network", remembered)


@pytest.fixture(scope="session")
def detr_run(tiny_data, made_once):
    """The folder of a two-epoch FF-MDE run."""
    return made_once("detr", training("ffmde", tiny_data))
