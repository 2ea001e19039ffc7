"""Where a job runs: its device and its precision."""

import ctypes
import os
import platform
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from common import machine, ranks
from common.errors import UserError
from common.settings import RuntimeSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TORCH_BUILDS = {12: "cu126", 13: "cu130"}  # each runs on any driver of that major version of CUDA


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, settings: RuntimeSettings, trains: bool = False) -> "Runtime":
        """GPUs that PyTorch cannot use stop a job that `trains`, which would take days without them; others go on."""
        device = _device(settings.device, trains)
        _tune(device)
        return cls(device, _precision(device) if settings.precision == "auto" else settings.precision)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> torch.autocast:
        # CUDA graphs cannot capture the cache of cast weights, and no weight is used twice anyway.
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    def to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def to_input(self, pixels: Tensor) -> Tensor:
        """uint8 (B, H, W, 3) -> (B, 3, H, W) in [0, 1] on the device, channels last."""
        return self.to_device(pixels).to(self.dtype).div_(255).permute(0, 3, 1, 2)

    def workers(self, asked: int | None) -> int:
        """On a CPU the model needs the cores, and loading is a few percent of a step."""
        if asked is not None:
            return asked
        cores = machine.core_count() // machine.sharers()
        return min(8, max(1, cores - 1)) if self.on_gpu else cores // 8

    def uses_graphs(self, asked: bool | None, tested_model: bool) -> bool:
        """A graph replays what one call did, so unasked it is only for models known to do the same on every call."""
        if not self.on_gpu or torch.distributed.is_initialized():
            return False
        return tested_model if asked is None else asked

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
        count = f"{ranks.world_size()} × " if ranks.world_size() > 1 else ""
        return f"{count}{name}, {self.precision}"


def _device(name: str, trains: bool) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    number = os.environ.get("LOCAL_RANK", "0") if name in ("auto", "cuda") else name.removeprefix("cuda:")
    if not number.isdecimal():
        raise UserError(f"device={name}: expected auto, cpu, cuda or cuda:N.")
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    trouble = None if usable else _why_cards_are_unusable()
    if trouble and (trains or name != "auto"):
        raise UserError(trouble)
    if trouble:
        warnings.warn(f"Running on the CPU. {trouble}", stacklevel=1)
    if name == "auto" and not usable:
        return torch.device("cpu")
    if int(number) >= usable:
        raise UserError(f"There is no GPU {number}: PyTorch sees {usable}. Try device=cpu.")
    return torch.device("cuda", int(number))


def _why_cards_are_unusable() -> str | None:
    """None if there are no cards, or the user has hidden them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    driver = machine.driver_cuda_version()
    if driver is None and not torch.cuda.device_count():  # the count comes from the driver, without starting CUDA
        return None
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    supported = f", and their driver supports CUDA {driver[0]}.{driver[1]}" if driver else ""
    cause = f"There are NVIDIA GPUs here that PyTorch cannot use: it is built {build}{supported}."
    wanted = TORCH_BUILDS.get(min(driver[0] if driver else min(TORCH_BUILDS), max(TORCH_BUILDS)))
    if wanted is None:
        return f"{cause}\nUpdate the driver to one for CUDA {min(TORCH_BUILDS)} or later, or pass device=cpu."
    install = f"pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{wanted}"
    return f"{cause}\nRun `{install}`, update the driver, or pass device=cpu."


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
