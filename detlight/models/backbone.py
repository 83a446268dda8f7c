"""Images to feature maps: a timm model, with or without a neck."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from detlight.config.bounds import Count
from detlight.config.build import build
from detlight.config.classes import Choice
from detlight.errors import UserError
from detlight.models.necks import FeaturePyramid, Neck
from detlight.models.norms import freeze_norms
from detlight.models.pretrained import create_model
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

        self.body = _create_body(name, pretrained, strides, options)
        reductions = self.body.feature_info.reduction()
        outputs = _trace(self.body, name)
        frozen = [output for output, stride in zip(outputs, reductions, strict=True) if stride <= self.frozen_stride]
        trained = parameters_behind(outputs) - parameters_behind(frozen)
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in trained)
        if self.frozen_norm:
            freeze_norms(self.body)

        self.picks = [reductions.index(stride) for stride in strides]
        widths = [outputs[pick].shape[1] for pick in self.picks]
        self.neck: Neck | None = None
        self.channels, self.strides = widths[0], tuple(strides)
        if fpn_channels is not None:
            context = {"channels": widths, "strides": strides, "width": fpn_channels, "output_strides": strides}
            self.neck = build(Neck, neck or FeaturePyramid, "model.backbone.neck", **context)
            self.channels, self.strides = self.neck.channels, tuple(self.neck.strides)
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
        maps = self.body(images)
        maps = [maps[pick] for pick in self.picks]
        return maps if self.neck is None else self.neck(maps)


def _create_body(name: str, pretrained: bool | str, strides: tuple[int, ...], options: Mapping[str, Any]) -> Any:
    """The model up to the coarsest stride in use."""
    with torch.device("meta"):
        outline = create_model(name, False, features_only=True, **options)
    available = [stage["reduction"] for stage in outline.feature_info.info]
    if not set(strides) <= set(available):
        raise UserError(f"model.backbone.strides: {name} has maps at strides {available}")
    stages = tuple(range(available.index(strides[-1]) + 1))
    return create_model(name, pretrained, features_only=True, out_indices=stages, **options)


def _trace(body: Any, name: str) -> list[Tensor]:
    refusal = UserError(f"model.backbone.name: {name} does not give [C, H, W] feature maps for images of any size")
    try:
        outputs = probe(body, body)
    except (AssertionError, RuntimeError) as error:
        raise refusal from error
    for output, stride in zip(outputs, body.feature_info.reduction(), strict=True):
        if output.shape[2:] != tuple(side // stride for side in PROBE_SHAPE):
            raise refusal
    return outputs
