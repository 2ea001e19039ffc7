"""`half_turn=true`: a second look at each image, upside down. The two looks make different mistakes."""

import torch
from torch import Tensor


def average_looks(
    upright: tuple[Tensor, Tensor], turned: tuple[Tensor, Tensor], opposite: Tensor, size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """A look is boxes (B, N, 4) and scores (B, N, K). The turned one's candidate `opposite[n]` lies where n does."""
    boxes, scores = upright
    turned_boxes, turned_scores = (tensor[:, opposite] for tensor in turned)
    height, width = size
    left, top, right, bottom = turned_boxes.unbind(-1)
    turned_back = torch.stack([width - right, height - bottom, width - left, height - top], -1)

    # A look that sees nothing in a cell has no meaningful box there.
    sureness, turned_sureness = (each.amax(-1, keepdim=True) + 1e-9 for each in (scores, turned_scores))
    share = turned_sureness / (sureness + turned_sureness)
    return boxes + share * (turned_back - boxes), (scores + turned_scores) / 2
