"""Slow, obvious versions of the ops, and inputs for them. These need only torch and torchvision."""

import torch
import torchvision.ops as tv

NAN, INF = float("nan"), float("inf")
AWKWARD_BOXES = torch.tensor(
    [
        [10, 10, 10, 10],
        [10, 10, 10, 10],
        [5, 5, 5, 30],
        [30, 30, 10, 10],
        [30, 10, 10, 30],
        [-50, -40, -20, -10],
        [-20, -20, 15, 15],
        [-100, -100, 400, 300],
        [500, 500, 600, 600],
    ]
).float()
BROKEN_BOXES = torch.tensor([[NAN] * 4, [0, 0, NAN, 20], [NAN, 0, 20, 20], [0, 0, INF, 20], [-INF, -INF, INF, INF]])


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def random_boxes(count, seed=0, extent=200.0, side=60.0):
    """Boxes in clusters, as a detector proposes them; some leave the frame."""
    generator = seeded(seed)
    clusters = max(count // 8, 1)
    members = torch.randint(clusters, (count,), generator=generator)
    centres = (torch.rand(clusters, 2, generator=generator) * extent)[members]
    sides = (torch.rand(clusters, 2, generator=generator) * side + side / 10)[members]
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], 1)
    return boxes + torch.randn(count, 4, generator=generator) * sides.repeat(1, 2) / 10


def random_scores(*shape, seed=0):
    return torch.rand(shape, generator=seeded(seed + 1000))


def grouped_nms(boxes, scores, groups, iou_threshold):
    """One group at a time: torchvision's batched_nms offsets the coordinates, which is not exact."""
    kept = torch.zeros(len(boxes), dtype=torch.bool)
    for group in groups.unique():
        members = (groups == group).nonzero()[:, 0]
        kept[members[tv.nms(boxes[members], scores[members], iou_threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[kept[order]]


def soft_nms(boxes, scores, method, sigma=0.5, iou_threshold=0.3, score_threshold=0.001):
    overlaps, scores = tv.box_iou(boxes.double(), boxes.double()).nan_to_num(0), scores.double().clone()
    pool = scores > score_threshold
    keep = []
    while pool.any():
        best = int(scores.where(pool, -INF).argmax())
        keep.append(best)
        pool[best] = False
        overlap = overlaps[best]
        if method == "gaussian":
            scores = scores.where(~pool, scores * torch.exp(-(overlap**2) / sigma))
        elif method == "linear":
            scores = scores.where(~pool | (overlap <= iou_threshold), scores * (1 - overlap))
        else:
            pool &= overlap <= iou_threshold
        pool &= scores > score_threshold
    keep = torch.tensor(keep, dtype=torch.int64)
    return keep, scores[keep]


def variance_voting(boxes, variances, keep, sigma_t, valid=True):
    boxes = boxes.double()
    overlaps = tv.box_iou(boxes[keep], boxes)
    closeness = torch.exp(-((1 - overlaps) ** 2) / sigma_t) * ((overlaps > 0) & valid)
    return closeness @ (boxes / variances.double()) / (closeness @ (1 / variances.double()))


def match_boxes(boxes, targets, positive, ignored):
    """For one image."""
    overlaps = tv.box_iou(boxes, targets).nan_to_num(0).where(positive, -1)
    iou, index = overlaps.max(1)
    highest = overlaps.amax(0)
    sides = (boxes[:, None, 2:].minimum(targets[:, 2:]) - boxes[:, None, :2].maximum(targets[:, :2])).clamp(min=0)
    cover = (sides.prod(2) / tv.box_area(boxes)[:, None]).nan_to_num(0).where(ignored, 0)
    return iou.clamp(min=0), index, ((overlaps == highest) & (highest > 0)).any(1), cover.amax(1)


def pyramid(pool, features, rois, levels, scales, output_size, **settings):
    """`pool` is torchvision's roi_align or roi_pool."""
    result = features[0].new_zeros(len(rois), features[0].shape[1], output_size, output_size)
    for level, (feature, scale) in enumerate(zip(features, scales, strict=True)):
        result[levels == level] = pool(feature, rois[levels == level], output_size, scale, **settings)
    return result
