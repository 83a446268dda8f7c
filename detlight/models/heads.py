"""The box head: a class and a refined box for each RoI (Girshick, 2015)."""

from abc import ABC, abstractmethod
from typing import Literal

import torch
from torch import Tensor, nn

from detlight.config.bounds import Count, Fraction, Positive, PositiveFraction
from detlight.config.build import build
from detlight.config.classes import Choice
from detlight.losses import BoxLoss, BoxMatch, ClassLoss, ClassMatch, CrossEntropyLoss, SmoothL1Loss
from detlight.models.assigners import Assigner, IoUAssigner
from detlight.models.backbone import Backbone
from detlight.models.pooling import Pooler, Warper
from detlight.models.pretrained import copy_classifier_layers
from detlight.models.regression import BoxRegressor, at_least_float32, box_metrics, output_layer
from detlight.models.report import LossReport, filled_rows
from detlight.models.samplers import RandomSampler, Sampler
from detlight.models.targets import Targets, assign, sample, targets_of
from detlight.models.towers import ConvFCTower, Tower
from detlight.structures import Batch, Candidates, RoIs, take

Embedding = tuple[Tensor, Tensor]  # the classifier's and the regressor's input, [B, P, width] each


class Head(nn.Module, ABC):
    """Everything between the proposals and NMS. `features` has `channels` and `strides`; `classes` is their number."""

    context = ("channels", "strides", "classes", "backbone")
    keeps_arguments = True
    warps = False  # True makes `features` the normalised images

    @abstractmethod
    def add_losses(self, report: LossReport, features: list[Tensor], proposals: RoIs, batch: Batch) -> None:
        """Add the same terms to `report` in every step."""

    @abstractmethod
    def candidates(self, features: list[Tensor], proposals: RoIs, batch: Batch) -> Candidates:
        """A score and a box for each proposal and class."""


class BoxHead(Head):
    """Pools a feature map for each RoI, and predicts a class and a box from it.

    Args:
        features: RoIAlign, RoIPool (Fast R-CNN), or a warped crop that goes through the backbone (R-CNN).
        size: Side of an RoI's feature map. A warped crop is this times the backbone's stride, in pixels.
        sampling_ratio: RoIAlign's samples per bin and axis; 0 adapts to the RoI.
        aligned: RoIAlign's half-pixel correction. torchvision's detectors go without.
        canonical_side: An RoI of this side is read from the pyramid at stride 16.
        context: Share of a warped crop's side that lies outside the RoI, on each edge.
        convs: 3x3 convolutions before the fully connected layers.
        hidden: Widths of the fully connected layers.
        dropout: After each fully connected layer.
        pretrained: Start the fully connected layers from the backbone's classifier (VGG's fc6 and fc7).
        classifier: "svm" reads the outputs as margins that an SVM stage has fitted.
        regressor: "ridge" regresses from the RoI's map, and leaves the fitting to a ridge stage.
        box_loss: The loss on the boxes of positive RoIs.
        coder_weights: Scale of the position and size deltas.
        positive_iou: For IoUAssigner: an RoI with this IoU is an object, and one below it background.
        background_floor: For IoUAssigner: RoIs below this IoU are not sampled.
        samples: RoIs per image that the loss sees.
        positive_fraction: The largest share of those that is objects.
        class_agnostic: Predict one box per RoI, instead of one for each class.
        class_loss: The loss on the classes. It also turns logits into scores.
        tower: The layers between an RoI's map and the output layers.
        assigner: Decides which proposals are objects and which are background.
        sampler: Draws the samples from those.
    """

    gradient_scale = 1.0  # of what flows back into the features

    def __init__(
        self,
        channels: int,
        strides: tuple[int, ...],
        classes: int,
        backbone: Backbone,
        features: Literal["align", "pool", "warp"] = "align",
        size: Count = 7,
        sampling_ratio: int = 2,
        aligned: bool = True,
        canonical_side: Positive = 224.0,
        context: Fraction = 16 / 227,
        convs: int = 0,
        hidden: tuple[Count, ...] = (1024, 1024),
        dropout: Fraction = 0.0,
        pretrained: bool = False,
        classifier: Literal["softmax", "svm"] = "softmax",
        regressor: Literal["learned", "ridge"] = "learned",
        box_loss: Choice[BoxLoss] = SmoothL1Loss,
        coder_weights: tuple[float, float] = (10.0, 5.0),
        positive_iou: PositiveFraction = 0.5,
        background_floor: Fraction = 0.0,
        samples: Count = 512,
        positive_fraction: PositiveFraction = 0.25,
        class_agnostic: bool = False,
        class_loss: Choice[ClassLoss] = CrossEntropyLoss,
        tower: Choice[Tower] = ConvFCTower,
        assigner: Choice[Assigner] = IoUAssigner,
        sampler: Choice[Sampler] = RandomSampler,
    ) -> None:
        super().__init__()
        self.samples, self.positive_fraction, self.class_agnostic = samples, positive_fraction, class_agnostic
        self.warps, self.uses_svms, self.uses_ridge = features == "warp", classifier == "svm", regressor == "ridge"
        pooler = Pooler(strides, size, sampling_ratio, aligned, canonical_side, maximum=features == "pool")
        self.pooler = Warper(backbone, strides[0], size, context) if self.warps else pooler
        layers = {"convs": convs, "hidden": hidden, "dropout": dropout, "boxes_from_map": self.uses_ridge}
        self.tower = build(Tower, tower, "model.head.tower", channels=channels, size=size, **layers)
        self.classifier = output_layer(self.tower.widths[0], 1 + classes, std=0.01)
        loss, std = build(BoxLoss, box_loss, "model.head.box_loss"), 0 if self.uses_ridge else 0.001
        self.regressor = BoxRegressor(self.tower.widths[1], 1 if class_agnostic else classes, loss, coder_weights, std)
        if self.uses_ridge:
            self.regressor.requires_grad_(False)
        self.class_loss = build(ClassLoss, class_loss, "model.head.class_loss")
        rule = {"positive_iou": positive_iou, "negative_iou": positive_iou, "background_floor": background_floor}
        self.assigner = build(Assigner, assigner, "model.head.assigner", keeps_best=False, per_cell=1, **rule)
        self.sampler = build(Sampler, sampler, "model.head.sampler")
        if pretrained and backbone.pretrained:
            copy_classifier_layers(backbone.name, backbone.pretrained, self.tower)

    def add_losses(self, report: LossReport, features: list[Tensor], proposals: RoIs, batch: Batch) -> None:
        targets = self.sample(proposals, batch)
        self.add_roi_losses(report, self.embed(features, targets.rois), targets, batch)

    def candidates(self, features: list[Tensor], proposals: RoIs, batch: Batch) -> Candidates:
        return self.decode(self.embed(features, proposals), proposals)

    def sample(self, proposals: RoIs, batch: Batch) -> Targets:
        """Draw objects and background from the proposals and the ground-truth boxes."""
        # The ground truth comes last, so the amount of padding in it changes no draw.
        rois = RoIs(torch.cat([proposals.boxes, batch.boxes], 1), torch.cat([proposals.valid, batch.objects], 1))
        assignment = assign(self.assigner, rois, [rois.valid.shape[1]], batch)
        indices, assignment = sample(self.sampler, assignment, self.samples, self.positive_fraction, batch.seeds + 1)
        return targets_of(take(rois.boxes, indices), assignment, batch)

    def embed(self, features: list[Tensor], rois: RoIs) -> Embedding:
        maps = self.pooler(features, rois)
        if self.gradient_scale != 1 and maps.requires_grad:
            maps = maps.detach().lerp(maps, self.gradient_scale)
        for_classes, for_boxes = self.tower(maps)
        return for_classes.unflatten(0, rois.valid.shape), for_boxes.unflatten(0, rois.valid.shape)

    def add_roi_losses(
        self, report: LossReport, embedding: Embedding, targets: Targets, batch: Batch
    ) -> BoxMatch | None:
        valid = targets.rois.valid.flatten()
        rows, columns = filled_rows(valid), (self.classifier(embedding[0]), targets.ious, targets.labels)
        logits, ious, labels = (column.flatten(0, 1).index_select(0, rows) for column in columns)
        classes = ClassMatch(at_least_float32(logits), ious, valid=valid, labels=labels, progress=report.progress)
        report.add_loss("head_class", self.class_loss, classes, valid)
        if self.uses_ridge:
            return None
        match = self.regressor.match(embedding[1], self.box_numbers(targets), targets, batch.angles, report.progress)
        report.add_loss("head_box", self.regressor.loss, match, valid)
        report.metrics.update(box_metrics(match))
        return match

    def box_numbers(self, targets: Targets) -> Tensor:
        """[B, S]: which of an RoI's predicted boxes is trained."""
        return (targets.labels - 1).clamp(0, 0 if self.class_agnostic else None)

    def decode(self, embedding: Embedding, rois: RoIs) -> Candidates:
        logits = self.classifier(embedding[0]).float()
        scores = (logits.sigmoid() if self.uses_svms else self.class_loss.scores(logits))[..., 1:]
        deltas, log_variances = self.regressor(embedding[1])
        coder, references, shape = self.regressor.coder, rois.boxes[:, :, None], (*scores.shape, 4)
        boxes = coder.decode(deltas.float(), references)
        sigmas = (
            None if log_variances is None else coder.edge_sigmas(log_variances.float(), boxes, references).expand(shape)
        )
        return Candidates(scores.where(rois.valid[..., None], -torch.inf), boxes.expand(shape), sigmas)
