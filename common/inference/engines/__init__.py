"""The run-times that execute an ONNX file, and the choice among those that are installed."""

import dataclasses
import warnings
from importlib.util import find_spec
from typing import Literal

import torch

from common.errors import UserError
from common.inference.engines import onnx_runtime, open_vino
from common.inference.network import HalfPrecision, Network, batch_that_fits
from common.runtime import Runtime
from common.settings import RuntimeSettings

EngineName = Literal["auto", "openvino", "onnxruntime", "tensorrt"]
TITLES = {"pytorch": "PyTorch", "openvino": "OpenVINO", "onnxruntime": "ONNX Runtime", "tensorrt": "TensorRT"}
HALF_PRECISIONS = {"openvino": "bf16", "tensorrt": "fp16"}
NO_GPU_PROVIDER = "This ONNX Runtime has no GPU provider: install onnxruntime-gpu in place of onnxruntime."


@dataclasses.dataclass(frozen=True)
class Engine:
    """What runs a network, where, and in which precision."""

    name: str
    runtime: Runtime

    @classmethod
    def choose(cls, asked: EngineName, settings: RuntimeSettings) -> "Engine":
        """For an export: TensorRT or else ONNX Runtime on a GPU, and OpenVINO or else ONNX Runtime on a CPU."""
        runtime = _usable_runtime(asked, settings)
        if asked == "auto" and runtime.on_gpu:
            name = "tensorrt" if onnx_runtime.has_tensorrt() else "onnxruntime"
        elif asked == "auto":
            name = "openvino" if find_spec("openvino") else "onnxruntime"
        else:
            name = asked
        # Squares overflow in fp16, and TensorRT would take them there: it gets half precision only if asked.
        precision = settings.precision if name == "tensorrt" else runtime.precision
        return cls(name, Runtime(runtime.device, precision if precision == HALF_PRECISIONS.get(name) else "fp32"))

    def in_fp32(self) -> "Engine":
        return Engine(self.name, Runtime(self.runtime.device, "fp32"))

    def batch_size(self, at_most: int, size: tuple[int, int]) -> int:
        """OpenVINO gives each core images of its own, so a large batch does not crowd their caches."""
        return at_most if self.name == "openvino" else batch_that_fits(at_most, size, self.runtime.on_gpu)

    def start(self, content: bytes, batch_size: int) -> Network:
        """`content` is a plain export, which will get up to `batch_size` images at a time."""
        network: Network
        if self.name == "openvino":
            network = open_vino.OpenVINONetwork(content, self.runtime.precision)
        elif self.name == "tensorrt":
            network = onnx_runtime.network_of(onnx_runtime.start_tensorrt(content, self.runtime, batch_size))
        else:
            network = onnx_runtime.network_of(onnx_runtime.start_session(content, self.runtime.device))
        if self.runtime.precision == "fp32":
            return network
        return HalfPrecision(network, lambda: self.in_fp32().start(content, batch_size=1))

    @property
    def title(self) -> str:
        return TITLES[self.name]


def end_to_end_engine(asked: EngineName) -> EngineName:
    if asked not in ("auto", "onnxruntime"):
        raise UserError(f"Only ONNX Runtime runs an end-to-end file. For engine={asked}, export without --end-to-end.")
    return "onnxruntime"


def start_best(content: bytes, asked: EngineName, settings: RuntimeSettings, batch_size: int) -> tuple[Network, Engine]:
    """A user's own layer may be beyond OpenVINO, while every export was checked in ONNX Runtime."""
    engine = Engine.choose(asked, settings)
    try:
        return engine.start(content, batch_size), engine
    except open_vino.Unsupported as error:
        if asked != "auto":
            raise
        warnings.warn(f"Running it in ONNX Runtime. {error}", stacklevel=1)
        return start_best(content, "onnxruntime", settings, batch_size)


def _usable_runtime(asked: EngineName, settings: RuntimeSettings) -> Runtime:
    if asked == "openvino" and not find_spec("openvino"):
        raise UserError("engine=openvino needs one more package: pip install openvino")
    if asked == "openvino" and settings.device not in ("auto", "cpu"):
        raise UserError(f"engine=openvino runs on the CPU, not on device={settings.device}.")
    has_provider = onnx_runtime.has_cuda()
    if settings.device not in ("auto", "cpu") and not has_provider:
        warnings.warn(f"Running on the CPU. {NO_GPU_PROVIDER}", stacklevel=1)
    elif settings.device == "auto" and asked == "auto" and torch.cuda.is_available() and not has_provider:
        warnings.warn(f"Running on the CPU. {NO_GPU_PROVIDER} Or pass device=cpu.", stacklevel=1)
    device = settings.device if has_provider and asked != "openvino" else "cpu"
    runtime = Runtime.choose(RuntimeSettings(device=device, precision=settings.precision))
    if asked == "tensorrt" and not (runtime.on_gpu and onnx_runtime.has_tensorrt()):
        raise UserError("engine=tensorrt needs an NVIDIA GPU, and the packages onnxruntime-gpu and tensorrt.")
    return runtime
