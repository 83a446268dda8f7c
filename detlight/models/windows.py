"""Running convolutions at a few cells of a pyramid instead of at all of them.

The RPN's loss reads a few hundred of some 200,000 anchors. Recomputing just those gives the same gradients as a dense
backward pass, for almost no work.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from detlight.ops import pyramid_roi_align


def convolve_at(convs: Sequence[nn.Conv2d], features: list[Tensor], cells: Tensor) -> Tensor:
    """Padded 3x3 `convs`, each with a ReLU, at [B, S] `cells` counted through all levels; gives [B, S, C]."""
    windows, inside = _windows(features, cells, radius=len(convs))
    for conv in convs:
        windows = conv2d(windows * inside, conv.weight, conv.bias).relu()
        inside = inside[..., 1:-1, 1:-1]
    return windows.reshape(*cells.shape, -1)


def _windows(features: list[Tensor], cells: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """The square of features around each cell, and which of its places lie inside the map."""
    images = torch.arange(len(cells), device=cells.device)[:, None].expand_as(cells).flatten()
    level, y, x, height, width = _locate(cells.flatten(), (feature.shape[-2:] for feature in features))
    rois = torch.stack([images, x - radius, y - radius, x + radius + 1, y + radius + 1], dim=1).float()
    # With one sample a bin and one bin a cell, RoIAlign copies cells exactly, from all levels in one call.
    windows = pyramid_roi_align(features, rois, level, [1.0] * len(features), 2 * radius + 1, 1, True)
    steps = torch.arange(-radius, radius + 1, device=cells.device)
    ys, xs = y[:, None] + steps, x[:, None] + steps
    rows, columns = (ys >= 0) & (ys < height[:, None]), (xs >= 0) & (xs < width[:, None])
    return windows, rows[:, None, :, None] & columns[:, None, None, :]


def _locate(cells: Tensor, shapes: Iterable[Sequence[int]]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Each cell's level, row and column, and that level's height and width."""
    level = first = heights = widths = torch.zeros_like(cells)
    start = 0
    for number, (height, width) in enumerate(shapes):
        reached = cells >= start
        level, first = level.masked_fill(reached, number), first.masked_fill(reached, start)
        heights, widths = heights.masked_fill(reached, height), widths.masked_fill(reached, width)
        start += height * width
    return level, (cells - first) // widths, (cells - first) % widths, heights, widths
