"""From a box for every region and class to an image's few detections."""

import torch
from torch import Tensor

from detlight.geometry import box_sizes, clip_boxes, frames
from detlight.models.head import Candidates
from detlight.models.sampling import take
from detlight.models.settings import PostprocessSettings
from detlight.ops import padded_nms, padded_soft_nms, padded_variance_voting
from detlight.structures import Batch, Detections

SMALLEST_SIDE = 0.01
SMALLEST_DECAYED_SCORE = 0.001


def select_detections(candidates: Candidates, batch: Batch, settings: PostprocessSettings) -> Detections:
    """Suppress duplicates within each class, keep each image's best, and return to the original pixels."""
    images, regions, classes = candidates.scores.shape

    def by_class(values: Tensor) -> Tensor:
        return values.transpose(1, 2).flatten(0, 1)  # [B * K, P, ...]

    boxes = by_class(clip_boxes(candidates.boxes.flatten(1, 2), batch.sizes).view_as(candidates.boxes))
    scores = by_class(candidates.scores)
    sigmas = None if candidates.sigmas is None else by_class(candidates.sigmas)
    eligible = (scores > settings.score_threshold) & (box_sizes(boxes) >= SMALLEST_SIDE).all(-1)
    per_class = min(settings.max_detections, regions)
    kept, scores = _suppress(boxes, scores.where(eligible, -torch.inf), per_class, settings)
    if settings.voting and sigmas is not None:
        boxes = padded_variance_voting(boxes, sigmas.square(), eligible, kept, sigma_t=settings.voting_sigma)
    else:
        boxes = take(boxes, kept)

    scores = scores.where(kept >= 0, -1).view(images, classes * per_class)
    scores, best = scores.sort(dim=1, descending=True, stable=True)
    scores, best = scores[:, : settings.max_detections], best[:, : settings.max_detections]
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


def _suppress(boxes: Tensor, scores: Tensor, count: int, settings: PostprocessSettings) -> tuple[Tensor, Tensor]:
    if settings.nms == "hard":
        kept = padded_nms(boxes, scores, settings.nms_iou, count)
        return kept, take(scores, kept)
    return padded_soft_nms(
        boxes,
        scores,
        count,
        method=settings.nms,
        sigma=settings.nms_sigma,
        iou_threshold=settings.nms_iou,
        score_threshold=min(SMALLEST_DECAYED_SCORE, settings.score_threshold),
    )
