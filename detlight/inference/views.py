"""From images to batches, in one view or, for test-time augmentation, in several flips and scales."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlight.data.images import resize_image, resized_size
from detlight.data.settings import ImageSize
from detlight.geometry import frames
from detlight.inference.switches import Options, scaled
from detlight.models.detector import Detector
from detlight.structures import SIZE_MULTIPLE, Batch, Candidates, round_up

BATCH_PIXELS = {"cpu": 2**19, "cuda": 2**22}  # on a CPU, batches pay only while they fit its cache
FLIPS: dict[str, list[tuple[int, ...]]] = {"horizontal": [(0,)], "vertical": [(1,)], "both": [(0,), (1,), (0, 1)]}


class View(NamedTuple):
    size: ImageSize
    mirrored: tuple[int, ...] = ()  # 0 for x and 1 for y


class Source(NamedTuple):
    pixels: NDArray[np.uint8]
    proposals: np.ndarray | None  # for a detector without an RPN


def views_of(size: ImageSize, options: Options) -> list[View]:
    """The first is not mirrored, and is nearest to `size`."""
    if not options.tta:
        return [View(size)]
    scales = sorted(set(options.tta_scales), key=lambda scale: abs(scale - 1))
    return [View(scaled(size, scale), axes) for scale in scales for axes in [(), *FLIPS.get(options.tta_flips, [])]]


def detect_in_views(detector: Detector, sources: Sequence[Source], views: Sequence[View]) -> list[dict[str, Tensor]]:
    """Each image's detections. The candidates of all views go through NMS, and any voting, together."""
    found: dict[int, dict[str, Tensor]] = {}
    for indices in _plan(sources, views, BATCH_PIXELS[detector.device.type]):
        batches = [_batch([sources[index] for index in indices], view).to(detector.device) for view in views]
        if len(views) == 1:
            detections = detector.predict(batches[0])
        else:
            each = [
                _restored(detector.candidates(batch), view, batch, batches[0])
                for view, batch in zip(views, batches, strict=True)
            ]
            pooled = [torch.cat(column, dim=1) for column in zip(*each, strict=True) if column[0] is not None]
            detections = detector.postprocess(Candidates(*pooled), batches[0])
        found.update(zip(indices, detections.to("cpu").to_lists(), strict=True))
    return [found[index] for index in range(len(sources))]


def _plan(sources: Sequence[Source], views: Sequence[View], most_pixels: int) -> list[list[int]]:
    """The images of a batch have the same padded shapes, so that no result depends on the others."""
    groups = defaultdict(list)
    for index, (height, width, _) in enumerate(source.pixels.shape for source in sources):
        sizes = [resized_size(height, width, view.size.short_side, view.size.long_side) for view in views]
        groups[tuple(tuple(round_up(side, SIZE_MULTIPLE) for side in size) for size in sizes)].append(index)
    plan = []
    for shapes, group in groups.items():
        count = max(1, most_pixels // max(height * width for height, width in shapes))
        plan += [group[start : start + count] for start in range(0, len(group), count)]
    return plan


def _batch(sources: Sequence[Source], view: View) -> Batch:
    images, targets = [], []
    for pixels, proposals in sources:
        image = torch.tensor(resize_image(pixels, view.size.short_side, view.size.long_side))
        target = {"original_size": torch.tensor(pixels.shape[:2]), "seed": torch.tensor(0)}
        if proposals is not None:
            frame = frames(torch.tensor([image.shape[:2]]))[0]
            boxes = torch.from_numpy(proposals) * (frame / frames(target["original_size"][None])[0])
            target["proposals"] = _mirrored_boxes(boxes, view, frame)
        images.append((image.flip([1 - axis for axis in view.mirrored]) if view.mirrored else image).permute(2, 0, 1))
        targets.append(target)
    return Batch.from_lists(images, targets)


def _restored(candidates: Candidates, view: View, batch: Batch, first: Batch) -> Candidates:
    """In the pixels of the first view."""
    frame = frames(batch.sizes)[:, None]
    scale = frames(first.sizes)[:, None] / frame
    sigmas = None if candidates.sigmas is None else candidates.sigmas[..., _edges(view)] * scale
    return Candidates(candidates.scores, _mirrored_boxes(candidates.boxes, view, frame) * scale, sigmas)


def _mirrored_boxes(boxes: Tensor, view: View, frame: Tensor) -> Tensor:
    is_mirrored = torch.tensor([edge % 2 in view.mirrored for edge in range(4)], device=boxes.device)
    return (frame - boxes[..., _edges(view)]).where(is_mirrored, boxes)


def _edges(view: View) -> list[int]:
    """Which edge takes the place of x1, y1, x2 and y2."""
    return [(edge + 2) % 4 if edge % 2 in view.mirrored else edge for edge in range(4)]
