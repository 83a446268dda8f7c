"""A convolution as our own matrix product of its windows and its filters, which skips the zeros that ReLUs leave.

They are about half of a ResNet's activations, and as many of their gradients.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from detlight.ops.convolution.library import Convolution, Gradients, cells, new_maps, rows
from detlight.ops.matmul import multiply


class Direct(Convolution):
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = new_maps(x, self.output_shape(x))
        multiply(rows(output), rows(x), cells(weight).flatten(1).mT[None], bias, left_windows=self._windows(x))
        return output

    def backward(self, gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Gradients:
        x_gradient = new_maps(x, x.shape) if for_x else None
        weight_gradient = new_maps(x, weight.shape) if for_weight else None
        windows = self._windows(x)
        if x_gradient is not None:
            filters = weight.permute(2, 3, 0, 1).flatten(0, 2)[None]
            readers = None if windows is None else _readers(windows, rows(x).shape[1])
            multiply(rows(x_gradient), rows(gradient), filters, left_windows=readers)
        if weight_gradient is not None:
            multiply(cells(weight_gradient).flatten(1)[None], rows(gradient).mT, rows(x), right_windows=windows)
        return x_gradient, weight_gradient

    def _windows(self, x: Tensor) -> Tensor | None:
        """[windows, side * side]: the number of each cell in each window, or -1 in the padding."""
        if (self.side, self.stride, self.padding) == (1, 1, 0):
            return None
        images, _, height, width = x.shape
        numbers = pad(torch.arange(images * height * width).view(images, height, width), [self.padding] * 4, value=-1)
        windows = numbers.unfold(1, self.side, self.stride).unfold(2, self.side, self.stride)
        return windows.contiguous().view(-1, self.side**2)


def _readers(windows: Tensor, count: int) -> Tensor:
    """[count, side * side]: the window that has each cell in each of its places, or -1."""
    numbers = torch.arange(len(windows))[:, None].expand_as(windows)
    return torch.full((1 + count, windows.shape[1]), -1).scatter_(0, 1 + windows, numbers)[1:]
