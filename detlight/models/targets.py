"""What the RPN and the box head learn from: boxes with their labels and objects."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from detlight.models.assigners import Assigner, Assignment
from detlight.models.report import call_guarded
from detlight.models.samplers import Sampler
from detlight.structures import Batch, RoIs, take


class Targets(NamedTuple):
    rois: RoIs  # [B, S] the anchors or proposals
    labels: Tensor  # [B, S]; 0 is background
    boxes: Tensor  # [B, S, 4] of their objects
    ious: Tensor  # [B, S] with those


def assign(assigner: Assigner, rois: RoIs, levels: Sequence[int], batch: Batch) -> Assignment:
    index, iou, positive, negative = call_guarded(assigner, batch.objects, *rois, levels, batch)
    return Assignment(index, iou, positive & rois.valid, negative & rois.valid & ~positive)


def sample(
    sampler: Sampler, assignment: Assignment, count: int, fraction: float, seeds: Tensor
) -> tuple[Tensor, Assignment]:
    """The [B, S] indices of the samples, and their part of the assignment."""
    indices, valid, positive = call_guarded(sampler, assignment.positive, assignment, count, fraction, seeds)
    index, iou = assignment.index.gather(1, indices), assignment.iou.gather(1, indices)
    return indices, Assignment(index, iou, positive & valid, valid & ~positive)


def targets_of(boxes: Tensor, assignment: Assignment, batch: Batch) -> Targets:
    index, iou, positive, negative = assignment
    return Targets(
        RoIs(boxes, positive | negative), batch.labels.gather(1, index) * positive, take(batch.boxes, index), iou
    )
