"""The contract between a detector and the shared code.

model(images, *model.prompts(targets)) -> outputs      a named tuple of tensors, particular to the detector
criterion(outputs, batch)              -> named losses, already weighted; the loop adds them up
model.decode(outputs)                  -> candidate boxes and their class scores
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, device, nn

from common.errors import UserError


class Targets(NamedTuple):
    """A batch's labels, padded to its largest box count M (at least 1)."""

    boxes: Tensor  # (B, M, 4) pixel xyxy
    labels: Tensor  # (B, M)
    valid: Tensor  # (B, M), false for padding; an image's real boxes come first


class Batch(NamedTuple):
    """This rank's share of a training batch: its images, and their `Targets`."""

    pixels: Tensor  # (B, H, W, 3) uint8: a quarter of the bytes to move, and already channels-last
    boxes: Tensor
    labels: Tensor
    valid: Tensor
    progress: float = 0.0  # through the run, from 0 to 1

    @property
    def images(self) -> Tensor:
        """(B, 3, H, W) in [0, 1], as a model takes them."""
        return self.pixels.permute(0, 3, 1, 2) / 255

    @property
    def targets(self) -> Targets:
        return Targets(self.boxes, self.labels, self.valid)

    def map(self, change: Callable[[Tensor], Any]) -> "Batch":
        """The batch with each of its tensors changed."""
        return Batch(change(self.pixels), change(self.boxes), change(self.labels), change(self.valid), self.progress)


class BoxCensus(NamedTuple):
    """All the boxes of the training set."""

    sides: Tensor  # (N, 2) width and height, in the pixels of the model's input
    labels: Tensor  # (N,)
    images: int


Criterion = Callable[[Any, Batch], dict[str, Tensor]]  # the outputs reach it in fp32
BoxLoss = Callable[[Tensor, Tensor], Tensor]  # predicted and labelled boxes, (N, 4) pixel xyxy -> (N,)
NeckBlock = Callable[[str, int, int], nn.Module]  # from its name in the neck, and its input and output channels


class Detector(nn.Module):
    """Takes RGB images (B, 3, H, W) in [0, 1], with sides that are multiples of 32."""

    nms_iou: float | None = None  # None for detectors that learn not to repeat themselves
    max_boxes: int | None = None  # in an image, for detectors that have a fixed number of queries

    def prompts(self, targets: Targets, size: tuple[int, int]) -> tuple[Tensor, ...]:
        """Further inputs in training that are made from the labels. Steady shapes keep compiled graphs reusable."""
        return ()

    def decode(self, outputs: Any) -> tuple[Tensor, Tensor]:
        """Boxes (B, N, 4) as pixel xyxy, and scores (B, N, K) in [0, 1]; both fp32."""
        raise NotImplementedError

    def opposite_candidates(self, size: tuple[int, int], device: device) -> Tensor | None:
        """(N,): for each candidate, the one at its place after a half turn. None if they have no fixed places."""
        return None

    def head_module(self) -> nn.Module:
        """The module whose first argument is the feature pyramid, where Grad-CAM listens."""
        raise UserError(f"Grad-CAM needs a `head_module`, which {type(self).__name__} does not have.")

    def precise_modules(self) -> list[nn.Module]:
        """Those whose convolutions `export --int8` leaves in floating point."""
        return []

    def class_layers(self) -> list[nn.Module]:
        """The layers whose parameters have a row for each class, so that weights can be matched by class name."""
        raise NotImplementedError
