"""Greedy non-maximum suppression. A box goes if its IoU with a kept one exceeds the threshold; ties go to the first."""

import math

import torch
from torch import Tensor

from detlight.ops.arguments import check_positive, checked, kernel, scored_boxes


@kernel("nms(Tensor boxes, Tensor scores, Tensor? groups, float iou_threshold) -> Tensor")
def _nms(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@kernel(
    "padded_nms(Tensor boxes, Tensor scores, Tensor? groups, SymInt top_k, float iou_threshold, float score_threshold)"
    " -> Tensor"
)
def _padded_nms(boxes: Tensor, scores: Tensor, groups: Tensor | None, top_k: int, *_: float) -> Tensor:
    return boxes.new_empty(boxes.shape[0], top_k, dtype=torch.int64)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Indices of the kept ones among `boxes` [N, 4], best first. A drop-in for `torchvision.ops.nms`."""
    return _nms(*scored_boxes(boxes, scores, "N"), None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` among boxes with equal `idxs`. A drop-in for `torchvision.ops.batched_nms`."""
    if boxes.numel() == 0:  # of any shape, such as that of torch.tensor([])
        return boxes.new_empty(0, dtype=torch.int64)
    boxes, scores = scored_boxes(boxes, scores, "N")
    return _nms(boxes, scores, _group_ids("idxs", idxs, scores.shape, boxes), iou_threshold)


def padded_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    top_k: int,
    *,
    groups: Tensor | None = None,
    score_threshold: float = -math.inf,
) -> Tensor:
    """NMS in each of S segments, such as images or classes: indices [S, top_k], best first, padded with -1.

    `boxes` is [S, N, 4] and `scores` [S, N], in any order. Only scores above `score_threshold` take part, so -inf
    marks padding. Boxes of different `groups`, [S, N] or [N], never suppress each other.
    """
    boxes, scores = scored_boxes(boxes, scores, "SN")
    check_positive("top_k", top_k, or_zero=True)
    if groups is not None:
        groups = _group_ids("groups", groups, scores.shape[1:] if groups.ndim == 1 else scores.shape, boxes)
    return _padded_nms(boxes, scores, groups, top_k, iou_threshold, score_threshold)


def _group_ids(name: str, ids: Tensor, shape: tuple[int, ...], boxes: Tensor) -> Tensor:
    """Integers that are equal where `ids` are."""
    if not ids.is_floating_point():
        return checked(name, ids, shape, boxes, torch.int64)
    ids = checked(name, ids, shape, boxes, torch.float64)
    return ids.view(torch.int64).where(ids != 0, 0)  # the two zeros are equal, but their bits are not
