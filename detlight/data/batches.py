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
    groups = np.digitize(annotations.sizes[:, 1] / annotations.sizes[:, 0], ASPECT_EDGES)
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
