"""How a box is written as four offsets ("deltas") from a reference box: an anchor or a proposal."""

import math
from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor

from detlight.geometry import box_centers, box_sizes, boxes_around

CoderName = Literal["center", "corner"]

LARGEST_GROWTH = 1000 / 16  # a decoded box stays finite however wild the prediction
SMALLEST_SIDE = 1e-4  # so does the logarithm of an empty box


class Coder(ABC):
    """`weights` scale position and size offsets to about unit variance."""

    def __init__(self, weights: tuple[float, float]) -> None:
        self.position_weight, self.size_weight = weights

    @abstractmethod
    def encode(self, boxes: Tensor, references: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, deltas: Tensor, references: Tensor) -> Tensor: ...

    @abstractmethod
    def edge_sigmas(self, log_variances: Tensor, boxes: Tensor, references: Tensor) -> Tensor:
        """Standard deviations of the decoded `boxes`' x1, y1, x2 and y2, in pixels."""


class CenterCoder(Coder):
    """Shift of the centre, and logarithm of the change in size (Girshick et al., 2014)."""

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        sides = _sides(references)
        shift, growth = (box_centers(boxes) - box_centers(references)) / sides, torch.log(_sides(boxes) / sides)
        return torch.cat([self.position_weight * shift, self.size_weight * growth], dim=-1)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        shift, growth = deltas.split(2, dim=-1)
        shift, growth = shift / self.position_weight, (growth / self.size_weight).clamp(max=math.log(LARGEST_GROWTH))
        sides = box_sizes(references)
        return boxes_around(box_centers(references) + shift * sides, growth.exp() * sides)

    def edge_sigmas(self, log_variances: Tensor, boxes: Tensor, references: Tensor) -> Tensor:
        # An edge is the centre plus half the size; their errors are taken to be small and independent.
        sigmas = (0.5 * log_variances).exp()
        center = sigmas[..., :2] / self.position_weight * _sides(references)
        size = sigmas[..., 2:] / self.size_weight * _sides(boxes)
        return torch.hypot(center, 0.5 * size).tile(2)


class CornerCoder(Coder):
    """Shift of each edge, so that each can have a variance of its own (He et al., 2019)."""

    def encode(self, boxes: Tensor, references: Tensor) -> Tensor:
        return (boxes - references) / self._unit(references)

    def decode(self, deltas: Tensor, references: Tensor) -> Tensor:
        limit = LARGEST_GROWTH * self.position_weight
        return references + deltas.clamp(-limit, limit) * self._unit(references)

    def edge_sigmas(self, log_variances: Tensor, boxes: Tensor, references: Tensor) -> Tensor:
        return (0.5 * log_variances).exp() * self._unit(references)

    def _unit(self, references: Tensor) -> Tensor:
        return (_sides(references) / self.position_weight).tile(2)


CODERS: dict[str, type[Coder]] = {"center": CenterCoder, "corner": CornerCoder}


def _sides(boxes: Tensor) -> Tensor:
    return box_sizes(boxes).clamp(min=SMALLEST_SIDE)
