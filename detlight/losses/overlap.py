"""Losses on the overlap of the decoded box with its target."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from detlight.geometry import EPSILON, box_centers, box_sizes, enclosing_boxes, paired_giou, paired_iou
from detlight.losses.base import BoxLoss, BoxMatch


class _OverlapLoss(BoxLoss):
    defaults_under: ClassVar = {"model.rpn": {"weight": 1.0}}  # as the GIoU authors have it

    def __init__(self, weight: float = 10.0) -> None:
        super().__init__(weight)


class IoULoss(_OverlapLoss):
    """1 - IoU; has no gradient without overlap."""

    def forward(self, match: BoxMatch) -> Tensor:
        return self.weight * (1 - paired_iou(match.boxes, match.target_boxes))


class LogIoULoss(_OverlapLoss):
    """-ln IoU (Yu et al., 2016), which is mmdetection's IoU loss; has no gradient without overlap."""

    def forward(self, match: BoxMatch) -> Tensor:
        return -self.weight * paired_iou(match.boxes, match.target_boxes).clamp(min=1e-6).log()


class GIoULoss(_OverlapLoss):
    """1 - GIoU (Rezatofighi et al., 2019); has a gradient even without overlap."""

    def forward(self, match: BoxMatch) -> Tensor:
        return self.weight * (1 - paired_giou(match.boxes, match.target_boxes))


class DIoULoss(_OverlapLoss):
    """1 - IoU, plus the squared distance of the centres over the enclosing diagonal's (Zheng et al., 2020)."""

    def forward(self, match: BoxMatch) -> Tensor:
        return self.weight * (1 - paired_iou(match.boxes, match.target_boxes) + _center_distance(match))


class CIoULoss(_OverlapLoss):
    """DIoU plus a term for the aspect ratio (Zheng et al., 2020), whose factor is a constant to the gradient."""

    def forward(self, match: BoxMatch) -> Tensor:
        missing = 1 - paired_iou(match.boxes, match.target_boxes)
        aspect = (2 / math.pi * (_diagonal_angle(match.boxes) - _diagonal_angle(match.target_boxes))).square()
        return self.weight * (missing + _center_distance(match) + self.aspect_factor(missing, aspect) * aspect)

    def aspect_factor(self, missing: Tensor, aspect: Tensor) -> Tensor:
        return (aspect / (missing + aspect + EPSILON)).detach()


def _center_distance(match: BoxMatch) -> Tensor:
    offset = box_centers(match.boxes) - box_centers(match.target_boxes)
    diagonal = box_sizes(enclosing_boxes(match.boxes, match.target_boxes))
    return offset.square().sum(-1) / (diagonal.square().sum(-1) + EPSILON)


def _diagonal_angle(boxes: Tensor) -> Tensor:
    return torch.atan2(*box_sizes(boxes).clamp(min=EPSILON).unbind(-1))
