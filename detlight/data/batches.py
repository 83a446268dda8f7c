"""Which images go into a batch together."""

from collections import defaultdict

import numpy as np

from detlight.annotations import Annotations
from detlight.data.images import resized_size
from detlight.data.settings import ImageSize
from detlight.structures import SIZE_MULTIPLE, round_up

ASPECT_EDGES = (0.7, 0.9, 1.1, 1.42)  # width over height; they part 2:3, 3:4, 1:1, 4:3 and 3:2


def training_batches(annotations: Annotations, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """[steps, batch_size] image indices. Images of a like aspect ratio go together, so that little is padding.

    Every image comes once, and the last batch is filled up with repeats, so every epoch has the same number of steps.
    """
    random = np.random.default_rng([seed, epoch])
    groups = _aspect_groups(annotations)
    order = random.permutation(len(annotations))
    order = order[np.argsort(groups[order], kind="stable")]
    repeats = np.resize(order[::-1], -len(order) % batch_size)
    return random.permutation(np.concatenate([order, repeats]).reshape(-1, batch_size))


def evaluation_batches(annotations: Annotations, size: ImageSize, batch_size: int) -> list[list[int]]:
    """Every image once. A batch has one padded shape, so that a result never depends on its batch mates."""
    groups = defaultdict(list)
    for index, (height, width) in enumerate(annotations.sizes.tolist()):
        resized = resized_size(height, width, size.short_side, size.long_side)
        groups[tuple(round_up(side, SIZE_MULTIPLE) for side in resized)].append(index)
    return [
        group[start : start + batch_size] for group in groups.values() for start in range(0, len(group), batch_size)
    ]


def canvas_sizes(annotations: Annotations, size: ImageSize) -> np.ndarray:
    """[I, 2] one padded shape for all the images that may share a training batch, near their usual resized one."""
    groups, canvases = _aspect_groups(annotations), np.zeros((len(annotations), 2), np.int64)
    for group in np.unique(groups):
        heights, widths = annotations.sizes[groups == group].T
        usual = np.argsort(widths / heights)[len(widths) // 2]
        resized = resized_size(heights[usual], widths[usual], size.short_side, size.long_side)
        canvases[groups == group] = [max(1, round(side / SIZE_MULTIPLE)) * SIZE_MULTIPLE for side in resized]
    return canvases


def _aspect_groups(annotations: Annotations) -> np.ndarray:
    return np.digitize(annotations.sizes[:, 1] / annotations.sizes[:, 0], ASPECT_EDGES)
