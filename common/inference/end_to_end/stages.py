"""What `Predictor` does in NumPy and OpenCV, as modules that can be exported for an image of any size.

The tests hold each to its counterpart. Sizes are kept in tensors, so that nothing is fixed while tracing.
"""

import torch
from torch import Tensor, nn

from common.data.images import FILL
from common.inference.seams import affinity, is_cut
from common.settings import Preprocessing

MOST_JOINED = 4000  # boxes, best first; the memory grows with their square
JOINING_ROUNDS = 8  # each more than doubles the length of the chain of pieces that is joined


class Windows(nn.Module):
    """`tile_windows`: (height, width) -> (tiles, 4)."""

    def __init__(self, settings: Preprocessing) -> None:
        super().__init__()
        self.tile = settings.tile
        self.step = max(1, settings.tile * (1 - settings.tile_overlap))

    def forward(self, size: Tensor) -> Tensor:
        spare = (size - self.tile).clamp(min=0)
        gaps = (spare.double() / torch.tensor(self.step, dtype=torch.float64)).ceil().long()
        number = torch.arange(((gaps[0] + 1) * (gaps[1] + 1)).item())
        places = torch.stack([number // (gaps[1] + 1), number % (gaps[1] + 1)], 1)
        starts = places * spare // gaps.clamp(min=1)
        return torch.cat([starts.flip(1), (starts + size - spare).flip(1)], 1)


class Fit(nn.Module):
    """`View.of`: uint8 (h, w, 3) and its (h, w) -> the network's input, and where the image lies in that."""

    def __init__(self, settings: Preprocessing) -> None:
        super().__init__()
        self.frame = settings.size
        self.stretch = settings.stretch

    def forward(self, part: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        frame = torch.tensor(self.frame)
        scale = (frame.double() / size.double()).amin(0)
        fitted = frame if self.stretch else (size * scale).round().long().clamp(min=1)
        start = (frame - fitted) // 2
        step = size.double() / fitted.double()
        rows, columns = (torch.arange(self.frame[axis]) - start[axis] for axis in (0, 1))
        ys, xs = (rows.double() + 0.5) * step[0], (columns.double() + 0.5) * step[1]  # their centres, in the part

        across = _averaged(part.float(), ys, step[0], size[0]).transpose(0, 1)
        averaged = _averaged(across, xs, step[1], size[1]).transpose(0, 1).round()
        pixels = torch.where(step.amax(0) > 2, averaged, _bilinear(part, ys, xs, size))
        inside = ((rows >= 0) & (rows < fitted[0]))[:, None] & (columns >= 0) & (columns < fitted[1])
        pixels = torch.where(inside[:, :, None], pixels, float(FILL))
        return pixels.permute(2, 0, 1)[None] / 255, torch.cat([start.flip(0), (start + fitted).flip(0)])


def _averaged(pixels: Tensor, centres: Tensor, step: Tensor, length: Tensor) -> Tensor:
    """Along the first axis, the mean over a step round each centre."""
    width = step.clamp(min=1)
    low = (centres - width / 2).clamp(min=0).minimum(length - width)
    edges = torch.stack([low, low + width])
    cells = edges.floor().long().minimum(length - 1)
    beyond = (cells + 1 - edges).float()[:, :, None, None]  # the share of its cell that lies past an edge
    first, last = (pixels.index_select(0, cells[edge]) * beyond[edge] for edge in (0, 1))
    sums = pixels.cumsum(0)
    return (sums.index_select(0, cells[1]) - sums.index_select(0, cells[0]) + first - last) / width.float()


def _bilinear(part: Tensor, ys: Tensor, xs: Tensor, size: Tensor) -> Tensor:
    """Rounded as OpenCV's fixed-point arithmetic is: one grey level here can move a score by 0.04."""
    (left, left_weight), (right, right_weight) = _neighbours(xs.clamp(min=0.5).minimum(size[1] - 0.5), size[1])
    quarters = torch.zeros(())
    for rows, weight in _neighbours(ys, size[0]):
        lines = part.index_select(0, rows)
        across = (
            lines.index_select(1, left) * left_weight[:, None] + lines.index_select(1, right) * right_weight[:, None]
        )
        quarters = quarters + ((across / 16).floor().double() * weight[:, None, None] / 65536).floor().float()
    return ((quarters + 2) / 4).floor()


def _neighbours(centres: Tensor, length: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The pixel before each centre and the one after, with their weights in 2048ths."""
    places = (centres - 0.5).float()
    before = places.floor()
    pairs = (before, 1 - (places - before)), (before + 1, places - before)
    return [(pixel.long().clamp(min=0).minimum(length - 1), (2048 * share).round()) for pixel, share in pairs]


class Place(nn.Module):
    """The end of `select`, and `View.to_image`: what NMS kept -> rows of box, score, class and window, best first."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def forward(self, boxes: Tensor, scores: Tensor, kept: Tensor, window: Tensor, placed: Tensor) -> Tensor:
        labels, candidates = kept[:, 1], kept[:, 2]
        window, placed = window.float(), placed.float()
        low, high = window[:2].repeat(2), window[2:].repeat(2)
        scale = (high - low) / (placed[2:] - placed[:2]).repeat(2)
        corners = ((boxes[0, candidates] - placed[:2].repeat(2)) * scale + low).maximum(low).minimum(high)
        found = torch.stack([scores[0, candidates, labels], labels.float()], 1)
        rows = _best_first(torch.cat([corners, found, window.expand_as(corners)], 1))
        is_within_limit = torch.arange(rows.shape[0]) < self.limit
        return rows[is_within_limit & (rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])]


class Join(nn.Module):
    """`merge_tiles`, over all pairs of rows at once: there are few, since the faintest never get here."""

    def forward(self, rows: Tensor, size: Tensor) -> Tensor:
        rows = _best_first(torch.cat([rows, -torch.ones(1, rows.shape[1])]))  # a blank row, so that none is empty
        rows = rows.index_select(0, torch.arange(torch.sym_min(rows.shape[0], MOST_JOINED)))
        windows = rows[:, 6:]
        same_tile = (windows[:, None] == windows).all(2)
        pull = affinity(rows[:, None], windows[:, None], rows[None], windows[None]) * ~same_tile
        # A row's choice in each other tile, and whether that is mutual.
        number = torch.arange(rows.shape[0])
        tile = same_tile.int().argmax(1).expand_as(pull)
        strongest = torch.zeros_like(pull).scatter_reduce(1, tile, pull, "amax").gather(1, tile)
        chosen = (pull == strongest) & (pull > 0)
        linked = (chosen & chosen.T) | (number[:, None] == number)

        leader = number  # the best row of each group, which is its first
        for _ in range(JOINING_ROUNDS):
            leader = torch.where(linked, leader, number[:, None]).amin(1)
            leader = leader[leader]
        follows = (number[:, None] == leader)[:, :, None]
        low = torch.where(follows, rows[:, :2], torch.inf).amin(1)
        high = torch.where(follows, rows[:, 2:4], -torch.inf).amax(1)
        whole = torch.cat([torch.zeros(2), size.flip(0).float()])
        boxes = torch.where(is_cut(rows, windows, whole)[:, None], torch.cat([low, high], 1), rows[:, :4])
        return torch.cat([boxes, rows[:, 4:]], 1)[(leader == number) & (rows[:, 4] >= 0)]


class Decide(nn.Module):
    """`Detections.above`: rows -> boxes, scores and labels."""

    def __init__(self, thresholds: list[float]) -> None:
        super().__init__()
        self.thresholds = thresholds

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = rows[rows[:, 4] >= torch.tensor(self.thresholds)[rows[:, 5].long()]]
        return rows[:, :4], rows[:, 4], rows[:, 5].long()


def _best_first(rows: Tensor) -> Tensor:
    return rows[rows[:, 4].argsort(descending=True)]
