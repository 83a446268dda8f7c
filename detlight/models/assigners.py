"""Assigners: which anchors or proposals are positive, which are negative, and which object each belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detlight.ops import match_boxes
from detlight.structures import Batch


class Assignment(NamedTuple):
    """[B, N] each. A box that is neither positive nor negative takes no part in the loss."""

    index: Tensor  # type: ignore[assignment]  # of the box's object, among the batch's G
    iou: Tensor  # with that object
    positive: Tensor
    negative: Tensor


class Assigner(nn.Module, ABC):
    context = ("positive_iou", "negative_iou", "background_floor", "keeps_best", "per_cell")

    @abstractmethod
    def forward(self, boxes: Tensor, valid: Tensor, levels: Sequence[int], batch: Batch) -> Assignment:
        """Label [B, N, 4] boxes. `levels` counts those of each pyramid level; the head's are all one level.

        The caller drops the boxes that are not `valid`, and a box that is positive is never also negative.
        """


class IoUAssigner(Assigner):
    """The fixed IoU thresholds of the RPN or the head. In the RPN, each object's best anchor is positive too."""

    def __init__(
        self, positive_iou: float, negative_iou: float, background_floor: float = 0.0, keeps_best: bool = False
    ) -> None:
        super().__init__()
        self.positive_iou, self.negative_iou = positive_iou, negative_iou
        self.background_floor, self.keeps_best = background_floor, keeps_best

    def forward(self, boxes: Tensor, valid: Tensor, levels: Sequence[int], batch: Batch) -> Assignment:
        # An empty box is no object's best one.
        iou, index, is_best, cover = match_boxes(boxes * valid[..., None], batch.boxes, batch.objects, batch.ignored)
        positive = iou >= self.positive_iou
        negative = (torch.maximum(iou, cover) < self.negative_iou) & (iou >= self.background_floor)
        return Assignment(index, iou, positive | is_best if self.keeps_best else positive, negative)
