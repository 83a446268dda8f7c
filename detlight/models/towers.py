"""Towers: the box head's layers between an RoI's map and the output layers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import dropout
from torchvision.models.resnet import Bottleneck

from detlight.config.bounds import Count
from detlight.errors import UserError


class Tower(nn.Module, ABC):
    """Gets [N, channels, size, size] maps. It may also ask for the head's `convs`, `hidden` and `dropout`."""

    context = ("channels", "size", "convs", "hidden", "dropout", "boxes_from_map")
    widths: tuple[int, int]  # of the two results

    @abstractmethod
    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """The classifier's input and the box regressor's, [N, width] each."""


class ConvFCTower(Tower):
    """The head's `convs` and then its `hidden` layers, each with a ReLU. Classes and boxes share them."""

    def __init__(
        self, channels: int, size: int, convs: int, hidden: Sequence[int], dropout: float, boxes_from_map: bool
    ) -> None:
        super().__init__()
        self.dropout, self.boxes_from_map = dropout, boxes_from_map
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(convs))
        widths = [channels * size**2, *hidden]
        self.hidden = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.widths = widths[-1], widths[0 if boxes_from_map else -1]

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        for conv in self.convs:
            maps = conv(maps).relu()
        flat = hidden = maps.permute(0, 2, 3, 1).flatten(1)  # the order that it has in memory
        for layer in self.hidden:
            hidden = dropout(layer(hidden).relu(), self.dropout, self.training)
        return hidden, flat if self.boxes_from_map else hidden


class GroupNormTower(ConvFCTower):
    """Convolutions with GroupNorm (Wu and He, 2018) before the head's `hidden` layers, of which one is usual here.

    Args:
        depth: Number of 3x3 convolutions.
    """

    def __init__(self, channels: int, depth: Count = 4, **arguments: Any) -> None:
        super().__init__(channels, **arguments)
        self.blocks = nn.Sequential()
        for _ in range(depth):
            self.blocks += nn.Sequential(
                nn.Conv2d(channels, channels, 3, padding=1, bias=False), _norm(channels), nn.ReLU()
            )

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(self.blocks(maps))


class DoubleTower(ConvFCTower):
    """The head's `hidden` layers for the class, and residual blocks for the box (Wu et al., 2020).

    Args:
        depth: Number of bottleneck blocks, which have four times the pyramid's width.
    """

    def __init__(self, channels: int, depth: Count = 5, **arguments: Any) -> None:
        super().__init__(channels, **arguments)
        if self.boxes_from_map:
            raise UserError("model.head.regressor: ridge would leave the box layers of DoubleTower untrained")
        width = Bottleneck.expansion * channels
        widen = nn.Sequential(nn.Conv2d(channels, width, 1, bias=False), _norm(width))
        self.blocks = nn.Sequential(Bottleneck(channels, channels, downsample=widen, norm_layer=_norm))
        self.blocks.extend(Bottleneck(width, channels, norm_layer=_norm) for _ in range(depth - 1))
        self.widths = self.widths[0], width

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(maps)[0], self.blocks(maps).mean((2, 3))


def _norm(channels: int) -> nn.GroupNorm:
    """Unlike batch norm, it lets neither padding nor other RoIs change an RoI's result."""
    return nn.GroupNorm(math.gcd(32, channels, channels // 4), channels)  # 32 groups, unless they would be tiny
