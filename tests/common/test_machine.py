"""Containers' limits, and GPUs that PyTorch cannot use."""

import os

import pytest
import torch

from common import machine
from common.data.cache import cache_room
from common.errors import UserError
from common.runtime import Runtime
from common.settings import RuntimeSettings
from common.store.blueprint import Blueprint
from tests.helpers import make, refusal, tiny

GIB = 2**30
CONTAINERS = {
    "docker": {"own": "0::/", "memory.max": f"{3 * GIB}"},
    "a job below a limit": {"own": "0::/slurm/job", "slurm/memory.max": f"{3 * GIB}", "slurm/job/memory.max": "max"},
    "version 1": {"own": "5:cpu,cpuacct:/\n4:memory:/docker/abc", "memory/memory.limit_in_bytes": f"{3 * GIB}"},
}


@pytest.fixture
def inside(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    return lambda files: make(tmp_path, files)


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_cache_keeps_to_its_share_of_a_containers_memory(container, inside, monkeypatch):
    inside(CONTAINERS[container])
    assert cache_room(8, workers=0).memory == GIB and cache_room(0.5, workers=0).memory == GIB / 2
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv(machine.JOBS_VARIABLE, "4")
    assert cache_room(8, workers=0).memory == GIB / 8


def test_a_containers_share_of_the_cores_counts(inside):
    inside({"own": "0::/", "cpu.max": "50000 100000"})
    assert machine.core_count() == 1


@pytest.fixture
def driver(tmp_path_factory, monkeypatch):
    def install(version):
        script = f"#!/bin/sh\necho '| NVIDIA-SMI 535.54   Driver Version: 535.54   CUDA Version: {version} |'\n"
        folder = make(tmp_path_factory.mktemp("bin"), {"nvidia-smi": script})
        (folder / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@pytest.mark.parametrize(("version", "cure"), [("12.2", "whl/cu126"), ("11.4", "Update the driver")])
def test_training_stops_beside_cards_that_it_cannot_use(version, cure, driver, tmp_path, capsys):
    driver(version)
    assert cure in refusal(capsys, "train", "--exp", "ppfs", "--out", tmp_path / "run") and not os.listdir(tmp_path)


def test_cards_are_noticed_without_the_drivers_tools_too(driver, monkeypatch):
    monkeypatch.setattr(machine, "driver_cuda_version", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with pytest.raises(UserError, match="cannot use"):
        Runtime.choose(RuntimeSettings(), trains=True)


def test_the_cpu_can_still_be_chosen_and_inference_goes_on(driver, monkeypatch):
    driver("12.2")
    assert not Runtime.choose(RuntimeSettings(device="cpu"), trains=True).on_gpu
    with pytest.warns(UserWarning, match="Running on the CPU"):
        Runtime.choose(RuntimeSettings())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not Runtime.choose(RuntimeSettings(), trains=True).on_gpu


def test_graphs_come_unasked_only_for_our_own_models():
    gpu = Runtime(torch.device("cuda", 0), "bf16")
    ours, timms = tiny("ppfs"), tiny("ppfs", "backbone=timm:resnet18")
    users = type("Mine", (type(ours),), {"build_backbone": lambda self: None})()
    tested = [Blueprint.of_model(experiment).is_tested for experiment in (ours, timms, users)]
    assert [gpu.uses_graphs(ours.cuda_graphs, each) for each in tested] == [True, False, False]
    assert gpu.uses_graphs(True, False) and not gpu.uses_graphs(False, True) and not ours.compile
