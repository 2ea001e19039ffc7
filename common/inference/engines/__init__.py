"""The run-times that execute an ONNX file, and the choice among those that are installed."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Literal, TypeVar

import torch

from common.errors import UserError
from common.inference.engines import onnx_runtime, open_vino
from common.inference.engines.onnx_runtime import CannotStart
from common.inference.network import HalfPrecision, Network, batch_that_fits
from common.runtime import Runtime
from common.settings import RuntimeSettings

EngineName = Literal["auto", "openvino", "onnxruntime", "tensorrt"]
TITLES = {"pytorch": "PyTorch", "openvino": "OpenVINO", "onnxruntime": "ONNX Runtime", "tensorrt": "TensorRT"}
NEEDS = {
    "openvino": "the CPU, and one more package: pip install openvino",
    "tensorrt": "an NVIDIA GPU, and the packages onnxruntime-gpu and tensorrt",
}
Started = TypeVar("Started")


@dataclasses.dataclass(frozen=True)
class Engine:
    """What runs a network, where, and in which precision."""

    name: str
    runtime: Runtime

    @property
    def title(self) -> str:
        return TITLES[self.name]

    def in_fp32(self) -> "Engine":
        return Engine(self.name, Runtime(self.runtime.device, "fp32"))

    def batch_size(self, at_most: int, size: tuple[int, int]) -> int:
        """OpenVINO gives each core images of its own, so a large batch does not crowd their caches."""
        return at_most if self.name == "openvino" else batch_that_fits(at_most, size, self.runtime.on_gpu)

    def start(self, content: bytes) -> Network:
        """`content` is an export of the network alone."""
        network: Network
        if self.name == "openvino":
            network = open_vino.OpenVINONetwork(content, self.runtime.precision)
        elif self.name == "tensorrt":
            network = onnx_runtime.network_of(onnx_runtime.start_tensorrt(content, self.runtime))
        else:
            network = onnx_runtime.network_of(onnx_runtime.start_session(content, self.runtime.device))
        if self.runtime.precision == "fp32":
            return network
        return HalfPrecision(network, lambda: self.in_fp32().start(content))


def engines_for(
    asked: EngineName, settings: RuntimeSettings, end_to_end: bool = False, int8: bool = False
) -> list[Engine]:
    """Those that are installed and suit the file and the settings, fastest first."""
    if end_to_end and asked not in ("auto", "onnxruntime"):
        raise UserError(f"Only ONNX Runtime runs an end-to-end file. For engine={asked}, export without --end-to-end.")
    prefers_cpu = asked == "openvino" or (int8 and asked != "tensorrt")
    device = "cpu" if prefers_cpu and settings.device == "auto" else settings.device
    gpu = _usable_gpu(device)

    engines = []
    if gpu and onnx_runtime.has_tensorrt() and not end_to_end:
        # Squares overflow in fp16, and TensorRT would take them there: it gets half precision only if asked.
        engines.append(Engine("tensorrt", Runtime(gpu, "fp16" if settings.precision == "fp16" else "fp32")))
    if gpu:
        engines.append(Engine("onnxruntime", Runtime(gpu, "fp32")))
    if not gpu or device == "auto":
        cpu = Runtime.choose(RuntimeSettings(device="cpu", precision=settings.precision))
        if find_spec("openvino") and not end_to_end:
            engines.append(Engine("openvino", Runtime(cpu.device, "bf16" if cpu.precision == "bf16" else "fp32")))
        engines.append(Engine("onnxruntime", Runtime(cpu.device, "fp32")))

    engines = [engine for engine in engines if asked in ("auto", engine.name)]
    if not engines:
        raise UserError(f"engine={asked} needs {NEEDS[asked]}.")
    return engines


def start_first(engines: Sequence[Engine], start: Callable[[Engine], Started]) -> tuple[Started, Engine]:
    """A user's own layer may be beyond one engine, and a GPU's libraries may be missing."""
    for engine in engines[:-1]:
        try:
            return start(engine), engine
        except CannotStart as error:
            warnings.warn(f"Trying a slower engine. {error}", stacklevel=1)
    return start(engines[-1]), engines[-1]


def _usable_gpu(device: str) -> torch.device | None:
    runtime = Runtime.choose(RuntimeSettings(device=device))
    if runtime.on_gpu and not onnx_runtime.has_cuda():
        cure = "For the GPU, install onnxruntime-gpu in place of onnxruntime; or pass device=cpu."
        warnings.warn(f"Running the export on the CPU. {cure}", stacklevel=1)
        return None
    return runtime.device if runtime.on_gpu else None
