"""A convolution by torch's own kernels, which on the CPU are oneDNN's. The other methods derive from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from detlight.ops.matmul import allocate

Gradients = tuple[Tensor | None, Tensor | None]  # of the input and of the weight, each only if it is asked for


@dataclass(frozen=True)
class Convolution:
    """One way to compute a square convolution. All its maps are channels-last."""

    outputs: int
    side: int
    stride: int
    padding: int
    groups: int

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.conv2d(x, weight, bias, self.stride, self.padding, 1, self.groups)

    def backward(self, gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Gradients:
        geometry = [self.stride], [self.padding], [1], False, [0], self.groups
        return torch.ops.aten.convolution_backward(gradient, x, weight, None, *geometry, [for_x, for_weight, False])[:2]

    def output_shape(self, x: Tensor) -> list[int]:
        sides = [(side + 2 * self.padding - self.side) // self.stride + 1 for side in x.shape[2:]]
        return [x.shape[0], self.outputs, *sides]


def new_maps(like: Tensor, shape: list[int] | torch.Size) -> Tensor:
    return allocate(like, shape, True)


def cells(maps: Tensor) -> Tensor:
    """Dense [B, H, W, C]; a view if `maps` is channels-last."""
    return maps.permute(0, 2, 3, 1).contiguous()


def rows(maps: Tensor) -> Tensor:
    """[1, B * H * W, C], likewise."""
    return cells(maps).flatten(0, 2)[None]
