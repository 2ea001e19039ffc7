"""ONNX Runtime: on a CPU, on a GPU, and through its TensorRT provider."""

import hashlib
import importlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.errors import UserError
from common.inference.network import Network
from common.runtime import Runtime

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
Provider = tuple[str, dict[str, Any]]


class CannotStart(UserError):
    def __init__(self, engine: str, cause: object) -> None:
        last_line = str(cause).strip().rpartition("\n")[2]
        super().__init__(f"{engine} cannot run this model: {last_line[:160]}")


def library() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError("ONNX needs three more packages: pip install onnx onnxruntime onnxscript") from error
    return onnxruntime


def has_cuda() -> bool:
    return CUDA in library().get_available_providers()


def has_tensorrt() -> bool:
    """Every GPU build lists the provider, whether or not TensorRT itself is installed."""
    return TENSORRT in library().get_available_providers() and find_spec("tensorrt") is not None


def open_unoptimised(content: bytes) -> Any:
    """A session that starts quickly, for reading its inputs and metadata."""
    options = library().SessionOptions()
    options.graph_optimization_level = library().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return library().InferenceSession(content, options, providers=[CPU])


def start_session(content: bytes, device: torch.device | None = None) -> Any:
    return _start(content, [_cuda(device)] if device and device.type == "cuda" else [])


def start_tensorrt(content: bytes, runtime: Runtime) -> Any:
    """Building takes minutes, so the result is kept. What TensorRT cannot run goes to the CUDA provider."""
    # The provider's own key ignores the weights, so two runs of one model would share an engine.
    key = f"{hashlib.sha256(content).hexdigest()}-{runtime.precision}"
    cache = Path(torch.hub.get_dir()).with_name("defectdet-tensorrt") / key
    try:
        importlib.import_module("tensorrt")  # loads the libraries that the provider looks for
        cache.mkdir(parents=True, exist_ok=True)
    except (ImportError, OSError) as error:
        raise CannotStart("TensorRT", error) from error
    options = {
        "device_id": runtime.device.index,
        "trt_fp16_enable": runtime.precision == "fp16",
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(cache),
    }
    return _start(content, [(TENSORRT, options), _cuda(runtime.device)])


def network_of(session: Any) -> Network:
    def network(pixels: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = session.run(None, {"images": as_input(pixels).numpy()})
        return torch.from_numpy(boxes), torch.from_numpy(scores)

    return network


def as_input(pixels: Tensor) -> Tensor:
    return (pixels.permute(0, 3, 1, 2) / 255).contiguous()


def _cuda(device: torch.device) -> Provider:
    return CUDA, {"device_id": device.index, "use_tf32": 0}


def _start(content: bytes, providers: list[Provider]) -> Any:
    options = library().SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoding needs the cores in between
    wanted = providers[0][0] if providers else CPU
    try:
        session = library().InferenceSession(content, options, providers=[*providers, CPU])
    except Exception as error:  # it has an exception class for each cause
        raise CannotStart(f"ONNX Runtime's {wanted}", error) from error
    if session.get_providers()[0] != wanted:  # by itself it only logs this, and goes on with the next
        raise CannotStart(f"ONNX Runtime's {wanted}", "its libraries did not load")
    return session
