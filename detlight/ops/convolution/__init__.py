"""A convolution on the CPU as one op, computed by the method that suits it.

The method is chosen inside the op, so a compiled graph does not depend on it. Nothing is kept between calls.
"""

from typing import Any

import torch
from torch import Tensor

from detlight.ops import matmul
from detlight.ops.convolution.depthwise import Depthwise
from detlight.ops.convolution.direct import Direct
from detlight.ops.convolution.library import Convolution, Epilogue, scaled
from detlight.ops.convolution.winograd import Winograd, winograd_pays


def choose_method(x: Tensor, weight: Tensor, stride: int, padding: int, groups: int) -> Convolution:
    outputs, inputs, _, side = weight.shape
    fits_windows = (side, stride, padding) == (
        1,
        1,
        0,
    ) or inputs % matmul.WINDOW_CHANNELS == outputs % matmul.WINDOW_CHANNELS == 0
    kind = Convolution
    if (side, stride, padding, groups, inputs) == (7, 1, 3, outputs, 1):
        kind = Depthwise
    elif (side, stride, padding, groups) == (3, 1, 1, 1) and winograd_pays(x, weight):
        kind = Winograd
    elif matmul.OWN_KERNEL and groups == 1 and fits_windows:
        kind = Direct
    return kind(outputs, side, stride, padding, groups)


@torch.library.custom_op("detlight::conv2d", mutates_args=(), device_types="cpu")
def conv2d(
    x: Tensor,
    weight: Tensor,
    stride: int,
    padding: int,
    groups: int,
    scale: Tensor | None,
    bias: Tensor | None,
    addend: Tensor | None,
    relu: bool,
) -> Tensor:
    """A square convolution and its `Epilogue`, channels-last and in the type of `x`. `scale` gets no gradient.

    The product `weight * scale` is not saved for the backward pass, since it would be a second copy of the weights.
    """
    method = choose_method(x, weight, stride, padding, groups)
    return _dense(method.forward(_dense(x), weight, Epilogue(scale, bias, addend, relu)))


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


def _dense(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


@conv2d.register_fake
def _fake_output(x: Tensor, weight: Tensor, *others: Any) -> Tensor:
    shape = Convolution(weight.shape[0], weight.shape[3], *others[:3]).output_shape(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


@_backward.register_fake
def _fake_gradients(gradient: Tensor, x: Tensor, weight: Tensor, *others: Any) -> list[Tensor]:
    asked = zip((x, weight), others[-2:], strict=True)
    return [torch.empty_like(each, memory_format=torch.channels_last) for each, is_asked in asked if is_asked]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, *ctx.geometry, scale, _, _, relu = inputs
    ctx.save_for_backward(x, weight, scale, output if relu else None)


def _differentiate(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_weight, *_, for_bias, for_addend, _ = context.needs_input_grad
    x, weight, scale, rectified = context.saved_tensors
    if rectified is not None:
        gradient = torch.ops.aten.threshold_backward(gradient, rectified, 0)
    gradients = _backward(gradient, x, weight, scale, context.geometry, for_x, for_weight)
    return (
        gradients[0] if for_x else None,
        gradients[-1] if for_weight else None,
        *[None] * 4,
        gradient.sum((0, 2, 3)).float() if for_bias else None,
        gradient if for_addend else None,
        None,
    )


conv2d.register_autograd(_differentiate, setup_context=_remember)
