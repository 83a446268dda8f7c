"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), for the CPU.

Each 4x4 tile of output is 36 products per channel pair, taken by `bmm` between linear transforms from csrc/winograd.h.
The backward pass skips tiles whose gradient is zero: in a feature pyramid, those under no sampled RoI or anchor.
"""

from typing import Any

import torch
from torch import Tensor

from detlight.ops.arguments import kernel
from detlight.ops.matmul import bmm, is_cpu_float32

INPUT, OUTPUT, FILTER = 6, 4, 3  # the sides of their patches
CHUNK_VALUES = 2**16  # tiles times channels at a time, so that the transformed values stay in the cache
FEWEST_CHANNELS, FEWEST_PIXELS = 32, 768  # below these the transforms cost more than they save
PIXELS_PER_CHANNEL = 3  # with fewer, so does transforming the filters


@kernel("winograd_spread(Tensor maps, int side, Tensor tiles) -> Tensor")
def _spread(maps: Tensor, side: int, tiles: Tensor) -> Tensor:
    return maps.new_empty(36, len(tiles), maps.shape[-1])


@kernel("winograd_collect(Tensor(a!) maps, int side, Tensor tiles, Tensor planes, Tensor? bias) -> ()")
def _collect(*_: Any) -> None:
    return None


@kernel("winograd_nonzero_tiles(Tensor maps) -> Tensor")
def _nonzero_tiles(maps: Tensor) -> Tensor:
    return maps.new_empty(_tile_count(maps), dtype=torch.bool)


def winograd_pays(x: Tensor, weight: Tensor) -> bool:
    """Whether `winograd_conv2d` can stand in for a padded 3x3 convolution of stride 1 here, and is faster."""
    images, _, height, width = x.shape
    return (
        is_cpu_float32(x, weight)
        and min(weight.shape[:2]) >= FEWEST_CHANNELS
        and min(height, width) >= OUTPUT
        and images * height * width >= max(FEWEST_PIXELS, PIXELS_PER_CHANNEL * len(weight))
    )


@torch.library.custom_op("detlight::winograd_conv2d", mutates_args=(), device_types="cpu")
def winograd_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv2d(x, weight, bias, padding=1)` for a 3x3 float32 `weight`, up to rounding; channels last."""
    output = _new_output(x, weight, bias)
    inputs, outputs, filters = _cells(x), _cells(output), _filter_planes(weight.transpose(0, 1))
    for tiles in _chunks(torch.arange(_tile_count(inputs)), weight):
        _collect(outputs, OUTPUT, tiles, bmm(_spread(inputs, INPUT, tiles), filters), bias)
    return output


@torch.library.custom_op("detlight::winograd_conv2d_backward", mutates_args=(), device_types="cpu")
def _backward(gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> tuple[Tensor, Tensor]:
    x_gradient, weight_gradient = (tensor.zero_() for tensor in _new_gradients(gradient, x, weight, for_x, for_weight))
    inputs, outputs = _cells(x), _cells(gradient)
    filters = _filter_planes(weight) if for_x else None
    filter_gradient = None
    for tiles in _chunks(_nonzero_tiles(outputs).nonzero().flatten(), weight):
        planes = _spread(outputs, OUTPUT, tiles)
        if filters is not None:
            _collect(_cells(x_gradient), INPUT, tiles, bmm(planes, filters), None)
        if for_weight:
            filter_gradient = bmm(planes.mT, _spread(inputs, INPUT, tiles), onto=filter_gradient)
    if filter_gradient is not None:
        _collect(_cells(weight_gradient), FILTER, torch.arange(len(weight)), filter_gradient, None)
    return x_gradient, weight_gradient


def _new_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _new_maps(x, len(x), len(weight), *x.shape[2:])


def _new_gradients(gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> tuple[Tensor, Tensor]:
    """Each has no rows unless it is asked for."""
    return _new_maps(x, len(x) * for_x, *x.shape[1:]), _new_maps(x, len(weight) * for_weight, *weight.shape[1:])


def _new_maps(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _cells(maps: Tensor) -> Tensor:
    """Dense [B, H, W, C]; a view if `maps` is channels last."""
    return maps.permute(0, 2, 3, 1).contiguous()


def _filter_planes(weight: Tensor) -> Tensor:
    """[36, outputs, inputs]: each filter is a map of one tile."""
    return _spread(_cells(weight), FILTER, torch.arange(len(weight)))


def _tile_count(cells: Tensor) -> int:
    return len(cells) * -(-cells.shape[1] // OUTPUT) * -(-cells.shape[2] // OUTPUT)


def _chunks(tiles: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    size = max(256, CHUNK_VALUES // max(weight.shape[:2]))  # fewer would not pay for reading the filters
    return tiles.tensor_split(max(1, round(len(tiles) / size)))


def _differentiate(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_weight, for_bias = context.needs_input_grad
    x_gradient, weight_gradient = _backward(gradient, *context.saved_tensors, for_x, for_weight)
    bias_gradient = gradient.sum((0, 2, 3)) if for_bias else None
    return x_gradient if for_x else None, weight_gradient if for_weight else None, bias_gradient


winograd_conv2d.register_fake(_new_output)
_backward.register_fake(_new_gradients)
winograd_conv2d.register_autograd(
    _differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2])
)
