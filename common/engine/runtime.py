"""Where a job runs: its device, its precision and its fellow ranks."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from common.data.images import core_count
from common.errors import UserError
from common.experiment import Experiment

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Value = TypeVar("Value")


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    rank: int = 0
    world_size: int = 1
    local_ranks: int = 1

    @classmethod
    def choose(cls, experiment: Experiment, *ranks: int) -> "Runtime":
        device = _device(experiment.device)
        _tune(device)
        return cls(device, _precision(device) if experiment.precision == "auto" else experiment.precision, *ranks)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def leads(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def autocast(self) -> torch.autocast:
        # CUDA graphs cannot capture the cache of cast weights, and no weight is used twice anyway.
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    def to_input(self, images: Tensor) -> Tensor:
        """uint8 (B, H, W, 3) on the host -> (B, 3, H, W) in [0, 1] on the device, channels last."""
        return images.to(self.device, non_blocking=True).to(self.dtype).div_(255).permute(0, 3, 1, 2)

    def workers(self, asked: int | None) -> int:
        """On a CPU the model needs the cores, and loading is a few percent of a step."""
        if asked is not None:
            return asked
        cores = core_count() // self.local_ranks
        return min(8, max(1, cores - 1)) if self.on_gpu else cores // 8

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def synchronise(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def __str__(self) -> str:
        if self.on_gpu:
            name = torch.cuda.get_device_name(self.device)
        else:
            info = Path("/proc/cpuinfo").read_text("utf-8").splitlines() if platform.system() == "Linux" else []
            name = next((line.partition(": ")[2] for line in info if line.startswith("model name")), "CPU")
            name += f" ({torch.get_num_threads()} threads)"
        return f"{f'{self.world_size} × ' if self.world_size > 1 else ''}{name}, {self.precision}"


@contextlib.contextmanager
def join_ranks(experiment: Experiment) -> Iterator[Runtime]:
    """The runtime of this process, in its process group if torchrun started it."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield Runtime.choose(experiment)
        return
    ranks = (int(os.environ.get(name, 1)) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    runtime = Runtime.choose(experiment, *ranks)
    dist.init_process_group("nccl" if runtime.on_gpu else "gloo")
    yield runtime
    dist.destroy_process_group()  # not after an error: it would wait for ranks that are waiting for this one


def mean_over_ranks(tensor: Tensor) -> Tensor:
    """In place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()
    return tensor


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    number = os.environ.get("LOCAL_RANK", "0") if name in ("auto", "cuda") else name.removeprefix("cuda:")
    if not number.isdecimal():
        raise UserError(f"device={name}: expected auto, cpu, cuda or cuda:N.")
    if int(number) >= torch.cuda.device_count():
        raise UserError(f"There is no GPU {number}: PyTorch sees {torch.cuda.device_count()}. Try device=cpu.")
    return torch.device("cuda", int(number))


def _precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def _tune(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # suspected of launch failures in graphs: docs/training.md
    elif platform.libc_ver()[0] == "glibc":
        # glibc hands large blocks back to the kernel at once, so every activation would be paged in anew.
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)
