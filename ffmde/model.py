"""RT-DETR and FF-MDE: backbone, CEM, top path, neck, decoder."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from common.boxes import to_corners
from common.detector import Detector, Targets
from common.layers import Unit, constant, linear_unit
from ffmde.aifi import AIFI
from ffmde.backbone import Backbone
from ffmde.cem import CEM
from ffmde.decoder import Decoder
from ffmde.denoising import NoisyQueries, noisy_queries
from ffmde.necks import MFFN, PAN
from ffmde.transformer import WIDTH


class Outputs(NamedTuple):
    """In training S is 1 + the layers, and the noisy queries have a set for each layer; otherwise S is 1."""

    logits: Tensor  # (S, B, Q, K)
    boxes: Tensor  # (S, B, Q, 4) as (cx, cy, w, h) in [0, 1]
    noisy_logits: Tensor  # (layers, B, D, K)
    noisy_boxes: Tensor  # (layers, B, D, 4)
    extent: Tensor  # (W, H, W, H) of the images


def top_path(inputs: int, attention: str) -> nn.Sequential:
    """C5 -> Y5."""
    if attention == "none":
        return nn.Sequential(linear_unit(inputs, WIDTH))
    return nn.Sequential(linear_unit(inputs, WIDTH), AIFI(tssa=attention == "tssa"), Unit(WIDTH, WIDTH))


class DETR(Detector):
    def __init__(
        self, backbone: Backbone, cem: CEM | None, top: nn.Module, neck: PAN | MFFN, decoder: Decoder, denoising: int
    ) -> None:
        super().__init__()
        self.backbone, self.cem, self.top, self.neck, self.decoder = backbone, cem, top, neck, decoder
        self.denoising = denoising

    def pyramid(self, images: Tensor) -> list[Tensor]:
        c2, *maps = self.backbone(images)
        c3, c4, c5 = self.cem(maps) if self.cem else maps
        return self.neck(c2, c3, c4, self.top(c5))

    def forward(self, images: Tensor, *prompts: Tensor) -> Outputs:
        noisy = NoisyQueries(*prompts) if prompts else None
        logits, boxes = self.decoder(self.pyramid(images), noisy)
        queries = logits[0].shape[1]

        def ordinary(sets: list[Tensor]) -> Tensor:
            return torch.stack([x[:, -queries:] for x in sets])

        def denoised(sets: list[Tensor]) -> Tensor:
            return torch.stack([x[:, :-queries] for x in sets[1:]]) if noisy else sets[0].new_zeros(0)

        size = extent(images.shape[2], images.shape[3], images.device)
        return Outputs(ordinary(logits), ordinary(boxes), denoised(logits), denoised(boxes), size)

    def prompts(self, targets: Targets, size: tuple[int, int]) -> tuple[Tensor, ...]:
        if not self.denoising:
            return ()
        tokens = sum(size[0] * size[1] // stride**2 for stride in (8, 16, 32))
        shares = targets._replace(boxes=targets.boxes / extent(*size, targets.boxes.device))
        classes = self.decoder.label_embedding.num_embeddings - 1
        return noisy_queries(shares, classes, min(self.decoder.queries, tokens), self.denoising)

    def decode(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return to_corners(outputs.boxes[-1]) * outputs.extent, outputs.logits[-1].float().sigmoid()

    def head_module(self) -> nn.Module:
        return self.decoder

    def class_layers(self) -> list[nn.Module]:
        return [*self.decoder.class_heads, self.decoder.label_embedding]


@constant
def extent(height: int, width: int, device: torch.device) -> Tensor:
    return torch.tensor([width, height, width, height], device=device, dtype=torch.float32)
