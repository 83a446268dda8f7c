"""How a region becomes a feature map: pooled from the shared maps, or cropped and sent through the backbone."""

import math

import torch
from torch import Tensor

from detlight.geometry import box_areas, box_centers, box_sizes, boxes_around
from detlight.models.backbone import Backbone
from detlight.models.rpn import Regions
from detlight.models.settings import HeadSettings
from detlight.ops import pyramid_roi_align, pyramid_roi_pool

CROP_PIXELS_AT_ONCE = 2**21  # bounds R-CNN's memory at test time


def pool_regions(features: list[Tensor], strides: tuple[int, ...], regions: Regions, head: HeadSettings) -> Tensor:
    """[B * P, C, size, size], each from the level that suits its size (Lin et al., 2017)."""
    octave = torch.log2(box_areas(regions.boxes).sqrt() * (16 / head.canonical_side)) + 1e-6
    levels = torch.zeros_like(regions.valid, dtype=torch.int64)
    for stride in strides[1:]:
        levels = levels + (octave >= math.log2(stride))
    rois, levels = _numbered(regions.boxes), levels.where(regions.valid, -1).flatten()
    scales = [1 / stride for stride in strides]
    if head.features == "pool":
        return pyramid_roi_pool(features, rois, levels, scales, head.size)
    return pyramid_roi_align(features, rois, levels, scales, head.size, head.sampling_ratio, head.aligned)


def warp_regions(images: Tensor, backbone: Backbone, regions: Regions, head: HeadSettings) -> Tensor:
    """[B * P, C, size, size], from crops of the normalised images, in which zero is the mean colour."""
    side = head.size * backbone.strides[0]
    rois = _numbered(boxes_around(box_centers(regions.boxes), box_sizes(regions.boxes) / (1 - 2 * head.context)))
    levels = regions.valid.flatten().long() - 1
    step = max(1, CROP_PIXELS_AT_ONCE // side**2)
    chunks = zip(rois.split(step), levels.split(step), strict=True)
    return torch.cat([backbone(pyramid_roi_align([images], *chunk, [1.0], side, 1, True))[0] for chunk in chunks])


def _numbered(boxes: Tensor) -> Tensor:
    """[B, P, 4] -> [B * P, 5], with the image's number first."""
    images = torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    return torch.cat([images[:, None, None].expand(-1, boxes.shape[1], 1), boxes], dim=-1).flatten(0, 1)
