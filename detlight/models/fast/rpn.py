"""The RPN's convolutions at a few cells of the pyramid instead of at all of them.

The RPN's loss reads a few hundred of some 200,000 anchors. Computing just those gives the same gradients as a dense
backward pass, for almost no work.
"""

from collections.abc import Sequence
from itertools import cycle, pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from detlight.models.fast.layers import FastConv2d, is_padded_3x3, is_unchanged, linear
from detlight.models.rpn import RPN
from detlight.ops import pyramid_roi_align


class SparseRPN(RPN):
    short_cut_of = RPN

    def forward(self, level: Tensor) -> Tensor:
        """Each convolution applies the ReLU that follows it."""
        layers = list(self.convs) if is_unchanged(self.convs, nn.Sequential) else []
        kinds = cycle([FastConv2d, nn.ReLU])
        if not layers or len(layers) % 2 or not all(map(is_unchanged, layers, kinds)):
            return super().forward(level)
        for conv in layers[::2]:
            level = conv(level, relu=True)
        return level

    def hidden_at(self, features: list[Tensor], cells: Tensor) -> Tensor:
        if not (is_unchanged(self, SparseRPN) and is_unchanged(self.convs, nn.Sequential) and _are_local(self.convs)):
            return super().hidden_at(features, cells)
        windows, inside = _windows(features, cells, radius=sum([isinstance(each, nn.Conv2d) for each in self.convs]))
        for layer in self.convs:
            if isinstance(layer, nn.Conv2d):
                windows, inside = _unpadded(layer, windows * inside), inside[..., 1:-1, 1:-1]
            else:
                windows = layer(windows)
        return windows.reshape(*cells.shape, -1)


def _are_local(layers: nn.Sequential) -> bool:
    """Whether a window around a cell is all that the layers need, and the short cut knows what they do with it."""
    return all(
        is_unchanged(each, nn.ReLU) or (is_unchanged(each, FastConv2d) and is_padded_3x3(each)) for each in layers
    )


def _unpadded(conv: nn.Conv2d, windows: Tensor) -> Tensor:
    """The last one is a linear layer, which libraries compute much faster than a convolution with one output cell."""
    if windows.shape[-1] > 3:
        return conv2d(windows, conv.weight, conv.bias)
    rows, weight = (each.permute(0, 2, 3, 1).flatten(1) for each in (windows, conv.weight))
    return linear(rows, weight, conv.bias)[..., None, None]


def _windows(features: list[Tensor], cells: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """The square of features around each cell, and which of its places lie inside the map."""
    images = torch.arange(cells.numel(), device=cells.device)[:, None] // cells.shape[1]
    level, places, sizes = _locate(cells.flatten(), [feature.shape[-2:] for feature in features])
    rois = torch.cat([images, places - radius, places + (radius + 1)], dim=1).float()
    # With one sample per bin and one bin per cell, RoIAlign copies cells exactly, from all levels in one call.
    windows = pyramid_roi_align(features, rois, level, [1.0] * len(features), 2 * radius + 1, 1, True)
    around = places[..., None] + torch.arange(-radius, radius + 1, device=cells.device)
    columns, rows = ((around >= 0) & (around < sizes[..., None])).unbind(1)
    return windows, rows.view(len(rows), 1, -1, 1) & columns.view(len(rows), 1, 1, -1)


def _locate(cells: Tensor, shapes: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor, Tensor]:
    """Each cell's level, its [N, 2] x and y, and that level's [N, 2] width and height."""
    level = first = torch.zeros_like(cells)
    heights, widths, start = level + shapes[0][0], level + shapes[0][1], 0
    for number, (finer, (height, width)) in enumerate(pairwise(shapes), start=1):
        start += finer[0] * finer[1]
        reached = cells >= start
        level, first = level.masked_fill(reached, number), first.masked_fill(reached, start)
        heights, widths = heights.masked_fill(reached, height), widths.masked_fill(reached, width)
    place = cells - first
    return level, torch.stack([place % widths, place // widths], 1), torch.stack([widths, heights], 1)
