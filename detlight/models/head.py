"""The box head: a class and a refined box for each region (Girshick, 2015)."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout

from detlight.models.layers import Conv2d, Linear
from detlight.models.regression import BoxRegressor, LossReport, at_least_float32, box_yardsticks, output_layer
from detlight.models.rpn import Regions
from detlight.models.sampling import sample, take
from detlight.models.settings import HeadSettings
from detlight.ops import match_boxes
from detlight.structures import Batch


class TrainingRegions(NamedTuple):
    regions: Regions  # [B, S]
    labels: Tensor  # [B, S]
    targets: Tensor  # [B, S, 4]


class Candidates(NamedTuple):
    """One box for each of P regions and K classes."""

    scores: Tensor  # [B, P, K]
    boxes: Tensor  # [B, P, K, 4]
    sigmas: Tensor | None  # [B, P, K, 4]


class BoxHead(nn.Module):
    def __init__(self, channels: int, classes: int, settings: HeadSettings) -> None:
        super().__init__()
        self.settings = settings
        self.convs = nn.ModuleList(Conv2d(channels, channels, 3, padding=1) for _ in range(settings.convs))
        widths = [channels * settings.size**2, *settings.hidden]
        self.hidden = nn.ModuleList(Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.classifier = output_layer(widths[-1], 1 + classes, std=0.01)
        self.learns_boxes = settings.regressor == "learned"
        width, std = (widths[-1], 0.001) if self.learns_boxes else (widths[0], 0.0)
        self.regressor = BoxRegressor(width, classes, settings.box_loss, settings.coder_weights, std)
        self.regressor.requires_grad_(self.learns_boxes)

    def sample_regions(self, proposals: Regions, batch: Batch) -> TrainingRegions:
        """Draw objects and background from the proposals and the true boxes."""
        settings = self.settings
        # The true boxes come last, so the amount of padding among them changes no draw.
        boxes = torch.cat([proposals.boxes, batch.boxes], dim=1)
        valid = torch.cat([proposals.valid, batch.objects], dim=1)
        overlaps = match_boxes(boxes, batch.boxes, batch.objects, batch.ignored)
        positive = valid & (overlaps.iou >= settings.positive_iou)
        clear = torch.maximum(overlaps.iou, overlaps.ignored_cover) < settings.positive_iou
        negative = valid & clear & (overlaps.iou >= settings.background_floor)
        samples = sample(positive, negative, settings.samples, settings.positive_fraction, batch.seeds + 1)
        objects = overlaps.index.gather(1, samples.indices)
        labels = batch.labels.gather(1, objects) * samples.positive
        return TrainingRegions(Regions(take(boxes, samples.indices), samples.valid), labels, take(batch.boxes, objects))

    def embed(self, maps: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        """[B * P, C, size, size] -> the classifier's and the regressor's input, [B, P, width] each."""
        for conv in self.convs:
            maps = conv(maps).relu()
        flat = hidden = maps.permute(0, 2, 3, 1).flatten(1)  # the order that it has in memory
        for layer in self.hidden:
            hidden = dropout(layer(hidden).relu(), self.settings.dropout, self.training)
        shape = regions.valid.shape
        return hidden.unflatten(0, shape), (hidden if self.learns_boxes else flat).unflatten(0, shape)

    def add_losses(self, report: LossReport, maps: Tensor, sampled: TrainingRegions, angles: Tensor) -> None:
        regions, labels, targets = sampled
        for_classes, for_boxes = self.embed(maps, regions)
        logits = at_least_float32(self.classifier(for_classes))
        errors = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        report.add("head_class", errors.view_as(labels), regions.valid)
        if self.learns_boxes:
            positive = labels > 0
            match = self.regressor.match(for_boxes, (labels - 1).clamp(min=0), regions.boxes, targets, positive, angles)
            report.add("head_box", self.regressor.losses(match, positive), regions.valid)
            report.yardsticks.update(box_yardsticks(match, positive))

    def candidates(self, maps: Tensor, regions: Regions, regress: bool) -> Candidates:
        for_classes, for_boxes = self.embed(maps, regions)
        logits = self.classifier(for_classes).float()
        scores = logits.sigmoid() if self.settings.classifier == "svm" else logits.softmax(-1)
        deltas, log_variances = self.regressor(for_boxes)
        coder, references = self.regressor.coder, regions.boxes[:, :, None]
        boxes = coder.decode(deltas.float() * regress, references)
        sigmas = None if log_variances is None else coder.edge_sigmas(log_variances.float(), boxes, references)
        return Candidates(scores[..., 1:].where(regions.valid[..., None], -torch.inf), boxes, sigmas)
