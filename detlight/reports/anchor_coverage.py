"""How well a config's anchors fit a data set's boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from detlight.annotations import Annotations
from detlight.data.images import resized_size
from detlight.data.settings import ImageSize
from detlight.geometry import box_centers, paired_iou
from detlight.models.anchors import Anchors
from detlight.structures import SIZE_MULTIPLE


def anchor_coverage(
    annotations: Annotations, size: ImageSize, strides: Sequence[int], rpn: Mapping[str, Any]
) -> dict[str, float]:
    """How many boxes have a positive anchor, only a weak one, or none that is not background. `rpn` is resolved."""
    best = best_overlaps(annotations, size, strides, Anchors(rpn["anchor_sizes"], rpn["aspect_ratios"]))
    matched, unmatched = int((best >= rpn["positive_iou"]).sum()), int((best < rpn["negative_iou"]).sum())
    return {
        "positive_iou": rpn["positive_iou"],
        "negative_iou": rpn["negative_iou"],
        "matched": matched,
        "weakly_matched": len(best) - matched - unmatched,
        "unmatched": unmatched,
    }


def best_overlaps(annotations: Annotations, size: ImageSize, strides: Sequence[int], anchors: Anchors) -> np.ndarray:
    """The highest IoU of any anchor with each box that training would match, at the test-time size."""
    annotations = annotations.keep_objects(
        ~(annotations.crowd | annotations.difficult) & annotations.sizes[annotations.image_indices].all(axis=1)
    )
    sizes = annotations.sizes.clip(1)
    resized = np.array(
        [resized_size(height, width, size.short_side, size.long_side) for height, width in sizes.tolist()]
    )
    before, after = (torch.tensor(sides[annotations.image_indices, ::-1].copy()) for sides in (sizes, resized))
    boxes = torch.tensor(annotations.boxes).clamp(min=0).minimum(before.repeat(1, 2)) * (after / before).repeat(1, 2)
    padded = (after / SIZE_MULTIPLE).ceil() * SIZE_MULTIPLE
    best = torch.zeros(len(boxes), dtype=boxes.dtype)
    for level, shapes in enumerate(anchors.shapes):
        stride = strides[level] if level < len(strides) else strides[-1] << (level + 1 - len(strides))
        cells = (padded / stride).ceil()
        step = padded // cells
        # Overlap falls with distance along each axis, so only the nearest cell can be the best.
        nearest = (box_centers(boxes) / step).round().minimum(cells - 1) * step
        for shape in shapes:
            best = best.maximum(paired_iou(boxes, nearest.repeat(1, 2) + shape))
    return best.numpy()
