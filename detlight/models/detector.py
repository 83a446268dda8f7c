"""R-CNN, Fast R-CNN and Faster R-CNN as one model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detlight.config.build import build
from detlight.config.classes import Choice
from detlight.config.schema import Schema
from detlight.errors import UserError
from detlight.losses import ClassLoss
from detlight.models.backbone import Backbone
from detlight.models.heads import BoxHead, Head
from detlight.models.necks import Neck
from detlight.models.postprocess import NO_VARIANCES, Postprocessor
from detlight.models.report import LossReport, masked_mean
from detlight.models.rpn import RPN
from detlight.models.towers import Tower
from detlight.ops import match_boxes
from detlight.structures import Batch, Candidates, Detections, RoIs

PARTS = Backbone, Neck, RPN, Head, Tower, ClassLoss, Postprocessor


class Detector(nn.Module):
    """Proposes RoIs, turns each into a feature, and classifies and refines it.

    Each part is a class, its name, or a mapping of `class_path` and arguments. `config` holds them with all defaults.

    Args:
        backbone: From images to feature maps.
        rpn: Null takes the proposals that are stored with the data (R-CNN, Fast R-CNN).
        head: Null gives a model that only proposes.
        postprocess: From scored RoIs to detections.
    """

    context = ("classes",)

    def __init__(
        self,
        classes: Sequence[str],
        backbone: Choice[Backbone] = Backbone,
        rpn: Choice[RPN] | None = RPN,
        head: Choice[Head] | None = BoxHead,
        postprocess: Choice[Postprocessor] = Postprocessor,
    ) -> None:
        super().__init__()
        if rpn is None and head is None:
            raise UserError("model.rpn and model.head cannot both be null")
        self.classes = tuple(classes)
        parts = {"backbone": backbone, "rpn": rpn, "head": head, "postprocess": postprocess}
        self.config = config = Schema().resolve(Detector, [parts], "model")
        self.backbone = build(Backbone, config["backbone"], "model.backbone")
        channels, strides = self.backbone.channels, self.backbone.strides
        self.rpn = (
            None if rpn is None else build(RPN, config["rpn"], "model.rpn", in_channels=channels, strides=strides)
        )
        context = {"channels": channels, "strides": strides, "classes": len(classes), "backbone": self.backbone}
        self.head = None if head is None else build(Head, config["head"], "model.head", **context)
        self.postprocess = build(Postprocessor, config["postprocess"], "model.postprocess")
        self.warps = self.head is not None and self.head.warps
        if self.warps and (rpn is not None or len(strides) > 1):
            raise UserError("model.head.features: warp needs model.rpn: null and a single model.backbone.strides")
        if self.postprocess.voting and isinstance(self.head, BoxHead) and self.head.regressor.log_variances is None:
            raise UserError(NO_VARIANCES)
        self.configured = self.part_classes()
        self.to(memory_format=torch.channels_last)

    def part_classes(self) -> dict[str, type]:
        """The class of each part that prediction may depend on, whether or not it takes short cuts."""
        parts = {name: type(part) for name, part in self.named_modules() if isinstance(part, PARTS)}
        return {name: vars(kind).get("short_cut_of", kind) for name, kind in parts.items()}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """The terms to add up: with stock parts, `rpn_objectness`, `rpn_box`, `head_class` and `head_box`."""
        return self.measure(batch).terms

    def measure(
        self,
        batch: Batch,
        progress: Tensor | None = None,
        features: list[Tensor] | None = None,
        proposals: RoIs | None = None,
    ) -> LossReport:
        """The losses, with their normalisers and metrics. `progress` is the share of the run that is done.

        Stored `features` replace the backbone. Stored `proposals` replace the RPN, whose terms are then left out.
        """
        report = LossReport(batch.angles.new_zeros(()) if progress is None else progress.to(batch.angles))
        features = self.features(batch) if features is None else features
        if self.rpn is not None and proposals is None:
            self.rpn.add_losses(report, features, batch)
        if self.head is None and self.training:
            return report
        proposals = proposals or self.proposals(features, batch, for_training=self.head is not None)
        if self.head is not None:
            self.head.add_losses(report, features, proposals, batch)
        report.metrics["proposal_recall"] = _recall(proposals, batch)
        return report

    @torch.no_grad()
    def predict(self, batch: Batch, features: list[Tensor] | None = None, proposals: RoIs | None = None) -> Detections:
        """Stored `features` replace the backbone, and stored `proposals` the RPN."""
        return self.postprocess(self.candidates(batch, features, proposals), batch)

    @torch.no_grad()
    def candidates(
        self, batch: Batch, features: list[Tensor] | None = None, proposals: RoIs | None = None
    ) -> Candidates:
        """All that `predict` does before NMS."""
        if self.head is None:
            raise UserError("this model has no box head: it proposes boxes but does not detect")
        features = self.features(batch) if features is None else features
        proposals = proposals or self.proposals(features, batch, for_training=False)
        candidates = self.head.candidates(features, proposals, batch)
        if not self.postprocess.box_regression:
            candidates = candidates._replace(boxes=proposals.boxes[:, :, None].expand_as(candidates.boxes))
        return candidates

    @torch.no_grad()
    def propose(self, batch: Batch) -> RoIs:
        """As many proposals as training draws from, at the batch's size."""
        return self.proposals(self.features(batch), batch, for_training=True)

    def features(self, batch: Batch) -> list[Tensor]:
        """What all RoIs of an image share: the backbone's maps, or for R-CNN just the pixels."""
        images = self.backbone.normalize(batch.images, batch.sizes)
        return [images] if self.warps else self.backbone(images)

    def proposals(self, features: list[Tensor], batch: Batch, for_training: bool) -> RoIs:
        """The RPN's, in its number for training or for testing. Without an RPN, the batch's own."""
        if self.rpn is not None:
            return self.rpn.propose(features, batch, for_training)
        if batch.proposals is None or batch.proposals_valid is None:
            raise UserError("a model without an RPN needs stored proposals: set data.proposals")
        return RoIs(batch.proposals, batch.proposals_valid)


def _recall(proposals: RoIs, batch: Batch) -> Tensor:
    """The share of objects that some proposal overlaps by an IoU of 0.5."""
    best = match_boxes(batch.boxes, proposals.boxes, proposals.valid, torch.zeros_like(proposals.valid)).iou
    return masked_mean((best >= 0.5).float(), batch.objects)
