"""The region proposal network (Ren et al., 2015)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from detlight.errors import UserError
from detlight.geometry import box_sizes, clip_boxes, frames
from detlight.models.anchors import Anchors
from detlight.models.layers import Conv2d
from detlight.models.regression import BoxRegressor, LossReport, at_least_float32, output_layer
from detlight.models.sampling import sample, take
from detlight.models.settings import RPNSettings
from detlight.models.windows import convolve_at
from detlight.ops import match_boxes, padded_nms
from detlight.structures import Batch


class Regions(NamedTuple):
    boxes: Tensor  # [B, P, 4]
    valid: Tensor  # [B, P]


class RPN(nn.Module):
    """Slides a small network over every level, which scores each anchor and moves it towards an object."""

    def __init__(self, channels: int, levels: int, settings: RPNSettings) -> None:
        super().__init__()
        self.settings = settings
        self.anchors = Anchors(settings.anchor_sizes, settings.aspect_ratios)
        if self.anchors.levels < levels:
            raise UserError(f"model.rpn.anchor_sizes needs an entry for each of the backbone's {levels} strides")
        width = settings.channels or channels
        self.convs = nn.ModuleList(Conv2d(width if i else channels, width, 3, padding=1) for i in range(settings.depth))
        for name, parameter in self.convs.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)
        self.objectness = output_layer(width, self.anchors.per_cell, std=0.01)
        self.regressor = BoxRegressor(width, self.anchors.per_cell, settings.box_loss, settings.coder_weights, std=0.01)

    @torch.no_grad()
    def propose(self, features: list[Tensor], batch: Batch, for_training: bool) -> Regions:
        """Each level's best anchors, moved, clipped and thinned out by NMS; best first."""
        settings = self.settings
        candidates = settings.train_candidates if for_training else settings.test_candidates
        count = settings.train_proposals if for_training else settings.test_proposals
        found = []
        for level, (hidden, anchors) in enumerate(zip(*self._levels(features, batch), strict=True)):
            for conv in self.convs:
                hidden = conv(hidden).relu_()
            cells = hidden.permute(0, 2, 3, 1).flatten(1, 2)
            logits, best = self.objectness(cells).flatten(1).float().topk(min(candidates, len(anchors)))
            deltas = take(self.regressor(cells).deltas.flatten(1, 2), best)
            found.append((deltas, anchors[best], logits, torch.full_like(best, level)))
        deltas, anchors, logits, levels = (torch.cat(column, dim=1) for column in zip(*found, strict=True))
        boxes = clip_boxes(self.regressor.coder.decode(deltas.float(), anchors), batch.sizes)
        eligible = (box_sizes(boxes) >= settings.min_side).all(-1) & (logits.sigmoid() >= settings.min_score)
        logits = logits.where(eligible, -torch.inf)
        kept = padded_nms(boxes, logits, settings.nms_iou, min(count, boxes.shape[1]), groups=levels)
        return Regions(take(boxes, kept).where(kept[..., None] >= 0, self.regressor.padding_box), kept >= 0)

    def add_losses(self, report: LossReport, features: list[Tensor], batch: Batch) -> None:
        settings = self.settings
        features, anchors_by_level = self._levels(features, batch)
        anchors = torch.cat(anchors_by_level)
        positive, negative, objects = self._label(anchors, batch)
        samples = sample(positive, negative, settings.samples, settings.positive_fraction, batch.seeds)
        cells, shapes = samples.indices // self.anchors.per_cell, samples.indices % self.anchors.per_cell
        hidden = convolve_at(list(self.convs), features, cells)  # type: ignore[arg-type]

        logits = at_least_float32(self.objectness(hidden)).gather(2, shapes[..., None]).squeeze(2)
        errors = binary_cross_entropy_with_logits(logits, samples.positive.to(logits.dtype), reduction="none")
        report.add("rpn_objectness", errors, samples.valid)
        targets = take(batch.boxes, objects.gather(1, samples.indices))
        match = self.regressor.match(hidden, shapes, anchors[samples.indices], targets, samples.positive, batch.angles)
        report.add("rpn_box", self.regressor.losses(match, samples.positive), samples.valid)

    def _levels(self, features: list[Tensor], batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """The feature maps, with coarser ones subsampled from the last, and their anchors."""
        while len(features) < self.anchors.levels:
            features = [*features, features[-1][..., ::2, ::2]]
        return features, self.anchors(batch.images.shape[-2:], [feature.shape[-2:] for feature in features])

    def _label(self, anchors: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """[B, N] each: whether an anchor is positive, whether it is negative, and the object that it overlaps most."""
        usable: Tensor | bool = True
        if self.settings.ignore_cross_boundary:
            usable = ((anchors >= 0) & (anchors <= frames(batch.sizes))).all(-1)
            anchors = anchors * usable[..., None]  # an empty box is no object's best anchor
        overlaps = match_boxes(anchors, batch.boxes, batch.objects, batch.ignored)
        positive = (overlaps.iou >= self.settings.positive_iou) | overlaps.is_best
        clear = torch.maximum(overlaps.iou, overlaps.ignored_cover) < self.settings.negative_iou
        return positive, clear & ~positive & usable, overlaps.index
