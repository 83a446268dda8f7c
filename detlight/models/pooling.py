"""How an RoI becomes a feature map: pooled from the shared maps, or cropped and sent through the backbone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from detlight.geometry import box_areas, box_centers, box_sizes, boxes_around
from detlight.ops import pyramid_roi_align, pyramid_roi_pool
from detlight.structures import RoIs

CROP_PIXELS_AT_ONCE = 2**21  # bounds R-CNN's memory at test time


@dataclass
class Pooler:
    """Reads each RoI from the level that suits its size (Lin et al., 2017), by RoIAlign or by RoIPool's maximum."""

    strides: Sequence[int]
    size: int = 7
    sampling_ratio: int = 2
    aligned: bool = True
    canonical_side: float = 224.0
    maximum: bool = False

    def __call__(self, features: list[Tensor], rois: RoIs) -> Tensor:
        """[B * P, C, size, size], which is zero for padding."""
        octave = torch.log2(box_areas(rois.boxes).sqrt() * (16 / self.canonical_side)) + 1e-6
        levels = torch.zeros_like(rois.valid, dtype=torch.int64)
        for stride in self.strides[1:]:
            levels = levels + (octave >= math.log2(stride))
        boxes, levels = _numbered(rois.boxes), levels.where(rois.valid, -1).flatten()
        scales = [1 / stride for stride in self.strides]
        if self.maximum:
            return pyramid_roi_pool(features, boxes, levels, scales, self.size)
        return pyramid_roi_align(features, boxes, levels, scales, self.size, self.sampling_ratio, self.aligned)


@dataclass
class Warper:
    """R-CNN's crops of the normalised images, in which zero is the mean colour. Each goes through the backbone."""

    backbone: Callable[[Tensor], list[Tensor]]
    stride: int
    size: int
    context: float

    def __call__(self, features: list[Tensor], rois: RoIs) -> Tensor:
        side = self.size * self.stride
        boxes = _numbered(boxes_around(box_centers(rois.boxes), box_sizes(rois.boxes) / (1 - 2 * self.context)))
        levels = rois.valid.flatten().long() - 1
        step = max(1, CROP_PIXELS_AT_ONCE // side**2)
        chunks = zip(boxes.split(step), levels.split(step), strict=True)
        crops = (pyramid_roi_align(features, *chunk, [1.0], side, 1, True) for chunk in chunks)
        return torch.cat([self.backbone(each)[0] for each in crops])


def _numbered(boxes: Tensor) -> Tensor:
    """[B, P, 4] -> [B * P, 5], with the image's number first."""
    images = torch.arange(boxes.shape[0], dtype=boxes.dtype, device=boxes.device)
    return torch.cat([images[:, None, None].expand(-1, boxes.shape[1], 1), boxes], dim=-1).flatten(0, 1)
