"""What a model costs in inference, and how work is timed: medians after a warm-up, with the device synchronised."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from common.detector import Detector
from common.inference.engines import Engine
from common.inference.network import Decoded, Network
from common.runtime import Runtime


def conditions(engine: Engine, size: tuple[int, int], batch_size: int) -> dict[str, Any]:
    machine = {"engine": engine.title, "device": str(engine.runtime), "torch": torch.__version__}
    return machine | {"image_size": size, "batch_size": batch_size}


def model_size(model: Detector, size: tuple[int, int], half_turn: bool = False) -> dict[str, Any]:
    """Multiply-adds count every convolution and matrix product, attention's included."""
    decoded = Decoded(model, half_turn, merged=False)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        decoded(torch.zeros(1, 3, *size))
    flops = counter.get_total_flops()
    return {
        "parameters": parameter_count(decoded),
        "training_parameters": parameter_count(model),
        "multiply_adds": flops // 2,
        "flops": flops,
    }


def latency(
    network: Callable[[Tensor], Any], size: tuple[int, int], runtime: Runtime, seconds: float
) -> dict[str, Any]:
    """One image from the host's memory to boxes and scores, before NMS."""
    pixels = random_pixels(1, size, runtime)
    low, median, high = 1e3 * np.percentile(times(lambda: network(pixels), runtime, seconds), [10, 50, 90])
    return {"latency_ms": median, "latency_p10_ms": low, "latency_p90_ms": high}


def throughput(network: Network, pixels: Tensor, runtime: Runtime, seconds: float) -> dict[str, Any]:
    return {"inference_images_per_s": len(pixels) / np.median(times(lambda: network(pixels), runtime, seconds))}


def times(work: Callable[[], Any], runtime: Runtime, seconds: float) -> list[float]:
    """At least 4 runs, and at most the PPFS-YOLO paper's 500; the first tenth, and at least one, are warm-up."""
    work()  # compiles and captures
    taken: list[float] = []
    while len(taken) < 4 or (len(taken) < 550 and sum(taken) < seconds):
        runtime.synchronise()
        started = time.perf_counter()
        work()
        runtime.synchronise()
        taken.append(time.perf_counter() - started)
    return taken[max(1, len(taken) // 11) :]


def random_pixels(count: int, size: tuple[int, int], runtime: Runtime) -> Tensor:
    return torch.randint(256, (count, *size, 3), dtype=torch.uint8, pin_memory=runtime.on_gpu)


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
