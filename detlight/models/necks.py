"""Necks: from the backbone's maps, each with its own width, to a pyramid of one width."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise

import torch
from timm.layers import LayerNorm2d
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
        # CUDA's autocast would upsample in float32. torch.export cannot save a block that turns it off needlessly.
        with torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled("cuda") else nullcontext():
            for fine in reversed(range(len(merged) - 1)):
                merged[fine] += interpolate(merged[fine + 1], size=merged[fine].shape[-2:])
        return [output(level) for output, level in zip(self.output, merged, strict=True)]


class PathAggregationNeck(FeaturePyramid):
    """A feature pyramid, and then a path back from the fine levels to the coarse ones (Liu et al., 2018)."""

    def __init__(self, channels: Sequence[int], strides: Sequence[int], width: int) -> None:
        super().__init__(channels, strides, width)
        self.down = nn.ModuleList(nn.Conv2d(width, width, 3, coarse // fine, 1) for fine, coarse in pairwise(strides))
        self.fuse = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in self.down)
        _initialize(nn.ModuleList([self.down, self.fuse]))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        maps = super().forward(maps)
        for fine, (down, fuse) in enumerate(zip(self.down, self.fuse, strict=True)):
            maps[fine + 1] = fuse(maps[fine + 1] + down(maps[fine]))
        return maps


class SimpleFeaturePyramid(Neck):
    """ViTDet's neck (Li et al., 2022): each level is the backbone's last map, upsampled or pooled to its stride."""

    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], width: int, output_strides: Sequence[int]
    ) -> None:
        super().__init__(output_strides, width)
        self.levels = nn.ModuleList(self._level(channels[-1], strides[-1], wanted) for wanted in output_strides)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [level(maps[-1]) for level in self.levels]

    def _level(self, channels: int, stride: int, wanted: int) -> nn.Sequential:
        layers: list[nn.Module] = [nn.MaxPool2d(wanted // stride, ceil_mode=True)] if wanted > stride else []
        while stride > wanted:
            layers += [LayerNorm2d(channels), nn.GELU()] if layers else []
            layers.append(nn.ConvTranspose2d(channels, channels // 2, 2, stride=2))
            channels, stride = channels // 2, stride // 2
        layers += [nn.Conv2d(channels, self.channels, 1, bias=False), LayerNorm2d(self.channels)]
        layers += [nn.Conv2d(self.channels, self.channels, 3, padding=1, bias=False), LayerNorm2d(self.channels)]
        return nn.Sequential(*layers)


def _initialize(layers: nn.Module) -> None:
    for name, parameter in layers.named_parameters():
        nn.init.kaiming_uniform_(parameter, a=1) if name.endswith("weight") else nn.init.zeros_(parameter)
