"""The region proposal network (Ren et al., 2015)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, max_pool2d

from detlight.config.bounds import Count, Fraction, PositiveFraction
from detlight.config.build import build
from detlight.config.classes import Choice
from detlight.errors import UserError
from detlight.geometry import box_sizes, clip_boxes, frames
from detlight.losses import BoxLoss, SmoothL1Loss
from detlight.models.anchors import Anchors
from detlight.models.assigners import Assigner, Assignment, IoUAssigner
from detlight.models.regression import BoxRegressor, at_least_float32, output_layer
from detlight.models.report import LossReport
from detlight.models.samplers import RandomSampler, Sampler
from detlight.models.targets import assign, sample, targets_of
from detlight.ops import padded_nms
from detlight.structures import Batch, RoIs, take


class RPN(nn.Module):
    """Slides a small network over every level, which scores each anchor and moves it towards an object.

    Args:
        anchor_sizes: Anchor sides in pixels for each stride. Each further entry adds a level of twice the stride.
        aspect_ratios: Anchor height over width.
        channels: Width of the hidden layers; null for the backbone's.
        depth: Number of 3x3 convolutions.
        box_loss: The loss on the boxes of positive anchors.
        coder_weights: Scale of the position and size deltas.
        positive_iou: For IoUAssigner: an anchor with this IoU is positive, as is each object's best anchor.
        negative_iou: For IoUAssigner: an anchor below this IoU is negative.
        ignore_cross_boundary: Do not train on anchors that leave the image, as in the 2015 paper.
        samples: Anchors per image that the loss sees.
        positive_fraction: The largest share of those that is positive.
        train_candidates: Pre-NMS top-k per level, in training.
        train_proposals: Proposals per image, in training.
        test_candidates: Pre-NMS top-k per level, at test time.
        test_proposals: Proposals per image, at test time.
        nms_iou: IoU above which a proposal is suppressed.
        min_side: Smaller proposals are dropped, in pixels.
        min_score: Proposals with less objectness are dropped.
        assigner: Decides which anchors are positive and which are negative.
        sampler: Draws the samples from those.
    """

    context = ("in_channels", "strides")
    keeps_arguments = True

    def __init__(
        self,
        in_channels: int,
        strides: Sequence[int],
        anchor_sizes: tuple[tuple[float, ...], ...] = ((32.0,), (64.0,), (128.0,), (256.0,), (512.0,)),
        aspect_ratios: tuple[float, ...] = (0.5, 1.0, 2.0),
        channels: Count | None = None,
        depth: Count = 1,
        box_loss: Choice[BoxLoss] = SmoothL1Loss,
        coder_weights: tuple[float, float] = (1.0, 1.0),
        positive_iou: Fraction = 0.7,
        negative_iou: Fraction = 0.3,
        ignore_cross_boundary: bool = False,
        samples: Count = 256,
        positive_fraction: PositiveFraction = 0.5,
        train_candidates: Count = 2000,
        train_proposals: Count = 2000,
        test_candidates: Count = 1000,
        test_proposals: Count = 1000,
        nms_iou: Fraction = 0.7,
        min_side: float = 1e-3,
        min_score: float = 0.0,
        assigner: Choice[Assigner] = IoUAssigner,
        sampler: Choice[Sampler] = RandomSampler,
    ) -> None:
        super().__init__()
        self.samples, self.positive_fraction = samples, positive_fraction
        self.train_candidates, self.train_proposals = train_candidates, train_proposals
        self.test_candidates, self.test_proposals = test_candidates, test_proposals
        self.nms_iou, self.min_side, self.min_score = nms_iou, min_side, min_score
        self.ignore_cross_boundary = ignore_cross_boundary
        self.anchors = Anchors(anchor_sizes, aspect_ratios)
        if self.anchors.levels < len(strides):
            raise UserError(f"model.rpn.anchor_sizes needs an entry for each of the backbone's {len(strides)} strides")

        width, per_cell = channels or in_channels, self.anchors.per_cell
        self.convs = nn.Sequential()
        for number in range(depth):
            self.convs.add_module(str(number), nn.Conv2d(width if number else in_channels, width, 3, padding=1))
            self.convs.add_module(f"relu{number}", nn.ReLU(inplace=True))
        for name, parameter in self.convs.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)
        self.objectness = output_layer(width, per_cell, std=0.01)
        loss = build(BoxLoss, box_loss, "model.rpn.box_loss")
        self.regressor = BoxRegressor(width, per_cell, loss, coder_weights, std=0.01)
        rule = {"positive_iou": positive_iou, "negative_iou": negative_iou, "keeps_best": True, "per_cell": per_cell}
        self.assigner = build(Assigner, assigner, "model.rpn.assigner", **rule)
        self.sampler = build(Sampler, sampler, "model.rpn.sampler")

    def forward(self, level: Tensor) -> Tensor:
        """One [B, C, H, W] map -> [B, width, H, W], from which each cell's objectness and boxes are read."""
        return self.convs(level)

    def hidden_at(self, features: list[Tensor], cells: Tensor) -> Tensor:
        """[B, S, width]: the result of `forward` at [B, S] `cells`, which are counted through all levels."""
        return take(torch.cat([_cells(self(level)) for level in features], dim=1), cells)

    @torch.no_grad()
    def propose(self, features: list[Tensor], batch: Batch, for_training: bool) -> RoIs:
        """Each level's best anchors, moved, clipped and thinned out by NMS; best first."""
        top_k = self.train_candidates if for_training else self.test_candidates
        count = self.train_proposals if for_training else self.test_proposals
        features, anchors = self._levels(features, batch)
        found, first = [], 0
        for number, (level, own) in enumerate(zip(features, anchors, strict=True)):
            cells, shape = _cells(self(level)).flatten(0, 1), (level.shape[0], own.shape[0])
            logits, best = self.objectness(cells).view(shape).topk(min(top_k, own.shape[0]))
            found.append(
                (self.regressor(cells).deltas.view(*shape, 4), logits, first + best, torch.full_like(best, number))
            )
            first += own.shape[0]
        deltas, logits, best, levels = (torch.cat(column, dim=1) for column in zip(*found, strict=True))
        deltas, logits = take(deltas, best).float(), logits.float()
        boxes = clip_boxes(self.regressor.coder.decode(deltas, torch.cat(anchors)[best]), batch.sizes)
        eligible = (box_sizes(boxes) >= self.min_side).all(-1) & (logits.sigmoid() >= self.min_score)
        logits = logits.where(eligible, -torch.inf)
        kept = padded_nms(boxes, logits, self.nms_iou, min(count, boxes.shape[1]), groups=levels)
        return RoIs(take(boxes, kept).where(kept[..., None] >= 0, self.regressor.padding_box), kept >= 0)

    def add_losses(self, report: LossReport, features: list[Tensor], batch: Batch) -> None:
        features, by_level = self._levels(features, batch)
        anchors = torch.cat(by_level)
        assignment = self.assign(anchors, [len(level) for level in by_level], batch)
        indices, assignment = sample(self.sampler, assignment, self.samples, self.positive_fraction, batch.seeds)
        targets = targets_of(anchors[indices], assignment, batch)
        hidden, shapes = self.hidden_at(features, indices // self.anchors.per_cell), indices % self.anchors.per_cell

        logits = at_least_float32(self.objectness(hidden)).gather(2, shapes[..., None]).squeeze(2)
        errors = binary_cross_entropy_with_logits(logits, assignment.positive.to(logits.dtype), reduction="none")
        report.add("rpn_objectness", errors, targets.rois.valid)
        match = self.regressor.match(hidden, shapes, targets, batch.angles, report.progress)
        report.add_loss("rpn_box", self.regressor.loss, match, targets.rois.valid)

    def assign(self, anchors: Tensor, levels: Sequence[int], batch: Batch) -> Assignment:
        """Label the [N, 4] anchors for each image."""
        anchors = anchors.expand(len(batch.sizes), -1, -1)
        if self.ignore_cross_boundary:
            usable = ((anchors >= 0) & (anchors <= frames(batch.sizes))).all(-1)
        else:
            usable = anchors.new_ones(anchors.shape[:2], dtype=torch.bool)
        return assign(self.assigner, RoIs(anchors, usable), levels, batch)

    def _levels(self, features: list[Tensor], batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """The feature maps, with coarser ones subsampled from the last, and their anchors."""
        while len(features) < self.anchors.levels:
            # Unlike a strided view, its layout does not depend on whether a side is odd.
            features = [*features, max_pool2d(features[-1], 1, 2)]
        return features, self.anchors(batch.images.shape[-2:], [feature.shape[-2:] for feature in features])


def _cells(maps: Tensor) -> Tensor:
    """[B, C, H, W] -> [B, H * W, C]."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2)
