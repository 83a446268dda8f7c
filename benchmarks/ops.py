"""Each op beside torchvision's, on the same input: python -m benchmarks.ops [--device cuda] [--only nms ...]"""

import argparse
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from inspect import signature
from itertools import product

import numpy as np
import torch
import torchvision.ops as tv
from torch import Tensor
from torchvision.models.detection._utils import Matcher

from benchmarks.timing import Comparison, compare, print_table
from detlight import ops
from detlight.native import load_kernels

HEIGHT, WIDTH, CHANNELS, REGIONS = 800, 1216, 256, 512
STRIDES = (4, 8, 16, 32)

Work = Callable[[], object]
Case = tuple[str, Work, Work]


def random_boxes(count: int, per_cluster: int = 1) -> Tensor:
    """Sides of 32 to 400 pixels. The members of a cluster differ by 15% of a side, as proposals for an object do."""
    clusters = max(count // per_cluster, 1)
    member = torch.arange(count) % clusters
    sides = (32 * 12.5 ** torch.rand(clusters, 1) * (0.2 * torch.randn(clusters, 2)).exp())[member]
    frame = torch.tensor([WIDTH, HEIGHT])
    corners = torch.rand(clusters, 2)[member] * (frame - sides)
    boxes = torch.cat([corners, corners + sides], 1) + 0.15 * torch.randn(count, 4) * sides.repeat(1, 2)
    return boxes.clamp(min=0).minimum(frame.repeat(2))


def nms_cases() -> Iterator[Case]:
    sizes = [(1, 1, 0.5), (10, 5, 0.5), (100, 20, 0.5), (2000, 20, 0.5), (2000, 20, 0.7), (2000, 1, 0.7)]
    for count, per_cluster, threshold in [*sizes, (12000, 20, 0.5), (12000, 20, 0.7)]:
        arguments = random_boxes(count, per_cluster), torch.rand(count), threshold
        name = f"NMS, {count:,} {'clustered' if per_cluster > 1 else 'scattered'}, IoU {threshold}"
        yield name, partial(ops.nms, *arguments), partial(tv.nms, *arguments)

    boxes, scores = random_boxes(20000, 20).view(2, 10000, 4), torch.rand(2, 10000)
    levels = torch.arange(10000) // 2000
    yield (
        "NMS, 2 images x 5 levels x 2,000, best 2,000",
        lambda: ops.padded_nms(boxes, scores, 0.7, 2000, groups=levels),
        lambda: [tv.batched_nms(boxes[i], scores[i], levels, 0.7)[:2000] for i in range(2)],
    )
    for count, classes in ((100, 20), (5000, 80), (125000, 1200), (250000, 1200)):
        arguments = random_boxes(count, 20), torch.rand(count), torch.randint(classes, (count,)), 0.5
        name = f"Batched NMS, {count:,} boxes of {classes:,} classes"
        yield name, partial(ops.batched_nms, *arguments), partial(tv.batched_nms, *arguments)


def both_passes(
    name: str, ours: Callable[..., Tensor], peer: Callable[..., Tensor], maps: list[Tensor], layout: torch.memory_format
) -> Iterator[Case]:
    """torchvision gets its own best layout, channels first."""
    our_maps = [level.clone(memory_format=layout).requires_grad_() for level in maps]
    peer_maps = [level.clone().requires_grad_() for level in maps]

    def backward(result: Tensor, inputs: list[Tensor]) -> Work:
        return partial(torch.autograd.grad, result, inputs, torch.randn_like(result), retain_graph=True)

    yield f"{name}, forward", partial(ours, *our_maps), partial(peer, *peer_maps)
    yield f"{name}, backward", backward(ours(*our_maps), our_maps), backward(peer(*peer_maps), peer_maps)


def region_cases() -> Iterator[Case]:
    maps = [torch.randn(1, CHANNELS, HEIGHT // stride, WIDTH // stride) for stride in STRIDES]
    boxes = random_boxes(REGIONS)
    align = {"boxes": [boxes], "output_size": 7, "spatial_scale": 1 / 16, "sampling_ratio": 2}
    pool = {"boxes": [boxes], "output_size": 7, "spatial_scale": 1 / 16}
    fast, slow = torch.channels_last, torch.contiguous_format
    for name, op, settings, layout in [
        ("RoIAlign, 512 RoIs, 256 x 50 x 76", "roi_align", align, fast),
        ("RoIAlign, the same but channels first", "roi_align", align, slow),
        ("RoIAlign, 8 RoIs", "roi_align", align | {"boxes": [boxes[:8]]}, fast),
        ("RoIPool, 512 RoIs, 256 x 50 x 76", "roi_pool", pool, fast),
    ]:
        yield from both_passes(
            name, partial(getattr(ops, op), **settings), partial(getattr(tv, op), **settings), maps[2:3], layout
        )

    pooler = tv.MultiScaleRoIAlign([str(stride) for stride in STRIDES], 7, 2)
    rois, choose_levels = torch.nn.functional.pad(boxes, (1, 0)), tv.poolers.LevelMapper(2, 5)
    yield from both_passes(
        "RoIAlign, 512 RoIs, four levels",
        lambda *levels: ops.pyramid_roi_align(levels, rois, choose_levels([boxes]), [1 / s for s in STRIDES], 7, 2),
        lambda *levels: pooler(OrderedDict(zip(pooler.featmap_names, levels, strict=True)), [boxes], [(HEIGHT, WIDTH)]),
        maps,
        fast,
    )


def pyramid_anchors(height: int = HEIGHT) -> Tensor:
    shapes = torch.tensor([[-1.41, -0.71, 1.41, 0.71], [-1, -1, 1, 1], [-0.71, -1.41, 0.71, 1.41]]) * 4
    grids = [torch.cartesian_prod(torch.arange(height // s), torch.arange(WIDTH // s)).flip(1) for s in STRIDES]
    return torch.cat(
        [(grid.repeat(1, 2)[:, None] + shapes).flatten(0, 1) * s for grid, s in zip(grids, STRIDES, strict=True)]
    )


def matching_cases() -> Iterator[Case]:
    anchors, matcher = pyramid_anchors(), Matcher(0.7, 0.3, allow_low_quality_matches=True)
    for count in (7, 100):
        targets, everyone = random_boxes(count), torch.ones(1, count, dtype=torch.bool)
        yield (
            f"Matching, {len(anchors):,} anchors, {count} objects",
            partial(ops.match_boxes, anchors, targets[None], everyone, ~everyone),
            lambda targets=targets: matcher(tv.box_iou(targets, anchors)),
        )


def published_soft_nms(boxes: np.ndarray, scores: np.ndarray, variances: np.ndarray) -> list[np.ndarray]:
    """Gaussian soft-NMS with voting, as the KL-loss paper's loop over one class."""
    pool, scores, results = np.flatnonzero(scores > 0.001), scores.copy(), []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    while len(pool):
        best, others = pool[scores[pool].argmax()], boxes[pool]
        shared = (
            (np.minimum(others[:, 2:], boxes[best, 2:]) - np.maximum(others[:, :2], boxes[best, :2])).clip(0).prod(1)
        )
        overlap = shared / (areas[pool] + areas[best] - shared)
        near = overlap > 0.01
        weights = np.exp(-((1 - overlap[near, None]) ** 2) / 0.01) / variances[pool[near]]
        results.append((weights * others[near]).sum(0) / weights.sum(0))
        scores[pool] *= np.exp(-(overlap**2) / 0.5)
        pool = pool[(scores[pool] > 0.001) & (pool != best)]
    return results


def soft_nms_cases() -> Iterator[Case]:
    boxes = (random_boxes(1000, 20) + torch.randn(20, 1000, 4)).view(20, 1000, 2, 2).sort(2).values.flatten(2)
    variances = torch.rand(20, 1000, 4) * 9 + 1

    def ours(scores: Tensor) -> Tensor:
        keep, _ = ops.padded_soft_nms(boxes, scores, 1000)
        return ops.padded_variance_voting(boxes, variances, scores > 0.001, keep)

    for name, spread in (("most", 1), ("a fifth", 5)):
        scores = (spread * torch.randn(21, 1000)).softmax(0)[1:]
        arrays = [tensor.cpu().numpy() for tensor in (boxes, scores, variances)]
        yield (
            f"Soft-NMS and voting, 1,000 x 20 classes, {name} above the threshold (peer: a NumPy loop)",
            partial(ours, scores),
            lambda arrays=arrays: [published_soft_nms(*one_class) for one_class in zip(*arrays, strict=True)],
        )


def nms_work(boxes: int = 12000) -> Work:
    return partial(ops.nms, random_boxes(boxes, 20), torch.rand(boxes), 0.5)


def batched_nms_work(boxes: int = 25000, groups: int = 120) -> Work:
    return partial(ops.batched_nms, random_boxes(boxes, 20), torch.rand(boxes), torch.randint(groups, (boxes,)), 0.5)


def segments_of_boxes(segments: int, boxes: int) -> tuple[Tensor, Tensor]:
    return torch.stack([random_boxes(boxes, 20) for _ in range(segments)]), torch.rand(segments, boxes)


def padded_nms_work(boxes: int = 10000, groups: int = 5, segments: int = 2, top_k: int = 2000) -> Work:
    ids = torch.randint(groups, (boxes,))
    return partial(ops.padded_nms, *segments_of_boxes(segments, boxes), 0.7, top_k, groups=ids)


def soft_nms_work(boxes: int = 1000) -> Work:
    return partial(ops.soft_nms, random_boxes(boxes, 20), torch.rand(boxes))


def padded_soft_nms_work(boxes: int = 1000, segments: int = 20, top_k: int = 100) -> Work:
    return partial(ops.padded_soft_nms, *segments_of_boxes(segments, boxes), top_k)


def voting_work(boxes: int = 1000, segments: int = 20, kept: int = 100) -> Work:
    corners, scores = segments_of_boxes(segments, boxes)
    keep = torch.randint(boxes, (segments, kept))
    return partial(ops.padded_variance_voting, corners, torch.ones_like(corners), scores > 0, keep)


def matching_work(anchors: int = 1, targets: int = 100, images: int = 2) -> Work:
    """`anchors` counts pyramids, of an image that is so many times as tall."""
    objects, scores = segments_of_boxes(images, targets)
    return partial(ops.match_boxes, pyramid_anchors(anchors * HEIGHT), objects, scores >= 0, scores < 0)


def roi_work(op: Callable[..., Tensor], backward: bool, rois: int = REGIONS, images: int = 2) -> Work:
    """`rois` for each image, on four levels of 64 channels."""
    maps = [torch.randn(images, HEIGHT // s, WIDTH // s, 64).permute(0, 3, 1, 2).requires_grad_() for s in STRIDES]
    boxes = random_boxes(images * rois)
    rows = torch.cat([torch.arange(len(boxes))[:, None] // rois, boxes], 1)
    forward = partial(op, maps, rows, tv.poolers.LevelMapper(2, 5)([boxes]).clamp(0, 3), [1 / s for s in STRIDES], 7)
    result = forward()
    return (
        partial(torch.autograd.grad, result, maps, torch.randn_like(result), retain_graph=True) if backward else forward
    )


def growth_cases() -> Iterator[Case]:
    """Each op at its usual size, beside itself with ten times as much along one axis."""
    makers: dict[str, Callable[..., Work]] = {
        "nms": nms_work,
        "batched_nms": batched_nms_work,
        "padded_nms": padded_nms_work,
        "soft_nms": soft_nms_work,
        "padded_soft_nms": padded_soft_nms_work,
        "padded_variance_voting": voting_work,
        "match_boxes": matching_work,
    }
    for op, backward in product((ops.pyramid_roi_align, ops.pyramid_roi_pool), (False, True)):
        makers[f"{op.__name__}, {'backward' if backward else 'forward'}"] = partial(roi_work, op, backward)
    for name, make in makers.items():
        for axis, usual in signature(make).parameters.items():
            yield f"{name}: {axis} from {usual.default:,}", make(), make(**{axis: 10 * usual.default})


GROUPS = {
    "nms": nms_cases,
    "regions": region_cases,
    "matching": matching_cases,
    "soft_nms": soft_nms_cases,
    "growth": growth_cases,
}


def built_on(device: torch.device, group: str) -> Iterator[Case]:
    # The default device is set only while the inputs are made, because it slows every torch call.
    torch.manual_seed(0)
    cases = GROUPS[group]()
    while True:
        with device:
            case = next(cases, None)
        if case is None:
            return
        yield case


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args(argv)
    device = arguments.device
    on_gpu = device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    hardware = (
        torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} threads, {load_kernels().cpu}"
    )
    print(f"Ops in float32 on {hardware}\n")
    wait = partial(torch.cuda.synchronize, device) if on_gpu else lambda: None

    def timed(groups: list[str]) -> Iterator[Comparison]:
        cases = (case for group in groups for case in built_on(device, group))
        return (compare(*case, rounds=arguments.rounds, wait=wait) for case in cases)

    if against_torchvision := [group for group in arguments.only if group != "growth"]:
        print_table(timed(against_torchvision))
    if "growth" in arguments.only:
        print("\nGrowth along one axis; a ratio of 10 is linear\n")
        print_table(timed(["growth"]), peer="at ten times the size")


if __name__ == "__main__":
    main()
