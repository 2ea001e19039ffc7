"""RT-DETR's query selection and decoder (Zhao et al., 2024). Boxes here are (cx, cy, w, h) in [0, 1], in fp32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common.layers import cell_centres, constant, linear_unit, to_tokens
from ffmde.deformable import LEVELS, DeformableAttention
from ffmde.denoising import NoisyQueries
from ffmde.transformer import HIDDEN, WIDTH, SelfAttention, mlp, xavier

STARTING_SCORE = 0.01
INVALID_ANCHOR = 1e4  # a logit whose sigmoid is 1; infinity would spread NaN


class Predictions:
    """Sets of class logits (B, Q, K) and boxes (B, Q, 4), in the order in which they were made."""

    def __init__(self) -> None:
        self.logits: list[Tensor] = []
        self.boxes: list[Tensor] = []

    def add(self, logits: Tensor, boxes: Tensor) -> None:
        self.logits.append(logits)
        self.boxes.append(boxes)


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attention = SelfAttention()
        self.cross_attention = DeformableAttention()
        self.feed_forward = mlp(WIDTH, HIDDEN, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))

    def forward(
        self,
        queries: Tensor,
        positions: Tensor,
        boxes: Tensor,
        memory: Tensor,
        shapes: Sequence[tuple[int, int]],
        bias: Tensor | None,
    ) -> Tensor:
        self_norm, cross_norm, output_norm = self.norms
        queries = self_norm(queries + self.self_attention(queries, positions, bias))
        queries = cross_norm(queries + self.cross_attention(queries + positions, boxes, memory, shapes))
        return output_norm(queries + self.feed_forward(queries))


class Decoder(nn.Module):
    def __init__(self, inputs: int, num_classes: int, queries: int, layers: int = 3) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.queries = queries
        self.projections = nn.ModuleList(linear_unit(inputs, WIDTH) for _ in range(LEVELS))
        self.encode = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.position = mlp(4, 2 * WIDTH, WIDTH)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(layers))
        # The first of each serves the encoder's prediction; the others follow a decoder layer each.
        self.class_heads = nn.ModuleList(_class_head(num_classes) for _ in range(1 + layers))
        self.box_heads = nn.ModuleList(_box_head() for _ in range(1 + layers))
        self.label_embedding = nn.Embedding(num_classes + 1, WIDTH, padding_idx=num_classes)
        for module in (self.projections, self.encode, self.position):
            xavier(module)

    def forward(self, maps: Sequence[Tensor], noisy: NoisyQueries | None) -> tuple[Predictions, Predictions]:
        """The predictions of the ordinary queries and of the noisy ones. Outside training, only the last layer's."""
        memory = torch.cat([to_tokens(project(x)) for project, x in zip(self.projections, maps)], 1)
        shapes = tuple((x.shape[2], x.shape[3]) for x in maps)
        selected, boxes = self._select(memory, shapes)
        ordinary = Predictions()
        denoised = Predictions()
        if self.training:
            ordinary.add(self.class_heads[0](selected), boxes)

        queries = selected.detach()
        boxes = boxes.detach()
        bias = None
        if noisy is not None:
            queries = torch.cat([self.label_embedding(noisy.labels).to(queries.dtype), queries], 1)
            boxes = torch.cat([noisy.boxes, boxes], 1)
            bias = noisy.attention_bias
        first_ordinary = queries.shape[1] - selected.shape[1]

        for number, layer in enumerate(self.layers, 1):
            reference = boxes.detach()
            queries = layer(queries, self.position(reference), reference, memory, shapes, bias)
            change = self.box_heads[number](queries).to(boxes.dtype)
            if self.training or number == len(self.layers):
                logits = self.class_heads[number](queries)
                refined = _refine(boxes, change)  # not detached, so that its loss also reaches the layer before
                ordinary.add(logits[:, first_ordinary:], refined[:, first_ordinary:])
                denoised.add(logits[:, :first_ordinary], refined[:, :first_ordinary])
            boxes = _refine(reference, change)
        return ordinary, denoised

    def _select(self, memory: Tensor, shapes: tuple[tuple[int, int], ...]) -> tuple[Tensor, Tensor]:
        """The tokens with the highest class logits, and their boxes. Only they need a graph for the backward pass."""
        anchor_logits, valid = anchors(shapes, memory.device)
        with torch.no_grad():
            best_logit = self.class_heads[0](self.encode(memory * valid)).amax(-1)
            chosen = best_logit.topk(min(self.queries, memory.shape[1])).indices
        tokens = memory.gather(1, chosen[..., None].expand(-1, -1, WIDTH))
        selected = self.encode(tokens * valid[chosen])
        return selected, (self.box_heads[0](selected) + anchor_logits[chosen]).sigmoid()


def _refine(boxes: Tensor, change: Tensor) -> Tensor:
    return (change + boxes.logit(1e-5)).sigmoid()


def _class_head(num_classes: int) -> nn.Module:
    head = nn.Linear(WIDTH, num_classes)
    nn.init.constant_(head.bias, math.log(STARTING_SCORE / (1 - STARTING_SCORE)))
    return head


def _box_head() -> nn.Module:
    """It starts by changing nothing."""
    head = mlp(WIDTH, WIDTH, WIDTH, 4)
    for parameter in head.output.parameters():
        nn.init.zeros_(parameter)
    return head


@constant
def anchors(shapes: tuple[tuple[int, int], ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """A box for each token, as logits (N, 4), and whether it keeps clear of the image's border (N, 1)."""
    levels = []
    for level, (height, width) in enumerate(shapes):
        x, y = cell_centres(height, width, device).unbind(-1)
        side = torch.full_like(x, 0.05 * 2**level)
        levels.append(torch.stack([x / width, y / height, side, side], -1))
    boxes = torch.cat(levels)
    valid = ((boxes > 0.01) & (boxes < 0.99)).all(-1, keepdim=True)
    return boxes.logit().where(valid, INVALID_ANCHOR), valid
