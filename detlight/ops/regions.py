"""RoIAlign and RoIPool: a fixed-size feature for each RoI, from one map or a whole pyramid.

Channels-last is the fast layout; any other is copied first. Gradients go to the features, never to the boxes.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detlight.errors import UserError
from detlight.ops.arguments import MAX_SIZE, box_type, check_boxes, check_indices, checked, kernel

MAX_LEVELS = 8  # as in csrc/roi.h
MAX_SAMPLING = 1024  # of bins along a side, and of samples along a bin
_ROIS = "Tensor rois, Tensor? levels, float[] scales"
_RESULT = "int rows, int columns, bool channels_first"

Size = int | Sequence[int] | np.ndarray | Tensor


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """A drop-in for `torchvision.ops.roi_align`. The result is channels-last if `input` is."""
    arguments = _arguments([input], _as_rois(boxes, input), None, [spatial_scale], output_size)
    return _roi_align(*arguments, _is_channels_first(input), _checked_ratio(sampling_ratio), aligned)


def roi_pool(input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Size, spatial_scale: float = 1.0) -> Tensor:
    """A drop-in for `torchvision.ops.roi_pool`. The result is channels-last if `input` is."""
    arguments = _arguments([input], _as_rois(boxes, input), None, [spatial_scale], output_size)
    return _roi_pool(*arguments, _is_channels_first(input))[0]


def pyramid_roi_align(
    features: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor | None,
    scales: Sequence[float],
    output_size: Size,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """RoIAlign of `rois` [K, 5] (image, x1, y1, x2, y2), each from the map [B, C, H, W] that `levels` [K] names.

    `scales` turn pixels into each map's cells. Level -1 marks a padded row, which gives zeros and costs nothing.
    The result is [K, C, *output_size], channels-last.
    """
    arguments = _arguments(features, rois, levels, scales, output_size)
    return _roi_align(*arguments, False, _checked_ratio(sampling_ratio), aligned)


def pyramid_roi_pool(
    features: Sequence[Tensor], rois: Tensor, levels: Tensor | None, scales: Sequence[float], output_size: Size
) -> Tensor:
    """RoIPool, with the arguments and result of `pyramid_roi_align`."""
    return _roi_pool(*_arguments(features, rois, levels, scales, output_size), False)[0]


def _as_rois(boxes: Tensor | Sequence[Tensor], features: Tensor) -> Tensor:
    if isinstance(boxes, Tensor):
        check_boxes("boxes", boxes, "K", columns=5)
        check_indices("a box's batch index", boxes[:, 0], 0, features.shape[0])
        return boxes
    rois = [features.new_empty(0, 5, dtype=torch.float32)]
    for image, corners in enumerate(boxes):
        check_boxes(f"boxes[{image}]", corners, "K")
        if image >= features.shape[0] and corners.shape[0] > 0:
            raise UserError(f"there are boxes for image {image}, but the batch size is {features.shape[0]}")
        rois.append(torch.nn.functional.pad(corners.to(box_type(corners, features)), (1, 0), value=image))
    return torch.cat(rois)


def _is_channels_first(features: Tensor) -> bool:
    return features.is_contiguous() or not features.is_contiguous(memory_format=torch.channels_last)


def _checked_ratio(sampling_ratio: int) -> int:
    if sampling_ratio > MAX_SAMPLING:
        raise UserError(f"sampling_ratio is {sampling_ratio}, and the limit is {MAX_SAMPLING}")
    return max(sampling_ratio, 0)


def _checked_size(output_size: Size) -> list[Any]:
    given = output_size.tolist() if isinstance(output_size, np.ndarray | Tensor) else output_size
    size = list(given) if isinstance(given, Sequence) else [given] * 2
    if len(size) != 2 or not all(hasattr(side, "__index__") and 1 <= side <= MAX_SAMPLING for side in size):
        raise UserError(f"output_size must be one or two integers from 1 to {MAX_SAMPLING}, not {given!r}")
    return size


def _arguments(
    features: Sequence[Tensor], rois: Tensor, levels: Tensor | None, scales: Sequence[float], output_size: Size
) -> tuple[Any, ...]:
    if not 1 <= len(features) <= MAX_LEVELS or len(scales) != len(features):
        raise UserError(f"expected 1 to {MAX_LEVELS} maps with a scale each, not {len(features)} with {len(scales)}")
    first = features[0]
    for level in features:
        if level.ndim != 4 or level.shape[:2] != first.shape[:2] or level.device != first.device:
            shapes = [list(level.shape) for level in features]
            raise UserError(f"features must be [B, C, H, W] on one device, with equal B and C, not {shapes}")
        if not level.is_floating_point() or level.element_size() < 2:
            raise UserError(f"features must be floating point, of 16 bits or more, not {level.dtype}")
        if level.shape[2] * level.shape[3] > MAX_SIZE:
            raise UserError(f"a map of shape {list(level.shape)} is beyond the limit of {MAX_SIZE:,} cells")

    dtype = reduce(torch.promote_types, {level.dtype for level in features})
    features = [level if level.dtype == dtype else level.to(dtype) for level in features]
    check_boxes("rois", rois, "K", columns=5)
    rois = checked("rois", rois, rois.shape, first, box_type(features[0], features[0]))
    if levels is not None:
        levels = checked("levels", levels, rois.shape[:1], first, torch.int64)
    return features, rois, levels, list(scales), *_checked_size(output_size)


def _channels_last(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def _fake_pooled(features: list[Tensor], rois: Tensor, levels: object, scales: object, *settings: int) -> Tensor:
    rows, columns, channels_first, *_ = settings
    shape = rois.shape[0], features[0].shape[1], rows, columns
    return features[0].new_empty(shape) if channels_first else _channels_last(features[0], *shape)


def _fake_pooled_and_argmax(*arguments: Any) -> tuple[Tensor, Tensor]:
    pooled = _fake_pooled(*arguments)
    return pooled, _channels_last(pooled, *pooled.shape, dtype=torch.int32)


def _fake_gradients(
    gradient: Tensor, rois: object, levels: object, scales: object, sizes: list[int], *_: object
) -> list[Tensor]:
    sides = zip(sizes[1::2], sizes[2::2], strict=True)
    return [_channels_last(gradient, sizes[0], gradient.shape[1], height, width) for height, width in sides]


_roi_align = kernel(f"roi_align(Tensor[] features, {_ROIS}, {_RESULT}, int sampling_ratio, bool aligned) -> Tensor")(
    _fake_pooled
)
_roi_align_backward = kernel(
    f"roi_align_backward(Tensor gradient, {_ROIS}, SymInt[] sizes, int sampling_ratio, bool aligned) -> Tensor[]"
)(_fake_gradients)
_roi_pool = kernel(f"roi_pool(Tensor[] features, {_ROIS}, {_RESULT}) -> (Tensor, Tensor)")(_fake_pooled_and_argmax)
_roi_pool_backward = kernel(f"roi_pool_backward(Tensor gradient, {_ROIS}, SymInt[] sizes, Tensor argmax) -> Tensor[]")(
    _fake_gradients
)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    # Only the maps' sizes are kept, so their memory can be freed before the backward pass.
    features, rois, levels, ctx.scales, _, _, _, *ctx.settings = inputs
    ctx.sizes = [features[0].shape[0], *(side for level in features for side in level.shape[2:])]
    ctx.save_for_backward(rois, levels, *(() if isinstance(output, Tensor) else output[1:]))
    ctx.set_materialize_grads(isinstance(output, Tensor))  # or argmax would get a gradient full of zeros


def _backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Any, ...]:
    rois, levels, *argmax = ctx.saved_tensors
    op = _roi_pool_backward if argmax else _roi_align_backward
    gradients = [None] * len(ctx.scales)
    if gradient is not None:
        gradients = op(gradient, rois, levels, ctx.scales, ctx.sizes, *argmax, *ctx.settings)
    return gradients, *[None] * (len(ctx.needs_input_grad) - 1)


def _refuse_second_order(*_: object) -> None:
    raise UserError("RoIAlign and RoIPool have no second derivative")


for _name in ("detlight::roi_align", "detlight::roi_pool"):
    torch.library.register_autograd(_name, _backward, setup_context=_remember)
    torch.library.register_autograd(f"{_name}_backward", _refuse_second_order)
