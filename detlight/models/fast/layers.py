"""Layers that use our kernels where those are faster, and the frozen norm that a convolution absorbs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from detlight.models.norms import FrozenNorm
from detlight.ops import matmul
from detlight.ops.arguments import BACKENDS
from detlight.ops.convolution import Epilogue, conv2d, scaled
from detlight.ops.convolution.cudnn import CudnnConv2d

PADDED_3X3 = (3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"


@dataclass(eq=False)
class Fold:
    """A convolution that feeds only a frozen norm, so that it can scale its weights instead of its output."""

    conv: Any
    norm: Any
    places: list[tuple[nn.Module, str]]  # the parent and the name of each
    ready: Sequence[Tensor] = ()  # the norm's `scale_and_shift`, during a pass that has computed those of all norms

    def holds(self) -> bool:
        """False once either layer was replaced or given a hook."""
        conv, norm = [getattr(parent, name) for parent, name in self.places]
        return (
            conv is self.conv
            and norm is self.norm
            and is_unchanged(conv, FastConv2d)
            and is_unchanged(norm, FoldedNorm)
        )


class FoldedNorm(FrozenNorm):
    fold: Fold

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) if self.fold.holds() else super().forward(x)

    def tensors(self) -> list[Tensor]:
        return [self.weight, self.bias, self.running_mean, self.running_var]


def scale_and_shift(tensors: Iterable[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    weight, bias, mean, variance = tensors
    scale = weight * (variance + eps).rsqrt()
    return scale.view(-1, 1, 1, 1), bias - mean * scale


class FastConv2d(nn.Conv2d):
    fold: Fold | None = None

    def forward(self, x: Tensor, addend: Tensor | None = None, relu: bool = False) -> Tensor:
        epilogue = Epilogue(*self._scale_and_bias(), addend, relu)
        scale, dtype = epilogue.scale, kernel_type(x, self.weight)
        is_square = all(len(set(pair)) == 1 for pair in (self.kernel_size, self.stride, self.padding))
        is_usual = is_square and (x.ndim, self.dilation, self.padding_mode) == (4, (1, 1), "zeros")
        takes_bias = x.is_cpu or epilogue.bias is not None
        if is_usual and dtype and takes_bias and (scale is None or not scale.requires_grad):
            epilogue = epilogue if addend is None else Epilogue(scale, epilogue.bias, addend.to(dtype), relu)
            convolve = conv2d if x.is_cpu else CudnnConv2d.apply
            return convolve(x.to(dtype), self.weight, self.stride[0], self.padding[0], self.groups, *epilogue)
        return epilogue.finish(self._conv_forward(x, scaled(self.weight, scale), epilogue.bias))

    def _scale_and_bias(self) -> tuple[Tensor | None, Tensor | None]:
        if (fold := self.fold) is None or not fold.holds():
            return None, self.bias
        scale, shift = fold.ready or scale_and_shift(fold.norm.tensors(), fold.norm.eps)
        return scale, shift if self.bias is None else shift + self.bias * scale.flatten()


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = kernel_type(x, weight)
    if not (matmul.OWN_KERNEL and x.is_cpu and dtype):
        return nn.functional.linear(x, weight, bias)
    maps = x.reshape(-1, x.shape[-1], 1, 1).to(dtype)
    output = conv2d(maps, weight[..., None, None], 1, 0, 1, *Epilogue(bias=bias))
    return output.view(*x.shape[:-1], weight.shape[0])


class FastGELU(timm.layers.GELU):
    def forward(self, x: Tensor) -> Tensor:
        """torch gives only contiguous tensors to oneDNN, whose GELU is faster than its own."""
        if x.is_cpu and x.ndim == 4 and x.stride(1) == 1:
            return gelu(x.movedim(1, -1)).movedim(-1, 1)
        return super().forward(x)


def kernel_type(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """The type that torch would compute this layer in, if our kernels take it."""
    # On a GPU, the compiler fuses more than they do.
    on_gpu = x.is_cuda and not (BACKENDS.cuda_problem or torch.compiler.is_compiling())
    if not (x.is_cpu or on_gpu) or weight.dtype != torch.float32:
        return None
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        return dtype if on_gpu or dtype == torch.bfloat16 else None
    return x.dtype if x.dtype == torch.float32 else None


def is_padded_3x3(conv: Any) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode) == PADDED_3X3


def is_unchanged(module: nn.Module, kind: type) -> bool:
    """Whether calling `module` runs the `forward` of `kind`, and nothing else."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return type(module) is kind and not hooks and "forward" not in module.__dict__
