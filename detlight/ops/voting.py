"""Variance voting (He et al., 2019): a kept box moves towards neighbours that are close and sure of themselves."""

import torch
from torch import Tensor

from detlight.errors import UserError
from detlight.ops.arguments import box_type, check_boxes, check_indices, check_positive, checked, constant, kernel


@kernel("variance_voting(Tensor boxes, Tensor variances, Tensor valid, Tensor keep, float sigma_t) -> Tensor")
def _variance_voting(boxes: Tensor, variances: Tensor, valid: Tensor, keep: Tensor, sigma_t: float) -> Tensor:
    return boxes.new_empty(*keep.shape, 4)


def variance_voting(boxes: Tensor, variances: Tensor, keep: Tensor, *, sigma_t: float = 0.01) -> Tensor:
    """`boxes[keep]`, refined. `boxes` and `variances` are [N, 4], in pixels and squared pixels.

    Each coordinate becomes the mean over all boxes that overlap the kept one, itself included, weighted by
    exp(-(1 - IoU)² / sigma_t) / variance.
    """
    check_boxes("boxes", boxes, "N")
    variances = checked("variances", variances, boxes.shape, boxes, variances.dtype)
    check_indices("keep", keep, 0, len(boxes))
    everyone = boxes.new_ones(1, len(boxes), dtype=torch.bool)
    return padded_variance_voting(boxes[None], variances[None], everyone, keep[None], sigma_t=sigma_t)[0]


def padded_variance_voting(
    boxes: Tensor, variances: Tensor, valid: Tensor, keep: Tensor, *, sigma_t: float = 0.01
) -> Tensor:
    """`variance_voting` in each segment of `boxes` [S, N, 4], among those that are `valid` [S, N].

    `keep` is [S, K] and the result [S, K, 4], with zeros where `keep` is -1.
    """
    check_boxes("boxes", boxes, "SN")
    check_positive("sigma_t", sigma_t)
    if keep.dtype == torch.bool or keep.is_floating_point():
        raise UserError(f"keep must hold indices, not {keep.dtype}")
    boxes = constant(boxes, box_type(boxes, variances))
    return _variance_voting(
        boxes,
        checked("variances", variances, boxes.shape, boxes),
        checked("valid", valid, boxes.shape[:2], boxes, torch.bool),
        checked("keep", keep, (boxes.shape[0], keep.shape[-1]), boxes, torch.int64),
        sigma_t,
    )
