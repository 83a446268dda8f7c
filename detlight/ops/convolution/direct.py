"""A convolution as our own matrix product of its windows and its filters, which skips the zeros that ReLUs leave.

They are about half of a ResNet's activations, and as many of their gradients.
"""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from detlight.ops.convolution.library import Convolution, Epilogue, Gradients, cells, new_maps, rows
from detlight.ops.matmul import matmul


class Direct(Convolution):
    def forward(self, x: Tensor, weight: Tensor, epilogue: Epilogue) -> Tensor:
        result = rows(output := new_maps(x, self.output_shape(x)))
        filters = cells(weight).flatten(1).mT[None]
        matmul(result, rows(x), filters, *epilogue.for_kernel(result.shape), left_windows=self._windows(x))
        return output

    def backward(self, gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> Gradients:
        x_gradient = new_maps(x, x.shape) if for_x else None
        weight_gradient = new_maps(weight, weight.shape) if for_weight else None
        windows = self._windows(x)
        if x_gradient is not None and windows is None:
            matmul(rows(x_gradient), rows(gradient), cells(weight).flatten(1)[None])
        elif x_gradient is not None and windows is not None:
            self._spread(cells(x_gradient), rows(gradient), weight, windows)
        if weight_gradient is not None:
            matmul(cells(weight_gradient).flatten(1)[None], rows(gradient).mT, rows(x), right_windows=windows)
        return x_gradient, weight_gradient

    def _spread(self, x_gradient: Tensor, gradient: Tensor, weight: Tensor, windows: Tensor) -> None:
        """Under a stride a cell meets only some taps of the filter, so cells that meet the same taps go together."""
        readers = _readers(windows, x_gradient.shape[:3].numel()).view(*x_gradient.shape[:3], self.side, self.side)
        for phase in product(range(self.stride), repeat=2):
            ys, xs = (slice(start, None, self.stride) for start in phase)
            down, across = (slice((start + self.padding) % self.stride, None, self.stride) for start in phase)
            table = readers[:, ys, xs, down, across].flatten(3).flatten(0, 2).contiguous()
            filters = weight[..., down, across].permute(2, 3, 0, 1).flatten(0, 2).contiguous()[None]
            part = x_gradient[:, ys, xs]
            result = part if part.is_contiguous() else part.new_empty(part.shape)
            matmul(result.flatten(0, 2)[None], gradient, filters, left_windows=table)
            part.copy_(result)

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
