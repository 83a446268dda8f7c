"""A convolution by torch's own kernels, which on the CPU are oneDNN's. The other methods derive from it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from detlight.ops.matmul import allocate

Gradients = tuple[Tensor | None, Tensor | None]  # of the input and of the weight, each only if it is asked for


class Epilogue(NamedTuple):
    """A convolution gives `relu(sums * scale + bias + addend)`. Any of them may be left out."""

    scale: Tensor | None = None  # [outputs, 1, 1, 1]
    bias: Tensor | None = None  # [outputs]
    addend: Tensor | None = None  # like the result
    relu: bool = False

    def for_kernel(self, shape: torch.Size) -> "Epilogue":
        """With dense tensors, for a kernel whose channels-last result has this shape."""
        scale, bias = (None if each is None else each.flatten().contiguous() for each in (self.scale, self.bias))
        return Epilogue(scale, bias, None if self.addend is None else cells(self.addend).view(shape), self.relu)

    def finish(self, output: Tensor) -> Tensor:
        """What is left to do for torch's convolution, which takes the bias, and the scale as part of the weight."""
        output = output if self.addend is None else output.add_(self.addend)
        return output.relu_() if self.relu else output


@dataclass(frozen=True)
class Convolution:
    """One way to compute a square convolution. Its maps are channels-last float32 or bf16, and its weights float32."""

    outputs: int
    side: int
    stride: int
    padding: int
    groups: int

    def forward(self, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        weight, bias = scaled(weight, epilogue.scale).to(x), None if epilogue.bias is None else epilogue.bias.to(x)
        return epilogue.finish(torch.conv2d(x, weight, bias, self.stride, self.padding, 1, self.groups))

    def backward(self, gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Gradients:
        geometry, asked = ([self.stride], [self.padding], [1], False, [0], self.groups), [for_x, for_weight, False]
        found = torch.ops.aten.convolution_backward(gradient, x, weight.to(x), None, *geometry, asked)
        return found[0] if for_x else None, found[1].float() if for_weight else None

    def output_shape(self, x: Tensor) -> list[int]:
        sides = [(side + 2 * self.padding - self.side) // self.stride + 1 for side in x.shape[2:]]
        return [x.shape[0], self.outputs, *sides]


def scaled(weight: Tensor, scale: Tensor | None) -> Tensor:
    return weight if scale is None else weight * scale


def new_maps(like: Tensor, shape: list[int] | torch.Size) -> Tensor:
    return allocate(like, shape, True)


def cells(maps: Tensor) -> Tensor:
    """Dense [B, H, W, C]; a view if `maps` is channels-last."""
    return maps.permute(0, 2, 3, 1).contiguous()


def rows(maps: Tensor) -> Tensor:
    """[1, B * H * W, C], likewise."""
    return cells(maps).flatten(0, 2)[None]
