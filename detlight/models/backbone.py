"""Images to feature maps: a timm model, with or without a feature pyramid."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from detlight.errors import UserError
from detlight.models.layers import Conv2d, freeze_norms, use_fast_convolutions
from detlight.models.pretrained import create_model
from detlight.models.settings import BackboneSettings
from detlight.models.tracing import PROBE_SHAPE, Wiring


class FeaturePyramid(nn.Module):
    """Adds each coarse map to the next finer one, so that all levels are equally deep (Lin et al., 2017)."""

    def __init__(self, input_channels: list[int], channels: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(Conv2d(inputs, channels, 1) for inputs in input_channels)
        self.output = nn.ModuleList(Conv2d(channels, channels, 3, padding=1) for _ in input_channels)
        for name, parameter in self.named_parameters():
            nn.init.kaiming_uniform_(parameter, a=1) if name.endswith("weight") else nn.init.zeros_(parameter)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        merged = [lateral(level) for lateral, level in zip(self.lateral, maps, strict=True)]
        for fine in reversed(range(len(merged) - 1)):
            merged[fine] += interpolate(merged[fine + 1], size=merged[fine].shape[-2:])
        return [output(level) for output, level in zip(self.output, merged, strict=True)]


class Backbone(nn.Module):
    """[B, 3, H, W] normalised images -> a [B, channels, H / stride, W / stride] map for each of `strides`."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: BackboneSettings) -> None:
        super().__init__()
        # Random layers must be trained, and batch norm has no statistics to freeze.
        pretrained = bool(settings.pretrained)
        frozen_stride = 4 * pretrained if settings.frozen_stride is None else settings.frozen_stride
        frozen_norm = pretrained if settings.frozen_norm is None else settings.frozen_norm
        self.settings = replace(settings, frozen_stride=frozen_stride, frozen_norm=frozen_norm)
        self.strides = tuple(settings.strides)

        self.body: Any = _create_body(settings)
        wiring = _trace(self.body, settings.name)
        reductions = self.body.feature_info.reduction()
        self.picks = [reductions.index(stride) for stride in self.strides]
        frozen = [output for output, stride in zip(wiring.outputs, reductions, strict=True) if stride <= frozen_stride]
        trained = wiring.parameters_behind(wiring.outputs) - wiring.parameters_behind(frozen)
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in trained)
        use_fast_convolutions(self.body)
        if frozen_norm:
            freeze_norms(self.body, wiring.norm_after)

        widths = [wiring.outputs[pick].shape[1] for pick in self.picks]
        self.fpn = FeaturePyramid(widths, settings.fpn_channels) if settings.fpn_channels else nn.Identity()
        self.channels = settings.fpn_channels or widths[0]
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.body.pretrained_cfg[name]).view(3, 1, 1))

    def normalize(self, images: Tensor, sizes: Tensor) -> Tensor:
        """Standardise as in pre-training, and set the padding to zero."""
        white = 255 if images.dtype == torch.uint8 else 1
        rows = torch.arange(images.shape[2], device=images.device) < sizes[:, 0, None]
        columns = torch.arange(images.shape[3], device=images.device) < sizes[:, 1, None]
        inside = rows[:, None, :, None] & columns[:, None, None, :]
        images = (images - white * self.mean).div_(white * self.std).mul_(inside)
        return images.contiguous(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.body(images)
        return self.fpn([maps[pick] for pick in self.picks])


def _create_body(settings: BackboneSettings) -> Any:
    """The model up to the coarsest stride in use."""
    with torch.device("meta"):
        outline: Any = create_model(replace(settings, pretrained=False), features_only=True)
    available = [stage["reduction"] for stage in outline.feature_info.info]
    if not set(settings.strides) <= set(available):
        raise UserError(f"model.backbone.strides: {settings.name} has maps at strides {available}")
    stages = tuple(range(available.index(settings.strides[-1]) + 1))
    return create_model(settings, features_only=True, out_indices=stages)


def _trace(body: Any, name: str) -> Wiring:
    refusal = UserError(f"model.backbone.name: {name} does not give [C, H, W] feature maps for images of any size")
    try:
        wiring = Wiring(body)
    except (AssertionError, RuntimeError) as error:
        raise refusal from error
    for output, stride in zip(wiring.outputs, body.feature_info.reduction(), strict=True):
        if output.shape[2:] != tuple(side // stride for side in PROBE_SHAPE):
            raise refusal
    return wiring
