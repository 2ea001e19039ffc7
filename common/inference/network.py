"""A detector made ready for inference, and the choice of detections among its candidates."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.detector import Detector
from common.errors import UserError
from common.graphs import Accelerated
from common.inference.half_turn import average_looks
from common.layers import fold, merge_blocks
from common.runtime import Runtime
from common.scoring.matching import MAX_DETECTIONS
from common.store.experiment_files import FAMILIES

MIN_SCORE = 0.001
CANDIDATES = 4000  # that reach NMS for the usual number of detections: a limit by count, never by the clock
CPU_BATCH_PIXELS = 16 * 224 * 224  # larger batches fall out of a CPU's cache
GPU_BATCH_PIXELS = 16 * 640 * 640  # and gain nothing on a GPU, whose memory they may not fit

Network = Callable[[Tensor], tuple[Tensor, Tensor]]  # uint8 (B, H, W, 3) -> boxes (B, N, 4), scores (B, N, K)


class Decoded(nn.Module):
    """The folded model and its decoding: images in [0, 1] -> boxes and scores. This is also what is exported."""

    def __init__(self, model: Detector, half_turn: bool = False, merged: bool = True) -> None:
        super().__init__()
        if half_turn and type(model).opposite_candidates is Detector.opposite_candidates:
            raise UserError("half_turn=true needs a model whose candidates have fixed places, as a YOLO's do.")
        self.model = merge_blocks(fold(model)).requires_grad_(False) if merged else fold(model)
        self.half_turn = half_turn
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        upright = self.model.decode(self.model(images))
        if not self.half_turn:
            return upright
        turned = self.model.decode(self.model(images.flip(2, 3)))
        size = images.shape[2], images.shape[3]
        opposite = self.model.opposite_candidates(size, images.device)
        assert opposite is not None
        return average_looks(upright, turned, opposite, size)


@dataclass
class HalfPrecision:
    """A network that is fast, but whose rounding could tip a close call. For those it keeps an exact twin."""

    fast: Network
    build_exact: Callable[[], Network]

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.fast(images)

    @functools.cached_property
    def exact(self) -> Network:
        return self.build_exact()


def place(decoded: Decoded, runtime: Runtime) -> Decoded:
    decoded.to(runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    packages = {type(module).__module__.partition(".")[0] for module in decoded.modules()}
    if not packages <= {"torch", "timm", "common", *FAMILIES}:  # a user's block may leave autocast, and need fp32
        return decoded
    for module in decoded.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            module.to(runtime.dtype)  # once, instead of by autocast on every call
    return decoded


def deploy(
    model: Detector, runtime: Runtime, compiled: bool = False, graphs: bool = False, half_turn: bool = False
) -> Network:
    forward = Accelerated(place(Decoded(model, half_turn), runtime), compiled, graphs)

    def network(images: Tensor) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(), runtime.autocast():
            return forward(runtime.to_input(images))

    return network


def batch_that_fits(at_most: int, size: tuple[int, int], on_gpu: bool) -> int:
    pixels = GPU_BATCH_PIXELS if on_gpu else CPU_BATCH_PIXELS
    return min(at_most, max(1, pixels // (size[0] * size[1])))


def select(
    boxes: Tensor, scores: Tensor, nms_iou: float | None, min_score: float = MIN_SCORE, limit: int = MAX_DETECTIONS
) -> list[Tensor]:
    """For each image, rows of (x0, y0, x1, y1, score, class) on the host, best first. A box may repeat by class."""
    classes = scores.shape[-1]
    candidates = max(CANDIDATES, CANDIDATES * limit // MAX_DETECTIONS)
    rows = []
    for image_boxes, image_scores in zip(boxes.cpu(), scores.flatten(1).cpu()):
        places = (image_scores >= min_score).nonzero()[:, 0]
        # Half precision makes many scores equal; a stable sort settles them the same way at any threshold.
        places = places[image_scores[places].argsort(descending=True, stable=True)[:candidates]]
        table = torch.column_stack([image_boxes[places // classes], image_scores[places], places % classes])
        rows.append((table if nms_iou is None else table[_survivors(table, nms_iou)])[:limit])
    return rows


def _survivors(table: Tensor, nms_iou: float) -> Tensor:
    """NMS within each class, on rows that are already in order."""
    from torchvision.ops import nms

    kept, order = torch.zeros(len(table), dtype=torch.bool), -torch.arange(len(table), dtype=table.dtype)
    for label in table[:, 5].unique():
        rows = (table[:, 5] == label).nonzero()[:, 0]
        kept[rows[nms(table[rows, :4], order[rows], nms_iou)]] = True
    return kept
