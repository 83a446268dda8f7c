"""Matches anchors or proposals to targets without building the matrix of their overlaps."""

from typing import NamedTuple

import torch
from torch import Tensor

from detlight.ops.arguments import box_type, check_boxes, checked, constant, kernel


class BoxOverlaps(NamedTuple):
    """One value for each image and box, [B, N]."""

    iou: Tensor  # with the best positive target; 0 if there is none
    index: Tensor  # type: ignore[assignment]  # of that target, the first on ties; 0 if there is none
    is_best: Tensor  # the box overlaps some positive target, and no other box overlaps that target more
    ignored_cover: Tensor  # the largest share of the box that lies inside one ignored target


@kernel(
    "match_boxes(Tensor boxes, Tensor targets, Tensor positive, Tensor ignored) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _match_boxes(boxes: Tensor, targets: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    types = (boxes.dtype, torch.int64, torch.bool, boxes.dtype)
    return tuple(boxes.new_empty(targets.shape[0], boxes.shape[-2], dtype=dtype) for dtype in types)


def match_boxes(boxes: Tensor, targets: Tensor, positive: Tensor, ignored: Tensor) -> BoxOverlaps:
    """Compare `boxes`, [B, N, 4] or a shared [N, 4], with the `targets` [B, G, 4] that the masks [B, G] select."""
    check_boxes("boxes", boxes, "N" if boxes.ndim == 2 else "BN")
    check_boxes("targets", targets, "BG")
    targets = constant(targets, box_type(boxes, targets))
    images = () if boxes.ndim == 2 else targets.shape[:1]
    return BoxOverlaps(
        *_match_boxes(
            checked("boxes", boxes, (*images, *boxes.shape[-2:]), targets),
            targets,
            checked("positive", positive, targets.shape[:2], targets, torch.bool),
            checked("ignored", ignored, targets.shape[:2], targets, torch.bool),
        )
    )
