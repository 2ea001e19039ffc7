"""OpenVINO, on a CPU."""

import functools
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.errors import UserError


class Unsupported(UserError):
    pass


def library() -> Any:
    """Importing OpenVINO reports to its makers, unless the package that sends the reports cannot be imported."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


class OpenVINONetwork:
    """The cores share a single image; in a batch, each takes images of its own."""

    def __init__(self, content: bytes, precision: str) -> None:
        self.core = library().Core()
        self.precision = {"fp32": "f32", "bf16": "bf16"}[precision]
        try:
            self.model = _for_one_image(self.core.read_model(content))
            self.for_latency = self._compile("LATENCY")
        except Exception as error:  # its front end has exception classes of its own
            raise Unsupported(f"OpenVINO cannot run this model: {str(error).strip().splitlines()[-1][:160]}") from error

    @functools.cached_property
    def for_throughput(self) -> Any:
        return self._compile("THROUGHPUT")

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        compiled = self.for_latency if len(pixels) == 1 else self.for_throughput
        requests = [compiled.create_infer_request() for _ in pixels]
        for request, image in zip(requests, pixels.numpy()):
            request.start_async(image[None])
        for request in requests:
            request.wait()
        boxes, scores = (np.concatenate([request.get_output_tensor(i).data for request in requests]) for i in (0, 1))
        return torch.from_numpy(boxes), torch.from_numpy(scores)

    def _compile(self, aim: str) -> Any:
        options = {
            "PERFORMANCE_HINT": aim,
            "INFERENCE_PRECISION_HINT": self.precision,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # two processes would pin themselves to the same cores
        }
        return self.core.compile_model(self.model, "CPU", options)


def _for_one_image(model: Any) -> Any:
    """With fixed shapes, which run faster, and taking uint8 (1, H, W, 3) as our other networks do."""
    openvino = library()
    model.reshape([1, *(side.get_length() for side in list(model.input().partial_shape)[1:])])
    steps = openvino.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    steps.input().model().set_layout(openvino.Layout("NCHW"))
    steps.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
    return steps.build()
