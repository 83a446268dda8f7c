"""Necks: from the backbone's maps, each with its own width, to a pyramid of one width."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import interpolate


class Neck(nn.Module, ABC):
    """Gets a map for each of `channels` and `strides`, finest first. `width` is `model.backbone.fpn_channels`."""

    context = ("channels", "strides", "width", "output_strides")

    def __init__(self, strides: Sequence[int], width: int) -> None:
        super().__init__()
        self.strides, self.channels = tuple(strides), width

    @abstractmethod
    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """A [B, self.channels, H / stride, W / stride] map for each of `self.strides`."""


class FeaturePyramid(Neck):
    """Adds each coarse map to the next finer one, so that all levels are equally deep (Lin et al., 2017)."""

    def __init__(self, channels: Sequence[int], strides: Sequence[int], width: int) -> None:
        super().__init__(strides, width)
        self.lateral = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in channels)
        self.output = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels)
        _initialize(self)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        merged = [lateral(level) for lateral, level in zip(self.lateral, maps, strict=True)]
        for fine in reversed(range(len(merged) - 1)):
            merged[fine] += interpolate(merged[fine + 1], size=merged[fine].shape[-2:])
        return [output(level) for output, level in zip(self.output, merged, strict=True)]


def _initialize(layers: nn.Module) -> None:
    for name, parameter in layers.named_parameters():
        nn.init.kaiming_uniform_(parameter, a=1) if name.endswith("weight") else nn.init.zeros_(parameter)
