"""OpenVINO, on a CPU."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.inference.engines.onnx_runtime import CannotStart


class OpenVINONetwork:
    """The cores share a single image; in a batch, each takes images of its own."""

    def __init__(self, content: bytes, precision: str) -> None:
        self.precision = {"fp32": "f32", "bf16": "bf16"}[precision]
        try:
            self.model = _for_one_image(_core().read_model(content))
            self.for_latency = self._compile("LATENCY")
        except Exception as error:  # its front end has exception classes of its own
            raise CannotStart("OpenVINO", error) from error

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
        return _core().compile_model(self.model, "CPU", options)


@functools.cache
def _core() -> Any:
    """One for the process. Each sets a stack for signals, and two that end in the wrong order leave a freed one."""
    import openvino

    return openvino.Core()


def _for_one_image(model: Any) -> Any:
    """With fixed shapes, which run faster, and taking uint8 (1, H, W, 3) as our other networks do."""
    import openvino

    model.reshape([1, *(side.get_length() for side in list(model.input().partial_shape)[1:])])
    steps = openvino.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    steps.input().model().set_layout(openvino.Layout("NCHW"))
    steps.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
    return steps.build()
