"""ONNX Runtime: on a CPU, on a GPU, and through its TensorRT provider."""

import hashlib
import importlib
import warnings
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
    on_gpu = device is not None and device.type == "cuda"
    return _start(content, [_cuda(device)] if device and on_gpu else [])


def start_tensorrt(content: bytes, runtime: Runtime, batch_size: int) -> Any:
    """Building takes minutes, so the result is kept. What TensorRT cannot run goes to the CUDA provider."""
    importlib.import_module("tensorrt")  # loads the libraries that the provider looks for
    sides = "x".join(map(str, open_unoptimised(content).get_inputs()[0].shape[1:]))
    # The provider's own key ignores the weights, so two runs of one model would share an engine.
    key = f"{hashlib.sha256(content).hexdigest()}-{runtime.precision}-{batch_size}"
    cache = Path(torch.hub.get_dir()).with_name("defectdet-tensorrt") / key
    cache.mkdir(parents=True, exist_ok=True)
    options = {
        "device_id": runtime.device.index,
        "trt_fp16_enable": runtime.precision == "fp16",
        "trt_engine_cache_enable": True,
        "trt_engine_cache_path": str(cache),
        "trt_profile_min_shapes": f"images:1x{sides}",
        "trt_profile_opt_shapes": f"images:1x{sides}",
        "trt_profile_max_shapes": f"images:{batch_size}x{sides}",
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
    return CUDA, {"device_id": device.index}


def _start(content: bytes, providers: list[Provider]) -> Any:
    options = library().SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # decoding needs the cores in between
    session = library().InferenceSession(content, options, providers=[*providers, CPU])
    started = session.get_providers()[0]
    if providers and started != providers[0][0]:
        warnings.warn(f"ONNX Runtime could not start its {providers[0][0]}, and uses its {started}.", stacklevel=1)
    return session
