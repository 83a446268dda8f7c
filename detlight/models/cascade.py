"""Cascade R-CNN (Cai and Vasconcelos, 2018), as Detectron2 trains it."""

from typing import Any

import torch
from torch import Tensor, nn

from detlight.config.bounds import PositiveFraction
from detlight.errors import UserError
from detlight.geometry import box_sizes, clip_boxes
from detlight.models.heads import BoxHead
from detlight.models.report import LossReport
from detlight.models.targets import assign, targets_of
from detlight.structures import Batch, Candidates, RoIs


class CascadeHead(BoxHead):
    """Each stage refines the boxes of the one before. The stages' scores are averaged, and the last gives the boxes.

    This head is itself the first stage. Stage n has the same arguments, but n times the `coder_weights`.

    Args:
        later_ious: The `positive_iou` of each stage after the first.
        class_agnostic: Predict one box per RoI. Otherwise, the best class's box goes to the next stage.
    """

    def __init__(
        self, later_ious: tuple[PositiveFraction, ...] = (0.6, 0.7), class_agnostic: bool = True, **arguments: Any
    ) -> None:
        super().__init__(class_agnostic=class_agnostic, **arguments)
        if self.uses_svms or self.uses_ridge:
            raise UserError("CascadeHead needs model.head.classifier: softmax and model.head.regressor: learned")
        coder = self.regressor.coder
        self.later_stages = nn.ModuleList()
        for number, iou in enumerate(later_ious, start=2):
            weights = number * coder.position_weight, number * coder.size_weight
            arguments |= {"positive_iou": iou, "coder_weights": weights}
            self.later_stages.append(BoxHead(class_agnostic=class_agnostic, **arguments))
        for stage in self.stages():
            stage.gradient_scale = 1 / (1 + len(later_ious))

    def stages(self) -> list[Any]:
        return [self, *self.later_stages]

    def add_losses(self, report: LossReport, features: list[Tensor], proposals: RoIs, batch: Batch) -> None:
        """The RoIs are sampled once, and labelled anew for each stage. Later terms are named like `head_box_2`."""
        targets = self.sample(proposals, batch)
        embedding = self.embed(features, targets.rois)
        self.add_roi_losses(report, embedding, targets, batch)
        for number, (before, stage) in enumerate(zip(self.stages(), self.stages()[1:], strict=False), start=2):
            with torch.no_grad():
                boxes = _best_boxes(before.decode(embedding, targets.rois), batch)
            rois = RoIs(boxes, targets.rois.valid & (box_sizes(boxes) > 0).all(-1))
            targets = targets_of(boxes, assign(stage.assigner, rois, [boxes.shape[1]], batch), batch)
            embedding, own = stage.embed(features, targets.rois), LossReport(report.progress)
            stage.add_roi_losses(own, embedding, targets, batch)
            for whole, part in ((report.terms, own.terms), (report.counts, own.counts), (report.metrics, own.metrics)):
                whole.update({f"{name}_{number}": value for name, value in part.items()})

    def candidates(self, features: list[Tensor], proposals: RoIs, batch: Batch) -> Candidates:
        found = [super().candidates(features, proposals, batch)]
        for stage in self.stages()[1:]:
            found.append(stage.candidates(features, RoIs(_best_boxes(found[-1], batch), proposals.valid), batch))
        return found[-1]._replace(scores=torch.stack([each.scores for each in found]).mean(0))


def _best_boxes(candidates: Candidates, batch: Batch) -> Tensor:
    best = candidates.scores.argmax(-1)[..., None, None].expand(-1, -1, 1, 4)
    return clip_boxes(candidates.boxes.gather(2, best).squeeze(2), batch.sizes)
