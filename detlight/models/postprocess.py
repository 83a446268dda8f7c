"""From a box for every RoI and class to an image's few detections."""

from typing import Literal

import torch
from torch import Tensor, nn

from detlight.config.bounds import Count, Fraction, Positive
from detlight.errors import UserError
from detlight.geometry import box_sizes, clip_boxes, frames
from detlight.ops import padded_nms, padded_soft_nms, padded_variance_voting
from detlight.structures import Batch, Candidates, Detections, take

SMALLEST_SIDE = 0.01
SMALLEST_DECAYED_SCORE = 0.001
NO_VARIANCES = "variance voting needs variances: train with model.head.box_loss: KLLoss, or turn voting off"


class Postprocessor(nn.Module):
    """From scored RoIs to detections. All of it can change without retraining.

    Args:
        score_threshold: Only boxes above this score enter NMS.
        nms: Suppress overlapping boxes, or decay their scores (soft-NMS).
        nms_iou: IoU above which hard and linear NMS act.
        nms_sigma: Width of Gaussian soft-NMS.
        voting: Refine each kept box by variance voting; needs a model trained with KLLoss.
        voting_sigma: How fast a neighbour's vote falls with its IoU.
        box_regression: False reports the proposals as they are.
        max_detections: Most detections per image.
    """

    keeps_arguments = True

    def __init__(
        self,
        score_threshold: Fraction = 0.05,
        nms: Literal["hard", "linear", "gaussian"] = "hard",
        nms_iou: Fraction = 0.5,
        nms_sigma: Positive = 0.5,
        voting: bool = False,
        voting_sigma: Positive = 0.01,
        box_regression: bool = True,
        max_detections: Count = 100,
    ) -> None:
        super().__init__()
        self.score_threshold, self.box_regression, self.max_detections = score_threshold, box_regression, max_detections
        self.nms, self.nms_iou, self.nms_sigma = nms, nms_iou, nms_sigma
        self.voting, self.voting_sigma = voting, voting_sigma

    def forward(self, candidates: Candidates, batch: Batch) -> Detections:
        """Suppress duplicates within each class, keep each image's best, and return to the original pixels."""
        images, rois, classes = candidates.scores.shape

        def by_class(values: Tensor) -> Tensor:
            return values.transpose(1, 2).flatten(0, 1)  # [B * K, P, ...]

        boxes = by_class(clip_boxes(candidates.boxes.flatten(1, 2), batch.sizes).view(candidates.boxes.shape))
        scores = by_class(candidates.scores)
        sigmas = None if candidates.sigmas is None else by_class(candidates.sigmas)
        eligible = (scores > self.score_threshold) & (box_sizes(boxes) >= SMALLEST_SIDE).all(-1)
        per_class = min(self.max_detections, rois)
        kept, scores = self.suppress(boxes, scores.where(eligible, -torch.inf), per_class)
        if self.voting:
            if sigmas is None:
                raise UserError(NO_VARIANCES)
            boxes = padded_variance_voting(boxes, sigmas.square(), eligible, kept, sigma_t=self.voting_sigma)
        else:
            boxes = take(boxes, kept)

        scores = scores.where(kept >= 0, -1).view(images, classes * per_class)
        scores, best = scores.sort(dim=1, descending=True, stable=True)
        scores, best = scores[:, : self.max_detections], best[:, : self.max_detections]
        valid = scores >= 0
        scale = frames(batch.original_sizes) / frames(batch.sizes)

        def in_original_pixels(values: Tensor) -> Tensor:
            return (take(values.reshape(images, -1, 4), best) * scale).where(valid[..., None], 0)

        return Detections(
            boxes=clip_boxes(in_original_pixels(boxes), batch.original_sizes),
            scores=scores * valid,
            labels=(best // per_class + 1) * valid,
            sigmas=None if sigmas is None else in_original_pixels(take(sigmas, kept)),
        )

    def suppress(self, boxes: Tensor, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """For each image and class, the indices of up to `count` boxes (-1 is padding), and their scores."""
        if self.nms == "hard":
            kept = padded_nms(boxes, scores, self.nms_iou, count)
            return kept, take(scores, kept)
        lowest = min(SMALLEST_DECAYED_SCORE, self.score_threshold)
        return padded_soft_nms(
            boxes,
            scores,
            count,
            method=self.nms,
            sigma=self.nms_sigma,
            iou_threshold=self.nms_iou,
            score_threshold=lowest,
        )
