"""A convolution on a GPU. torch would pass over cuDNN's result once each for the bias, the addend and the ReLU."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from detlight.ops.arguments import kernel
from detlight.ops.convolution.library import Epilogue, scaled


@kernel("finish_(Tensor(a!) maps, Tensor bias, Tensor? addend, bool relu) -> ()")
def finish_(*_: Any) -> None:
    """Turns channels-last `maps` into `relu(maps + bias + addend)`, summed in float32. Only on a GPU."""


class CudnnConv2d(torch.autograd.Function):
    """It takes the arguments of `conv2d`, and is one node of the graph, since each costs the host time."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stride: int, padding: int, groups: int, *rest: Any) -> Tensor:
        scale, bias, addend, relu = Epilogue(*rest)
        folded = _folded(weight, scale, x.dtype)
        output = torch.conv2d(x, folded, None, stride, padding, 1, groups).contiguous(memory_format=torch.channels_last)
        finish_(output, bias, addend, relu)
        context.geometry = [stride], [padding], [1], False, [0], groups
        context.save_for_backward(x, folded, scale, output if relu else None)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_weight, *_, for_bias, for_addend, _ = context.needs_input_grad
        x, folded, scale, rectified = context.saved_tensors
        if rectified is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, rectified, 0)
        x_gradient, weight_gradient, bias_gradient = torch.ops.aten.convolution_backward(
            gradient, x, folded, [len(folded)], *context.geometry, [for_x, for_weight, for_bias]
        )
        if for_weight and scale is not None:
            weight_gradient = weight_gradient * scale
        return x_gradient, weight_gradient, *[None] * 4, bias_gradient, gradient if for_addend else None, None


def _folded(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Scaled and rounded by one kernel."""
    if scale is None or dtype == weight.dtype:
        return scaled(weight, scale).to(dtype)
    return torch.mul(weight, scale, out=torch.empty_like(weight, dtype=dtype))
