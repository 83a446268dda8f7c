"""Soft-NMS (Bodla et al., 2017): the best box lowers the scores of those that it overlaps, instead of removing them."""

import torch
from torch import Tensor

from detlight.errors import UserError
from detlight.ops.arguments import check_positive, kernel, scored_boxes

METHODS = ("hard", "linear", "gaussian")  # in the order of `Decay` in csrc/soft_nms.h


@kernel(
    "soft_nms(Tensor boxes, Tensor scores, SymInt top_k, int method, float sigma, float iou_threshold,"
    " float score_threshold) -> (Tensor, Tensor)"
)
def _soft_nms(boxes: Tensor, scores: Tensor, top_k: int, *_: float) -> tuple[Tensor, Tensor]:
    return boxes.new_empty(boxes.shape[0], top_k, dtype=torch.int64), boxes.new_empty(boxes.shape[0], top_k)


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    score_threshold: float = 0.001,
) -> tuple[Tensor, Tensor]:
    """Indices of the kept ones among `boxes` [N, 4] and their decayed scores, best first.

    At an IoU of u, "gaussian" multiplies a score by exp(-u² / sigma). If u > `iou_threshold`, "linear" multiplies it
    by 1 - u and "hard" removes the box. A box stays only while its score is above `score_threshold`.
    """
    boxes, scores = scored_boxes(boxes, scores, "N")
    settings = {"sigma": sigma, "iou_threshold": iou_threshold, "score_threshold": score_threshold}
    keep, decayed = padded_soft_nms(boxes[None], scores[None], len(boxes), method=method, **settings)
    return keep[keep >= 0], decayed[keep >= 0]


def padded_soft_nms(
    boxes: Tensor,
    scores: Tensor,
    top_k: int,
    *,
    method: str = "gaussian",
    sigma: float = 0.5,
    iou_threshold: float = 0.3,
    score_threshold: float = 0.001,
) -> tuple[Tensor, Tensor]:
    """`soft_nms` in each segment of `boxes` [S, N, 4]: indices and scores, [S, top_k], padded with -1 and 0."""
    if method not in METHODS:
        raise UserError(f"the soft-NMS method must be one of {', '.join(METHODS)}, not {method!r}")
    check_positive("sigma", sigma)
    check_positive("iou_threshold", iou_threshold, or_zero=True)
    check_positive("top_k", top_k, or_zero=True)
    boxes, scores = scored_boxes(boxes, scores, "SN")
    return _soft_nms(boxes, scores, top_k, METHODS.index(method), sigma, iou_threshold, score_threshold)
