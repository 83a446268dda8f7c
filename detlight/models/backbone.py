"""Images to feature maps: a timm model, with or without a neck."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from detlight.config.bounds import Count
from detlight.config.build import build
from detlight.config.classes import Choice
from detlight.errors import UserError
from detlight.models.necks import FeaturePyramid, Neck, SimpleFeaturePyramid
from detlight.models.norms import freeze_norms
from detlight.models.pretrained import create_body, is_flat
from detlight.models.tracing import PROBE_SHAPE, parameters_behind, probe


class Backbone(nn.Module):
    """A timm model, and the neck on top of it.

    Args:
        name: A timm model, such as resnet50.tv_in1k.
        pretrained: True for timm's weights, false for random ones, or the path of a weights file.
        strides: The feature maps to use, finest first.
        fpn_channels: Width of the neck; null for no neck, with a single stride.
        frozen_stride: Layers up to the feature map of this stride are not trained; 0 trains all.
            Null means 4 when pretrained and 0 otherwise.
        frozen_norm: Whether batch norm keeps its statistics and scale. Null means when pretrained.
        options: Further arguments of the timm model, such as drop_path_rate.
        neck: Null means FeaturePyramid, or SimpleFeaturePyramid for a plain vision transformer.
    """

    keeps_arguments = True
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str = "resnet50.tv_in1k",
        pretrained: bool | str = True,
        strides: tuple[int, ...] = (4, 8, 16, 32),
        fpn_channels: Count | None = 256,
        frozen_stride: int | None = None,
        frozen_norm: bool | None = None,
        options: Mapping[str, Any] = {},
        neck: Choice[Neck] | None = None,
    ) -> None:
        super().__init__()
        if not strides or list(strides) != sorted(set(strides)):
            raise UserError(f"model.backbone.strides must rise, as in [4, 8, 16, 32], not {list(strides)}")
        if fpn_channels is None and (len(strides) > 1 or neck is not None):
            raise UserError("model.backbone.fpn_channels: null needs a single stride, such as [16], and no neck")
        self.name, self.pretrained = name, pretrained
        # Random layers must be trained, and batch norm has no statistics to freeze.
        self.frozen_stride = 4 * bool(pretrained) if frozen_stride is None else frozen_stride
        self.frozen_norm = bool(pretrained) if frozen_norm is None else frozen_norm

        self.body = create_body(name, pretrained, strides, options)
        self.flat, self.channels_last = is_flat(self.body), getattr(self.body, "output_fmt", None) == "NHWC"
        reductions = self.body.feature_info.reduction()
        self.patch = self.token_stride = reductions[0]
        if self.flat:  # patches of 14 pixels get stride 16, by shrinking the image
            self.token_stride = reductions[0] = 2 ** round(math.log2(self.patch))
        outputs = self._trace(reductions)
        frozen = [output for output, stride in zip(outputs, reductions, strict=True) if stride <= self.frozen_stride]
        trained = parameters_behind(outputs) - parameters_behind(frozen)
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in trained)
        if self.frozen_norm:
            freeze_norms(self.body)

        self.picks = [0] if self.flat else [reductions.index(stride) for stride in strides]
        widths, picked = [outputs[pick].shape[1] for pick in self.picks], tuple(reductions[pick] for pick in self.picks)
        self.neck: Neck | None = None
        self.channels, self.strides = widths[0], picked
        if fpn_channels is not None:
            neck = neck or (SimpleFeaturePyramid if self.flat else FeaturePyramid)
            context = {"channels": widths, "strides": picked, "width": fpn_channels, "output_strides": strides}
            self.neck = build(Neck, neck, "model.backbone.neck", **context)
            self.channels, self.strides = self.neck.channels, tuple(self.neck.strides)
        if not set(strides) <= set(self.strides) or any(stride & (stride - 1) for stride in strides):
            raise UserError(f"model.backbone.strides: {name} with this neck cannot give the strides {list(strides)}")
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(self.body.pretrained_cfg[statistic]).view(3, 1, 1))

    def normalize(self, images: Tensor, sizes: Tensor) -> Tensor:
        """Standardise as in pre-training, and set the padding to zero."""
        white = 255 if images.dtype == torch.uint8 else 1
        rows = torch.arange(images.shape[2], device=images.device) < sizes[:, 0, None]
        columns = torch.arange(images.shape[3], device=images.device) < sizes[:, 1, None]
        inside = rows[:, None, :, None] & columns[:, None, None, :]
        images = (images - white * self.mean).div_(white * self.std).mul_(inside)
        return images.contiguous(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, 3, H, W] normalised images -> a [B, self.channels, H / stride, W / stride] map for each stride."""
        maps = self.body_maps(images)
        return maps if self.neck is None else self.neck(maps)

    def body_maps(self, images: Tensor) -> list[Tensor]:
        """What the neck takes."""
        maps = self._all_maps(images)
        return [maps[pick] for pick in self.picks]

    def _all_maps(self, images: Tensor) -> list[Tensor]:
        if self.patch != self.token_stride:
            size = [side // self.token_stride * self.patch for side in images.shape[2:]]
            images = interpolate(images, size, mode="bilinear")
        maps = self.body(images)
        if not (self.flat or self.channels_last):
            return maps
        # A transformer's tokens reach values in the hundreds before its final norm.
        tokens = maps if self.channels_last else [level.permute(0, 2, 3, 1) for level in maps]
        return [layer_norm(level, level.shape[-1:]).permute(0, 3, 1, 2) for level in tokens]

    def _trace(self, strides: list[int]) -> list[Tensor]:
        refusal = UserError(f"model.backbone.name: {self.name} does not give feature maps for images of any size")
        try:
            outputs = probe(self.body, self._all_maps)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise refusal from error
        for output, stride in zip(outputs, strides, strict=True):
            if output.shape[2:] != tuple(side // stride for side in PROBE_SHAPE):
                raise refusal
        return outputs
