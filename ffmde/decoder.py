"""RT-DETR's query selection and decoder (Zhao et al., 2024). Boxes here are (cx, cy, w, h) in [0, 1], in fp32."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common.layers import cell_centres, constant, linear_unit, to_tokens
from ffmde.deformable import LEVELS, DeformableAttention
from ffmde.denoising import NoisyQueries
from ffmde.transformer import HIDDEN, WIDTH, SelfAttention, mlp, xavier

INVALID_ANCHOR = 1e4  # a logit whose sigmoid is 1; infinity would spread NaN


class DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = SelfAttention(), DeformableAttention()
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
        queries = self.norms[0](queries + self.self_attention(queries, positions, bias))
        queries = self.norms[1](queries + self.cross_attention(queries + positions, boxes, memory, shapes))
        return self.norms[2](queries + self.feed_forward(queries))


class Decoder(nn.Module):
    def __init__(self, inputs: int, num_classes: int, queries: int, layers: int = 3) -> None:
        super().__init__()
        self.queries = queries
        self.projections = nn.ModuleList(linear_unit(inputs, WIDTH) for _ in range(LEVELS))
        self.encode = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
        self.position = mlp(4, 2 * WIDTH, WIDTH)
        self.layers = nn.ModuleList(DecoderLayer() for _ in range(layers))
        # The first of each serves the encoder's prediction; the others follow a decoder layer each.
        self.class_heads = nn.ModuleList(nn.Linear(WIDTH, num_classes) for _ in range(1 + layers))
        self.box_heads = nn.ModuleList(mlp(WIDTH, WIDTH, WIDTH, 4) for _ in range(1 + layers))
        self.label_embedding = nn.Embedding(num_classes + 1, WIDTH, padding_idx=num_classes)

        for module in (self.projections, self.encode, self.position):
            xavier(module)
        for class_head, box_head in zip(self.class_heads, self.box_heads):
            nn.init.constant_(class_head.get_parameter("bias"), -math.log(99))
            for parameter in box_head.get_submodule("4").parameters():
                nn.init.zeros_(parameter)

    def forward(self, maps: Sequence[Tensor], noisy: NoisyQueries | None) -> tuple[list[Tensor], list[Tensor]]:
        """Class logits (B, Q, K) and boxes (B, Q, 4) of each prediction set: in training the encoder's and every
        layer's, the layers' with the noisy queries in front; otherwise the last layer's alone."""
        memory = torch.cat([to_tokens(project(x)) for project, x in zip(self.projections, maps)], 1)
        shapes = tuple((x.shape[2], x.shape[3]) for x in maps)
        selected, boxes = self._select(memory, shapes)
        all_logits, all_boxes = ([self.class_heads[0](selected)], [boxes]) if self.training else ([], [])

        queries, boxes = selected.detach(), boxes.detach()
        if noisy is not None:
            queries = torch.cat([self.label_embedding(noisy.labels).to(queries.dtype), queries], 1)
            boxes = torch.cat([noisy.boxes, boxes], 1)
        for index, layer in enumerate(self.layers, 1):
            reference = boxes.detach()
            queries = layer(queries, self.position(reference), reference, memory, shapes, noisy and noisy.bias)
            change = self.box_heads[index](queries).to(boxes.dtype)
            if self.training or index == len(self.layers):
                # The loss sees the undetached box, so it also reaches the layer before this one.
                all_logits.append(self.class_heads[index](queries))
                all_boxes.append((change + boxes.logit(1e-5)).sigmoid())
            boxes = (change + reference.logit(1e-5)).sigmoid()
        return all_logits, all_boxes

    def _select(self, memory: Tensor, shapes: tuple[tuple[int, int], ...]) -> tuple[Tensor, Tensor]:
        """The tokens with the highest class logits, and their boxes. Only they need a graph for the backward pass."""
        anchor_logits, valid = anchors(shapes, memory.device)
        with torch.no_grad():
            best = self.class_heads[0](self.encode(memory * valid)).amax(-1)
            chosen = best.topk(min(self.queries, memory.shape[1])).indices
        selected = self.encode(memory.gather(1, chosen[..., None].expand(-1, -1, WIDTH)) * valid[chosen])
        return selected, (self.box_heads[0](selected) + anchor_logits[chosen]).sigmoid()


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
