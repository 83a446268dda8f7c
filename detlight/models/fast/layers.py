"""Layers that use our kernels where those are faster, and the frozen norm that a convolution absorbs."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from detlight.models.norms import FrozenNorm
from detlight.ops.matmul import matmul_pays, mix_channels
from detlight.ops.winograd import winograd_conv2d, winograd_pays

PADDED_3X3 = (3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"
POINTWISE = (1, 1), (0, 0), 1


@dataclass(eq=False)
class Fold:
    """A convolution that feeds only a frozen norm, so that it can scale its weights instead of its output."""

    conv: Any
    norm: Any
    places: list[tuple[nn.Module, str]]  # the parent and the name of each

    def holds(self) -> bool:
        """False once either layer was replaced or given a hook."""
        conv, norm = [getattr(parent, name) for parent, name in self.places]
        return (
            conv is self.conv
            and norm is self.norm
            and is_unchanged(conv, FastConv2d)
            and is_unchanged(norm, FoldedNorm)
        )

    def weight_and_bias(self) -> tuple[Tensor, Tensor]:
        conv, norm = self.conv, self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = norm.bias - norm.running_mean * scale
        return conv.weight * scale[:, None, None, None], shift if conv.bias is None else shift + conv.bias * scale


class FoldedNorm(FrozenNorm):
    fold: Fold

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) if self.fold.holds() else super().forward(x)


class FastConv2d(nn.Conv2d):
    fold: Fold | None = None
    fixed_weight: Tensor
    fixed_bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        if self.fold is not None and self.fold.holds():
            fixed = hasattr(self, "fixed_weight") and not weight.requires_grad
            weight, bias = (self.fixed_weight, self.fixed_bias) if fixed else self.fold.weight_and_bias()
        if is_padded_3x3(self) and winograd_pays(x, weight):
            return winograd_conv2d(x, weight, bias)
        if (self.kernel_size, self.padding, self.groups) == POINTWISE and matmul_pays(x, weight):
            cells = x if self.stride == (1, 1) else x[..., :: self.stride[0], :: self.stride[1]]
            return mix_channels(cells, weight.flatten(1), bias, 1)
        return self._conv_forward(x, weight, bias)


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return mix_channels(x, self.weight, self.bias, -1) if matmul_pays(x, self.weight) else super().forward(x)


def fix_weights(model: nn.Module) -> None:
    """Fold the norms once and for all, in an accelerated model that will only predict."""
    for conv in model.requires_grad_(False).modules():
        if isinstance(conv, FastConv2d) and conv.fold is not None:
            for name, value in zip(("fixed_weight", "fixed_bias"), conv.fold.weight_and_bias(), strict=True):
                conv.register_buffer(name, value, persistent=False)


def is_padded_3x3(conv: Any) -> bool:
    return (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode) == PADDED_3X3


def is_unchanged(module: nn.Module, kind: type) -> bool:
    """Whether calling `module` runs the `forward` of `kind`, and nothing else."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return type(module) is kind and not hooks and "forward" not in module.__dict__
