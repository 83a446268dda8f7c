"""A box head that also predicts how well each of its boxes fits (Jiang et al., 2018; Wu et al., 2020)."""

from typing import Any

from torch.nn.functional import binary_cross_entropy_with_logits

from detlight.config.bounds import Positive
from detlight.errors import UserError
from detlight.geometry import paired_iou
from detlight.losses import BoxMatch
from detlight.models.heads import BoxHead, Embedding
from detlight.models.regression import at_least_float32, output_layer
from detlight.models.report import LossReport
from detlight.models.targets import Targets
from detlight.structures import Batch, Candidates, RoIs


class IoUBranchHead(BoxHead):
    """Predicts the IoU of each refined box with its object, and multiplies the score by it.

    Args:
        iou_weight: Scales the branch's loss, `head_iou`: a binary cross entropy, averaged over the positives.
        iou_power: The score is the class's probability times the predicted IoU to this power.
    """

    def __init__(self, iou_weight: Positive = 1.0, iou_power: float = 1.0, **arguments: Any) -> None:
        super().__init__(**arguments)
        if self.uses_ridge:
            raise UserError("IoUBranchHead needs model.head.regressor: learned")
        self.iou_weight, self.iou_power = iou_weight, iou_power
        self.iou_branch = output_layer(self.tower.widths[1], self.regressor.deltas.out_features // 4, std=0)

    def add_roi_losses(self, report: LossReport, embedding: Embedding, targets: Targets, batch: Batch) -> BoxMatch:
        match = super().add_roi_losses(report, embedding, targets, batch)
        assert match is not None
        logits = at_least_float32(self.iou_branch(embedding[1])).gather(2, self.box_numbers(targets)[..., None])
        ious = paired_iou(match.boxes.detach(), match.target_boxes)
        errors = binary_cross_entropy_with_logits(logits.flatten(), ious, reduction="none")
        report.add("head_iou", self.iou_weight * errors, match.valid)
        return match

    def decode(self, embedding: Embedding, rois: RoIs) -> Candidates:
        found = super().decode(embedding, rois)
        rescored = found.scores * self.iou_branch(embedding[1]).float().sigmoid() ** self.iou_power
        return found._replace(scores=rescored.where(rois.valid[..., None], found.scores))
