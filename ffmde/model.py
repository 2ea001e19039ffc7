"""RT-DETR and FF-MDE: backbone, CEM, top path, neck, decoder (Fig. 1 of the FF-MDE paper)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from common.backbones import pyramid_of
from common.boxes import to_corners
from common.detector import Detector, Targets
from common.layers import Unit, constant, linear_unit
from ffmde.aifi import AIFI
from ffmde.cem import CEM
from ffmde.decoder import Decoder
from ffmde.denoising import NoisyQueries, noisy_queries
from ffmde.necks import MFFN, PAN
from ffmde.transformer import WIDTH

STRIDES = (8, 16, 32)


class Denoised(NamedTuple):
    """Each decoder layer's answers to the D noisy queries."""

    logits: Tensor  # (layers, B, D, K)
    boxes: Tensor  # (layers, B, D, 4)
    queries: NoisyQueries


class Outputs(NamedTuple):
    """In training the S sets of predictions are the encoder's and each layer's; otherwise, the last layer's alone."""

    logits: Tensor  # (S, B, Q, K)
    boxes: Tensor  # (S, B, Q, 4) as (cx, cy, w, h) in [0, 1]
    extent: Tensor  # (W, H, W, H) of the images
    denoised: Denoised | tuple[()] = ()  # empty rather than None, since a CUDA graph returns only tensors


def top_path(inputs: int, attention: str) -> nn.Sequential:
    """C5 -> Y5."""
    if attention == "none":
        return nn.Sequential(linear_unit(inputs, WIDTH))
    return nn.Sequential(linear_unit(inputs, WIDTH), AIFI(tssa=attention == "tssa"), Unit(WIDTH, WIDTH))


class DETR(Detector):
    def __init__(
        self, backbone: nn.Module, cem: CEM | None, top: nn.Module, neck: PAN | MFFN, decoder: Decoder, denoising: int
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.cem = cem
        self.top = top
        self.neck = neck
        self.decoder = decoder
        self.denoising = denoising
        self.max_boxes = decoder.queries
        decoder.label_embedding.requires_grad_(denoising > 0)  # only the noisy queries use it

    def forward(self, images: Tensor, *prompts: Tensor) -> Outputs:
        noisy = NoisyQueries(*prompts) if prompts else None
        ordinary, denoised = self.decoder(self.pyramid(images), noisy)
        size = extent(images.shape[2], images.shape[3], images.device)
        logits, boxes = torch.stack(ordinary.logits), torch.stack(ordinary.boxes)
        if noisy is None:
            return Outputs(logits, boxes, size)
        return Outputs(logits, boxes, size, Denoised(torch.stack(denoised.logits), torch.stack(denoised.boxes), noisy))

    def pyramid(self, images: Tensor) -> list[Tensor]:
        *finer, c3, c4, c5 = pyramid_of(self.backbone, images)
        if self.cem:
            c3, c4, c5 = self.cem([c3, c4, c5])
        return self.neck([*finer, c3, c4, self.top(c5)])

    def prompts(self, targets: Targets, size: tuple[int, int]) -> tuple[Tensor, ...]:
        if not self.denoising:
            return ()
        tokens = sum(size[0] * size[1] // stride**2 for stride in STRIDES)
        queries = min(self.decoder.queries, tokens)
        image_extent = extent(*size, targets.boxes.device)
        return noisy_queries(targets, image_extent, self.decoder.num_classes, queries, self.denoising)

    def decode(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return to_corners(outputs.boxes[-1]) * outputs.extent, outputs.logits[-1].float().sigmoid()

    def head_module(self) -> nn.Module:
        return self.decoder

    def precise_modules(self) -> list[nn.Module]:
        return [self.decoder]

    def class_layers(self) -> list[nn.Module]:
        return [*self.decoder.class_heads, self.decoder.label_embedding]


@constant
def extent(height: int, width: int, device: torch.device) -> Tensor:
    return torch.tensor([width, height, width, height], device=device, dtype=torch.float32)
