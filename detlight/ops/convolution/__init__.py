"""A float32 convolution on the CPU as one op, computed by the method that suits it.

The method is chosen inside the op, so a compiled graph does not depend on it. Nothing is kept between calls.
"""

from typing import Any

import torch
from torch import Tensor

from detlight.ops import matmul
from detlight.ops.convolution.depthwise import Depthwise
from detlight.ops.convolution.direct import Direct
from detlight.ops.convolution.library import Convolution
from detlight.ops.convolution.winograd import Winograd, winograd_pays

FEWEST_CHANNELS = 16  # of `Direct`: it copies a window's cells one by one


def choose_method(x: Tensor, weight: Tensor, stride: int, padding: int, groups: int) -> Convolution:
    outputs, inputs, _, side = weight.shape
    kind = Convolution
    if (side, stride, padding, groups, inputs) == (7, 1, 3, outputs, 1):
        kind = Depthwise
    elif (side, stride, padding, groups) == (3, 1, 1, 1) and winograd_pays(x, weight):
        kind = Winograd
    elif matmul.OWN_KERNEL and groups == 1 and inputs >= FEWEST_CHANNELS and (side == 1 or not matmul.IS_WIDE):
        kind = Direct
    return kind(outputs, side, stride, padding, groups)


@torch.library.custom_op("detlight::conv2d", mutates_args=(), device_types="cpu")
def conv2d(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, stride: int, padding: int, groups: int
) -> Tensor:
    """`conv2d(x, weight * scale, bias)` for a square filter, channels-last. `scale` gets no gradient.

    The product `weight * scale` is not saved for the backward pass, since it would be a second copy of the weights.
    """
    method, bias = choose_method(x, weight, stride, padding, groups), None if bias is None else bias.contiguous()
    return _dense(method.forward(_dense(x), scaled(weight, scale), bias))


@torch.library.custom_op("detlight::conv2d_backward", mutates_args=(), device_types="cpu")
def _backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    geometry: list[int],
    for_x: bool,
    for_weight: bool,
) -> list[Tensor]:
    """The gradients that are asked for."""
    method, folded = choose_method(x, weight, *geometry), scaled(weight, scale)
    x_gradient, weight_gradient = method.backward(_dense(gradient), _dense(x), folded, for_x, for_weight)
    if weight_gradient is not None and scale is not None:
        weight_gradient *= scale
    return [_dense(each) for each in (x_gradient, weight_gradient) if each is not None]


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale


def _dense(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


@conv2d.register_fake
def _fake_output(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    shape = Convolution(weight.shape[0], weight.shape[3], *others[-3:]).output_shape(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


@_backward.register_fake
def _fake_gradients(gradient: Tensor, x: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    asked = zip((x, weight), others[-2:], strict=True)
    return [torch.empty_like(each, memory_format=torch.channels_last) for each, is_asked in asked if is_asked]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, scale, _, *ctx.geometry = inputs
    ctx.save_for_backward(x, weight, scale)


def _differentiate(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_weight, _, for_bias, *_ = context.needs_input_grad
    gradients = _backward(gradient, *context.saved_tensors, context.geometry, for_x, for_weight)
    return (
        gradients[0] if for_x else None,
        gradients[-1] if for_weight else None,
        None,
        gradient.sum((0, 2, 3)) if for_bias else None,
        *[None] * 3,
    )


conv2d.register_autograd(_differentiate, setup_context=_remember)
