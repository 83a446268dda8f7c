"""R-CNN, Fast R-CNN and Faster R-CNN as one model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detlight.errors import UserError
from detlight.models.backbone import Backbone
from detlight.models.head import BoxHead
from detlight.models.postprocess import select_detections
from detlight.models.pretrained import copy_classifier_layers
from detlight.models.regions import pool_regions, warp_regions
from detlight.models.regression import LossReport, masked_mean
from detlight.models.rpn import RPN, Regions
from detlight.models.settings import BackboneSettings, HeadSettings, PostprocessSettings, RPNSettings
from detlight.ops import match_boxes
from detlight.structures import Batch, Detections


class Detector(nn.Module):
    """Proposes regions, turns each into a feature, and classifies and refines it.

    With `rpn=None` the proposals are the batch's stored ones (R-CNN, Fast R-CNN). With `head=None` it only proposes.
    """

    def __init__(
        self,
        classes: Sequence[str],
        backbone: BackboneSettings = BackboneSettings(),
        rpn: RPNSettings | None = RPNSettings(),
        head: HeadSettings | None = HeadSettings(),
        postprocess: PostprocessSettings = PostprocessSettings(),
    ) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.postprocess = postprocess
        self.warps = head is not None and head.features == "warp"
        if rpn is None and head is None:
            raise UserError("model.rpn and model.head cannot both be null")
        if self.warps and (rpn is not None or len(backbone.strides) > 1):
            raise UserError("model.head.features: warp needs model.rpn: null and a single model.backbone.strides")
        self.backbone = Backbone(backbone)
        self.rpn = None if rpn is None else RPN(self.backbone.channels, len(backbone.strides), rpn)
        self.head = None if head is None else BoxHead(self.backbone.channels, len(classes), head)
        if self.head is not None and postprocess.voting and self.head.regressor.log_variances is None:
            raise UserError("variance voting needs variances: train with model.head.box_loss: KLLoss")
        if self.head is not None and self.head.settings.pretrained and backbone.pretrained:
            copy_classifier_layers(backbone, self.head.hidden)
        self.to(memory_format=torch.channels_last)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The terms to add up: `rpn_objectness`, `rpn_box`, `head_class` and `head_box`."""
        return self.measure(batch).terms

    def measure(self, batch: Batch) -> LossReport:
        """The losses, with their normalisers and with yardsticks that do not depend on the choice of loss."""
        report = LossReport()
        features = self.features(batch)
        if self.rpn is not None:
            self.rpn.add_losses(report, features, batch)
        if self.head is not None:
            proposals = self._proposals(features, batch, for_training=True)
            sampled = self.head.sample_regions(proposals, batch)
            self.head.add_losses(report, self.region_maps(features, sampled.regions), sampled, batch.angles)
            report.yardsticks["proposal_recall"] = _recall(proposals, batch)
        elif not self.training:
            report.yardsticks["proposal_recall"] = _recall(self._proposals(features, batch, for_training=False), batch)
        return report

    @torch.no_grad()
    def predict(self, batch: Batch) -> Detections:
        if self.head is None:
            raise UserError("this model has no box head: it proposes regions but does not detect")
        features = self.features(batch)
        proposals = self._proposals(features, batch, for_training=False)
        maps = self.region_maps(features, proposals)
        candidates = self.head.candidates(maps, proposals, self.postprocess.box_regression)
        return select_detections(candidates, batch, self.postprocess)

    @torch.no_grad()
    def propose(self, batch: Batch) -> Regions:
        """As many proposals as training draws from, at the batch's size."""
        return self._proposals(self.features(batch), batch, for_training=True)

    def features(self, batch: Batch) -> list[Tensor]:
        """What all regions of an image share: the backbone's maps, or for R-CNN just the pixels."""
        images = self.backbone.normalize(batch.images, batch.sizes)
        return [images] if self.warps else self.backbone(images)

    def region_maps(self, features: list[Tensor], regions: Regions) -> Tensor:
        assert self.head is not None
        if self.warps:
            return warp_regions(features[0], self.backbone, regions, self.head.settings)
        return pool_regions(features, self.backbone.strides, regions, self.head.settings)

    def _proposals(self, features: list[Tensor], batch: Batch, for_training: bool) -> Regions:
        if self.rpn is not None:
            return self.rpn.propose(features, batch, for_training)
        if batch.proposals is None or batch.proposals_valid is None:
            raise UserError("a model without an RPN needs stored proposals: set data.proposals")
        return Regions(batch.proposals, batch.proposals_valid)


def _recall(proposals: Regions, batch: Batch) -> Tensor:
    """The share of objects that some proposal overlaps by an IoU of 0.5."""
    best = match_boxes(batch.boxes, proposals.boxes, proposals.valid, torch.zeros_like(proposals.valid)).iou
    return masked_mean((best >= 0.5).float(), batch.objects)
