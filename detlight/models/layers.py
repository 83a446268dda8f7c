"""Layers that take short cuts, and the frozen batch norm that a convolution can absorb.

All keep the parameters and names of the layers that they replace, so weights and gradients mean the same.
"""

from collections.abc import Mapping
from typing import cast

from torch import Tensor, nn

from detlight.ops.matmul import matmul_pays, mix_channels
from detlight.ops.winograd import winograd_conv2d, winograd_pays

PLAIN_3X3 = (3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"
POINTWISE = (1, 1), (0, 0), 1


class FrozenNorm(nn.Module):
    """Batch norm with fixed statistics and scale: a constant affine map."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: nn.BatchNorm2d, absorbed: bool) -> None:
        super().__init__()
        for name, value in norm.state_dict().items():
            self.register_buffer(name, value)
        self.eps, self.absorbed = norm.eps, absorbed
        self.act = getattr(norm, "act", nn.Identity())  # some of timm's norms include their activation

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        if not self.absorbed:
            x = nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return self.act(x)


class Conv2d(nn.Conv2d):
    """Scales its weights instead of its output for the frozen norm after it, and uses Winograd where that pays."""

    norms: tuple[FrozenNorm, ...] = ()  # in a tuple, so that the norm keeps its own place in the module tree

    def forward(self, x: Tensor) -> Tensor:
        fixed = hasattr(self, "fixed_weight") and not self.weight.requires_grad
        weight, bias = cast("tuple[Tensor, Tensor]", (self.fixed_weight, self.fixed_bias)) if fixed else self.folded()
        geometry = self.kernel_size, self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        if geometry == PLAIN_3X3 and winograd_pays(x, weight):
            return winograd_conv2d(x, weight, bias)
        if (self.kernel_size, self.padding, self.groups) == POINTWISE and matmul_pays(x, weight):
            cells = x if self.stride == (1, 1) else x[..., :: self.stride[0], :: self.stride[1]]
            return mix_channels(cells, weight.flatten(1), bias, 1)
        return self._conv_forward(x, weight, bias)

    def folded(self) -> tuple[Tensor, Tensor | None]:
        if not self.norms:
            return self.weight, self.bias
        scale, shift = self.norms[0].scale_and_shift()
        return self.weight * scale[:, None, None, None], shift if self.bias is None else shift + self.bias * scale


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return mix_channels(x, self.weight, self.bias, -1) if matmul_pays(x, self.weight) else super().forward(x)


def fix_weights(model: nn.Module) -> None:
    """Fold the norms once and for all, in a model that will only predict."""
    for conv in model.requires_grad_(False).modules():
        if isinstance(conv, Conv2d) and conv.norms:
            for name, value in zip(("fixed_weight", "fixed_bias"), conv.folded(), strict=True):
                conv.register_buffer(name, value, persistent=False)


def use_fast_convolutions(body: nn.Module) -> None:
    for module in body.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = Conv2d


def freeze_norms(body: nn.Module, norm_after: Mapping[nn.Module, nn.Module]) -> None:
    """Freeze every batch norm, and hand each to the convolution before it where `norm_after` names one."""
    conv_before = {norm: conv for conv, norm in norm_after.items()}
    for name, norm in list(body.named_modules()):
        if isinstance(norm, nn.BatchNorm2d):
            conv = conv_before.get(norm)
            frozen = FrozenNorm(norm, absorbed=isinstance(conv, Conv2d))
            body.set_submodule(name, frozen)
            if isinstance(conv, Conv2d):
                conv.norms = (frozen,)
