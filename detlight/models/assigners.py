"""Assigners: which anchors or proposals are positive, which are negative, and which object each belongs to."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detlight.config.bounds import Count
from detlight.geometry import box_centers, paired_iou
from detlight.ops import match_boxes
from detlight.structures import Batch, take

OBJECTS_AT_ONCE = 128  # bounds the memory of ATSS's distances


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
        if self.keeps_best:
            boxes = boxes * valid[..., None]  # an empty box is no object's best one
        iou, index, is_best, cover = match_boxes(boxes, batch.boxes, batch.objects, batch.ignored)
        positive, negative = iou >= self.positive_iou, torch.maximum(iou, cover) < self.negative_iou
        if self.background_floor:
            negative &= iou >= self.background_floor
        return Assignment(index, iou, positive | is_best if self.keeps_best else positive, negative)


class ATSSAssigner(Assigner):
    """Each object sets its own IoU threshold (Zhang et al., 2020), so the fixed thresholds are not used.

    The threshold is the mean plus the standard deviation of the IoUs of the nearest anchors. Those that reach it are
    positive if their centre lies inside the object, and all others are negative.

    Args:
        top_k: The nearest cells of each level, whose anchors are an object's candidates.
    """

    def __init__(self, per_cell: int, top_k: Count = 9) -> None:
        super().__init__()
        self.per_cell, self.top_k = per_cell, top_k

    def forward(self, boxes: Tensor, valid: Tensor, levels: Sequence[int], batch: Batch) -> Assignment:
        nearest = torch.cat(
            [self._nearest(boxes, valid, levels, some) for some in batch.boxes.split(OBJECTS_AT_ONCE, 1)], 1
        )
        flat, objects = nearest.flatten(1), batch.boxes[:, :, None]
        candidates, counted = take(boxes, flat).view(*nearest.shape, 4), take(valid, flat).view_as(nearest)
        ious, centers = paired_iou(candidates, objects).where(counted, torch.nan), box_centers(candidates)
        mean = ious.nanmean(-1, keepdim=True)
        variance = (ious - mean).square().nansum(-1, keepdim=True) / (counted.sum(-1, keepdim=True) - 1).clamp(min=1)
        inside = ((centers > objects[..., :2]) & (centers < objects[..., 2:])).all(-1)
        ious = ious.where((ious >= mean + variance.sqrt()) & inside & batch.objects[..., None], -1).flatten(1)

        # An anchor that several objects chose goes to the one that it overlaps most.
        overlaps = match_boxes(boxes, batch.boxes, batch.objects, batch.ignored)
        best = torch.full_like(overlaps.iou, -1).scatter_reduce(1, flat, ious, "amax")
        owners = torch.arange(flat.shape[1], device=flat.device) // nearest.shape[2]
        index = torch.zeros_like(overlaps.index).scatter_reduce(1, flat, owners * (ious == take(best, flat)), "amax")
        positive = best >= 0
        index, iou = index.where(positive, overlaps.index), best.where(positive, overlaps.iou)
        return Assignment(index, iou, positive, overlaps.ignored_cover < 0.5)

    def _nearest(self, boxes: Tensor, valid: Tensor, levels: Sequence[int], objects: Tensor) -> Tensor:
        """[B, G, K] indices of each object's candidates."""
        cells = box_centers(boxes[:, :: self.per_cell])
        cells = cells.where(valid.unflatten(1, (-1, self.per_cell)).any(-1, keepdim=True), torch.inf)
        found, start = [], 0
        for level in cells.split([count // self.per_cell for count in levels], dim=1):
            distances = (box_centers(objects)[:, :, None] - level[:, None]).square().sum(-1)
            found.append(start + distances.topk(min(self.top_k, level.shape[1]), largest=False).indices)
            start += level.shape[1]
        shapes = torch.arange(self.per_cell, device=boxes.device)
        return (torch.cat(found, -1)[..., None] * self.per_cell + shapes).flatten(2)
