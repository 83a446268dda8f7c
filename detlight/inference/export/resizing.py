"""The resizing of data/images.py in ops that can be exported, for any input size.

ONNX has no area interpolation. Both of OpenCV's methods are weighted sums of a few pixels along each axis, though.
"""

import torch
from torch import Tensor

from detlight.data.images import SHARPEST_REDUCTION
from detlight.data.settings import ImageSize
from detlight.structures import SIZE_MULTIPLE, round_up

WEIGHT_STEPS = 2048  # OpenCV's bilinear weights have 11 bits


def resize_and_pad(images: Tensor, size: ImageSize) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 [B, H, W, 3] -> uint8 [B, 3, h, w] as in a `Batch`, with its size before padding and its original size."""
    original = torch.stack([torch.full((), side, dtype=torch.float64) for side in images.shape[1:3]])
    scale = (torch.tensor([size.short_side, size.long_side]) / torch.stack([original.min(), original.max()])).min()
    resized = (original * scale).round().clamp(min=1)
    by_area = resized[0] < SHARPEST_REDUCTION * original[0]
    (rows, row_weights), (columns, column_weights) = (
        _taps(original[axis], resized[axis], by_area, size.long_side) for axis in (0, 1)
    )
    # Bilinear resizing drops the same low bits as OpenCV does, and so gives the same pixels. Area resizing keeps them.
    precision = torch.where(by_area, 1024.0, 1.0)
    column_weights = (column_weights * 128 * precision)[..., None].expand(-1, -1, 3).flatten(1)
    across = (_select(images, 2, columns).flatten(3).float() * column_weights).sum(2).floor()
    down = (_select(across, 1, rows) * (row_weights / 32)[..., None]).floor().sum(1)
    pixels = (down / (4 * precision) + 0.5).floor().to(torch.uint8)
    return pixels.unflatten(2, (columns.shape[1], 3)).permute(0, 3, 1, 2), resized.long(), original.long()


def _taps(original: Tensor, resized: Tensor, by_area: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """[T, padded length] the pixels that each new one is made of along one axis, and their weights."""
    step = original / resized
    cells = _size((resized / SIZE_MULTIPLE).ceil(), round_up(longest, SIZE_MULTIPLE) // SIZE_MULTIPLE)
    places = torch.arange(cells * SIZE_MULTIPLE, dtype=torch.float64)
    start, center = places * step, ((places + 0.5) * step - 0.5).float().double()
    taps = torch.arange(_size(torch.where(by_area, step.ceil() + 1, 2), 2**31))[:, None]
    sources = torch.where(by_area, start, center).floor() + taps
    covered = ((sources + 1).minimum(start + step) - sources.maximum(start)).clamp(min=0) / step
    nearness = ((1 - (sources - center).abs()) * WEIGHT_STEPS).round() / WEIGHT_STEPS
    weights = torch.where(by_area, covered, nearness) * (places < resized)
    return sources.minimum(original - 1).clamp(min=0).long(), weights.float()


def _select(pixels: Tensor, axis: int, places: Tensor) -> Tensor:
    """Plain indexing would become two transpositions around the gather."""
    return pixels.index_select(axis, places.flatten()).unflatten(axis, places.shape)


def _size(value: Tensor, most: int) -> int:
    size = value.long().item()
    torch._check(size >= 1)
    torch._check(size <= most)
    return size  # type: ignore[return-value]
