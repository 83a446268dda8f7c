"""Our kernels in torch's own ops, with the arguments of `torch.ops.detlight`. Sizes here may depend on the data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from detlight.geometry import box_areas, box_sizes
from detlight.ops.soft_suppression import METHODS
from detlight.structures import take

SMALLEST_VARIANCE = 1e-20  # as in csrc/voting.h

Pool = Callable[
    [Tensor, Tensor, Tensor], Tensor
]  # a map, [K] images and [K, 4] boxes in cells -> [K, C, rows, columns]


def roi_align(
    features: Sequence[Tensor], rois: Tensor, levels: Any, scales: Any, rows: int, columns: int, _: bool, *method: Any
) -> Tensor:
    return by_level(partial(_align, (rows, columns), *method), features, rois, levels, scales)


def roi_pool(
    features: Sequence[Tensor], rois: Tensor, levels: Any, scales: Any, rows: int, columns: int, _: bool
) -> tuple[Tensor, None]:
    return by_level(partial(_pool, (rows, columns)), features, rois, levels, scales), None


def by_level(
    pool: Pool, features: Sequence[Tensor], rois: Tensor, levels: Tensor | None, scales: Sequence[float]
) -> Tensor:
    """Pools each RoI from its own level only. Padding, at level -1, gets zeros."""
    levels = torch.zeros_like(rois[:, 0], dtype=torch.int64) if levels is None else levels
    parts, places, done = [], torch.zeros_like(levels), levels.new_zeros(())
    for number, (level, scale) in enumerate(zip(features, scales, strict=True)):
        is_here = levels == number
        own = rois[is_here.nonzero()[:, 0]]
        parts.append(pool(level, own[:, 0].long(), own[:, 1:] * scale))
        places, done = places + (is_here.long().cumsum(0) + done) * is_here, done + is_here.sum()
    return torch.cat([rois.new_zeros(1, *parts[0].shape[1:]), *parts]).index_select(0, places)


def padded_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, top_k: int, iou_threshold: float, score_threshold: float
) -> Tensor:
    return _greedy(boxes, scores, groups, top_k, score_threshold, partial(_decay, "hard", 0, iou_threshold))[0]


def soft_nms(
    boxes: Tensor, scores: Tensor, top_k: int, method: int, sigma: float, iou_threshold: float, score_threshold: float
) -> tuple[Tensor, Tensor]:
    return _greedy(boxes, scores, None, top_k, score_threshold, partial(_decay, METHODS[method], sigma, iou_threshold))


def variance_voting(boxes: Tensor, variances: Tensor, valid: Tensor, keep: Tensor, sigma_t: float) -> Tensor:
    order, _ = _front(valid.float().log())
    voters, variances, valid = take(boxes, order), take(variances, order), take(valid, order)
    is_kept = (keep >= 0).flatten()
    segments, places = (keep >= 0).nonzero().unbind(1)
    kept, voters = boxes[segments, keep[segments, places]][:, None], voters[segments]
    overlaps = _iou(kept, voters)
    closeness = ((1 - overlaps).square() * (-1 / sigma_t)).exp().where(valid[segments] & (overlaps > 0), 0)
    weights = closeness[..., None] / variances[segments].clamp(min=SMALLEST_VARIANCE)
    total = weights.sum(1)
    moved = kept[:, 0] + ((weights * (voters - kept)).sum(1) / total).where(total > 0, 0)
    return torch.cat([boxes.new_zeros(1, 4), moved])[is_kept.long().cumsum(0) * is_kept].unflatten(0, keep.shape)


def _front(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and scores, best first, without the columns in which every segment has only minus infinity."""
    count: Any = (scores > -torch.inf).sum(1).max().clamp(min=1).item()
    torch._check(count >= 1)
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    return order.index_select(1, torch.arange(count)), scores.index_select(1, torch.arange(count))


def _greedy(
    boxes: Tensor, scores: Tensor, groups: Tensor | None, top_k: int, least: float, decay: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    """In all segments at once, keeps the best box and lowers the others' scores, until none is left."""
    order, scores = _front(scores.where(scores > least, -torch.inf))
    groups = torch.zeros_like(order) if groups is None else groups.expand(boxes.shape[:2]).gather(1, order)
    slots = torch.arange(top_k)

    def goes_on(step: Tensor, scores: Tensor, _: Tensor, __: Tensor, slots: Tensor, *___: Tensor) -> Tensor:
        return (step <= slots.max()) & (scores.max() > least)

    def keep_best(
        step: Tensor, scores: Tensor, kept: Tensor, kept_scores: Tensor, *fixed: Tensor
    ) -> tuple[Tensor, ...]:
        slots, order, boxes, groups = fixed
        best = scores.argmax(1, keepdim=True)
        score, index = scores.gather(1, best), order.gather(1, best)
        overlaps = _iou(boxes.gather(1, best[..., None].expand(-1, -1, 4)), boxes)
        scores = decay(scores, overlaps.where((groups == groups.gather(1, best)) & (overlaps > 0), 0))
        is_next = (slots == step) & (score > least)
        scores = scores.where((scores > least) & (order != index), -torch.inf)
        return step + 1, scores, index.where(is_next, kept), score.where(is_next, kept_scores)

    shape = boxes.shape[0], top_k
    start = torch.zeros((), dtype=torch.int64), scores, order.new_full(shape, -1), scores.new_zeros(shape)
    return torch.ops.higher_order.while_loop(goes_on, keep_best, start, (slots, order, take(boxes, order), groups))[2:]


def _decay(method: str, sigma: float, iou_threshold: float, scores: Tensor, overlaps: Tensor) -> Tensor:
    if method == "gaussian":
        return scores * (overlaps.square() * (-1 / sigma)).exp()
    return scores.where(overlaps <= iou_threshold, -torch.inf if method == "hard" else scores * (1 - overlaps))


def _iou(a: Tensor, b: Tensor) -> Tensor:
    """Without the epsilon of `paired_iou`, so that a box falls on the same side of a threshold as in the kernels."""
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0)
    intersection = shared[..., 0] * shared[..., 1]
    return intersection / (box_areas(a) + box_areas(b) - intersection)


def _align(bins: tuple[int, int], ratio: int, aligned: bool, level: Tensor, images: Tensor, boxes: Tensor) -> Tensor:
    def axis(number: int, count: int, size: int) -> tuple[Tensor, Tensor]:
        """[K, count, T] the cells that each bin reads, and their weights."""
        start, length = (boxes[:, number] - 0.5 * aligned)[:, None, None], box_sizes(boxes)[:, number, None, None]
        step = (length if aligned else length.clamp(min=1)) / count
        grid = torch.full_like(step, ratio) if ratio else step.ceil().clamp(min=0)
        samples = torch.arange(ratio or _largest(grid))
        places = start + torch.arange(count)[:, None] * step + (samples + 0.5) * step / grid.clamp(min=1)
        share = ((places >= -1) & (places <= size) & (samples < grid)) / grid.clamp(min=1)
        places = places.clamp(0, size - 1)
        cells, fraction = places.long(), places - places.floor()
        weights = torch.cat([share * (1 - fraction), share * fraction], -1)
        return torch.cat([cells, (cells + 1).clamp(max=size - 1)], -1), weights

    (ys, y_weights), (xs, x_weights) = axis(1, bins[0], level.shape[2]), axis(0, bins[1], level.shape[3])
    weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).flatten(3).flatten(0, 2)
    return _reduced(level, images, ys, xs, mode="sum", per_sample_weights=weights)


def _pool(bins: tuple[int, int], level: Tensor, images: Tensor, boxes: Tensor) -> Tensor:
    corners = (boxes.abs() + 0.5).floor() * boxes.sign()  # halves go away from zero

    def axis(number: int, count: int, size: int) -> tuple[Tensor, Tensor]:
        """[K, count, T] the cells of each bin, of which the last is repeated, and whether the bin has any."""
        start, step = corners[:, number, None], (box_sizes(corners)[:, number, None] + 1).clamp(min=1) / count
        first = (start + (torch.arange(count) * step).floor()).clamp(0, size)
        end = (start + (torch.arange(1, count + 1) * step).ceil()).clamp(0, size)
        cells = (first[..., None] + torch.arange(_largest(end - first))).minimum(end[..., None] - 1)
        return cells.clamp(min=0).long(), end > first

    (ys, has_rows), (xs, has_columns) = axis(1, bins[0], level.shape[2]), axis(0, bins[1], level.shape[3])
    return _reduced(level, images, ys, xs, mode="max") * (has_rows[:, None, :, None] & has_columns[:, None, None, :])


def _reduced(level: Tensor, images: Tensor, ys: Tensor, xs: Tensor, **method: Any) -> Tensor:
    """For each bin, the sum or the maximum over the cells in its rows `ys` and its columns `xs`."""
    rows = images[:, None, None] * level.shape[2] + ys
    cells = rows[:, :, None, :, None] * level.shape[3] + xs[:, None, :, None, :]
    pooled = embedding_bag(cells.flatten(3).flatten(0, 2), level.permute(0, 2, 3, 1).flatten(0, 2), **method)
    return pooled.unflatten(0, cells.shape[:3]).permute(0, 3, 1, 2)


def _largest(counts: Tensor) -> Any:
    """At least 1, also of no counts."""
    count = torch.cat([counts.flatten(), counts.new_ones(1)]).max().long().item()
    torch._check(count >= 1)
    return count


OPS: dict[str, Callable[..., Any]] = {
    op.__name__: op for op in (roi_align, roi_pool, padded_nms, soft_nms, variance_voting)
}
