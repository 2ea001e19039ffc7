"""One of torchvision's detectors under our contract. They compute their own losses, and do their own NMS."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from common.detector import Batch, Detector, Targets
from common.errors import UserError

# Anchors and boxes take the type of these parts' outputs, and bf16 would round them by several pixels.
BEFORE_GEOMETRY = ("backbone", "head", "rpn.head", "roi_heads.box_predictor")
LEAST_SIDE = 160  # on a map of one cell, a CPU's bf16 gradient of RetinaNet's last level is garbage


class TorchvisionDetector(Detector):
    def __init__(self, network: Any, num_classes: int, first_label: int) -> None:
        """`first_label` is 1 for a network that keeps 0 for the background."""
        super().__init__()
        self.network = network
        self.num_classes = num_classes
        self.first_label = first_label
        self.max_boxes = getattr(network, "roi_heads", network).detections_per_img
        for name, module in network.named_modules():
            if name in BEFORE_GEOMETRY:
                module.register_forward_hook(_in_fp32)

    def prompts(self, targets: Targets, size: tuple[int, int]) -> tuple[Tensor, ...]:
        return targets

    def forward(self, images: Tensor, *targets: Tensor) -> Any:
        """Named losses in training; otherwise each image's detections."""
        sides = images.shape[2:]
        if self.training and min(sides) < LEAST_SIDE:
            raise UserError(f"torchvision's detectors need an image_size and a crop of {LEAST_SIDE} or more.")
        self.network.transform.min_size = (min(sides),)  # so that it does not resize them again
        self.network.transform.max_size = max(sides)
        labelled = [
            {"boxes": boxes[valid], "labels": labels[valid] + self.first_label}
            for boxes, labels, valid in zip(*targets)
        ]
        return self.network(list(images.float()), labelled or None)

    def decode(self, outputs: list[dict[str, Tensor]]) -> tuple[Tensor, Tensor]:
        assert self.max_boxes is not None
        boxes, scores = [], []
        for found in outputs:
            padding = (0, 0, 0, self.max_boxes - len(found["boxes"]))
            is_its_class = F.one_hot(found["labels"] - self.first_label, self.num_classes)
            boxes.append(F.pad(found["boxes"], padding))
            scores.append(F.pad(is_its_class * found["scores"][:, None], padding))
        return torch.stack(boxes), torch.stack(scores)

    def class_layers(self) -> list[nn.Module]:
        return []  # their rows are by anchor, or include the background


def its_own_losses(outputs: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    return outputs


def _in_fp32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.float, outputs)
