"""Towers: the box head's layers between an RoI's map and the output layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import dropout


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
