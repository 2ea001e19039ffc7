"""The stages and the network, wired into one graph. Only what PyTorch cannot export is written in ONNX's own terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, compose, helper, numpy_helper
from torch import Tensor, nn

from common.inference.end_to_end.stages import Decide, Fit, Join, Place, Windows
from common.inference.network import MIN_SCORE
from common.inference.onnx import trace
from common.inference.seams import MIN_SCORE_RATIO
from common.store.description import Description

ROW = 10  # a box, its score and class, and its tile's window


def end_to_end(network: Any, description: Description) -> Any:
    """`network` is the plain export's model. The result maps `image` to `boxes`, `scores` and `labels`."""
    graph = _Graph()
    size = graph.node("Shape", "image", end=2)
    if description.preprocessing.tile:
        rows = _detect_in_tiles(graph, network, description, size)
        [rows] = graph.stage(Join(), {rows: torch.rand(5, ROW), size: _example_size()}, free={rows: [0]})
    else:
        sides = graph.node("Gather", size, graph.constant([1, 0]))
        window = graph.node("Concat", graph.constant([0, 0]), sides, axis=0)
        rows = _detect(graph, network, description, "image", window, min(description.thresholds))
    results = graph.stage(Decide(description.thresholds), {rows: torch.zeros(5, ROW)}, free={rows: [0]})

    outputs = [
        helper.make_tensor_value_info("boxes", TensorProto.FLOAT, ["detections", 4]),
        helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["detections"]),
        helper.make_tensor_value_info("labels", TensorProto.INT64, ["detections"]),
    ]
    graph.nodes += [helper.make_node("Identity", [result], [output.name]) for result, output in zip(results, outputs)]
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, ["height", "width", 3])
    whole = helper.make_graph(graph.nodes, "end_to_end", [image], outputs, graph.constants)
    return helper.make_model(whole, opset_imports=network.opset_import, ir_version=network.ir_version)


def _detect(graph: "_Graph", network: Any, description: Description, part: str, window: str, floor: float) -> str:
    """The rows of one image or tile."""
    size = graph.node("Shape", part, end=2)
    examples = {part: torch.zeros(*_example_size(), 3, dtype=torch.uint8), size: _example_size()}
    images, placed = graph.stage(Fit(description.preprocessing), examples, free={part: [0, 1]})
    boxes, scores = graph.include(network, [images])
    kept = graph.node(
        "NonMaxSuppression",
        boxes,
        graph.node("Transpose", scores, perm=[0, 2, 1]),
        graph.constant([description.max_detections]),
        graph.constant([1 if description.nms_iou is None else description.nms_iou], np.float32),
        graph.constant([max(MIN_SCORE, floor) - 1e-6], np.float32),
    )
    corners = torch.tensor([0, 0, 9, 9])
    examples = {boxes: torch.zeros(1, 7, 4), scores: torch.zeros(1, 7, len(description.classes))}
    examples |= {kept: torch.zeros(5, 3, dtype=torch.int64), window: corners, placed: corners.clone()}
    return graph.stage(Place(description.max_detections), examples, free={boxes: [1], scores: [1], kept: [0]})[0]


def _detect_in_tiles(graph: "_Graph", network: Any, description: Description, size: str) -> str:
    """In a loop, so that the memory is that of one tile."""
    [windows] = graph.stage(Windows(description.preprocessing), {size: _example_size()})
    body = _Graph("tile/")
    window = body.node("Gather", windows, "number")
    starts, ends = (body.node("Gather", window, body.constant(columns)) for columns in ([1, 0], [3, 2]))
    part = body.node("Slice", "image", starts, ends)
    # A fainter piece could not join a box that reaches its threshold.
    rows = _detect(body, network, description, part, window, MIN_SCORE_RATIO * min(description.thresholds))
    gathered = body.node("Concat", "so_far", rows, axis=0)
    goes_on = body.node("Identity", "goes_on")

    def flag_and_rows(flag: str, rows: str) -> list[Any]:
        return [
            helper.make_tensor_value_info(flag, TensorProto.BOOL, []),
            helper.make_tensor_value_info(rows, TensorProto.FLOAT, [None, ROW]),
        ]

    inputs = [helper.make_tensor_value_info("number", TensorProto.INT64, []), *flag_and_rows("goes_on", "so_far")]
    loop = helper.make_graph(body.nodes, "tile", inputs, flag_and_rows(goes_on, gathered), body.constants)
    count = graph.node("Squeeze", graph.node("Shape", windows, end=1))
    return graph.node(
        "Loop", count, graph.constant(True, bool), graph.constant(np.zeros((0, ROW)), np.float32), body=loop
    )


def _example_size() -> Tensor:
    return torch.tensor([37, 53])


class _Graph:
    """Nodes in order. A value is known by its name."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self._name(operator)
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = self._name("constant")
        self.constants.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def stage(
        self, module: nn.Module, examples: dict[str, Tensor], free: dict[str, list[int]] | None = None
    ) -> list[str]:
        """Apply a module to the named values, each given with an example. `free` are the axes of any length."""
        shapes = [dict.fromkeys((free or {}).get(name, []), torch.export.Dim.DYNAMIC) for name in examples]
        return self.include(trace(module.eval(), tuple(examples.values()), tuple(shapes)), list(examples))

    def include(self, model: Any, inputs: Sequence[str]) -> list[str]:
        graph = compose.add_prefix_graph(model.graph, self._name("part") + "/")
        self.nodes += [helper.make_node("Identity", [ours], [its.name]) for ours, its in zip(inputs, graph.input)]
        self.nodes += graph.node
        self.constants += graph.initializer
        return [output.name for output in graph.output]

    def _name(self, kind: str) -> str:
        return f"{self.prefix}{kind}_{len(self.nodes) + len(self.constants)}"
