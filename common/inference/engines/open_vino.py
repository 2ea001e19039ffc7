"""OpenVINO, on a CPU."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.inference.engines.onnx_runtime import CannotStart

CHANNELS_LAST = [0, 2, 3, 1]


class OpenVINONetwork:
    """The cores share a single image; in a batch, each takes images of its own."""

    def __init__(self, content: bytes, precision: str) -> None:
        self.precision = {"fp32": "f32", "bf16": "bf16"}[precision]
        try:
            self.model = _for_one_image(_core().read_model(content))
            _normalise_channels_in_place(self.model)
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


def _normalise_channels_in_place(model: Any) -> None:
    """ConvNeXt transposes a map for each LayerNorm, and back. Written out along the channels, neither copy is made."""
    from openvino import opset13 as ops

    for norm in filter(_normalises_a_transposed_map, model.get_ordered_ops()):
        x = norm.input_value(0).get_node().input_value(0)
        centred = ops.subtract(x, ops.reduce_mean(x, [1], keep_dims=True))
        variance = ops.reduce_mean(centred * centred, [1], keep_dims=True)
        eps = np.float32(norm.get_attributes()["eps"])
        normalised = centred * ops.power(ops.add(variance, eps), np.float32(-0.5))
        norm.output(0).replace(ops.transpose(normalised, CHANNELS_LAST).output(0))


def _normalises_a_transposed_map(node: Any) -> bool:
    """MVN is what OpenVINO makes of a LayerNorm."""
    if node.get_type_name() != "MVN" or _constant_operand(node) not in ([3], [-1]):
        return False
    source = node.input_value(0).get_node()
    return source.get_type_name() == "Transpose" and _constant_operand(source) == CHANNELS_LAST


def _constant_operand(node: Any) -> list[int] | None:
    operand = node.input_value(1).get_node()
    return operand.get_data().tolist() if operand.get_type_name() == "Constant" else None
