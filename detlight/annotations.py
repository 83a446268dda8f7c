"""A data set's truth and a detector's output, in flat NumPy arrays. Nothing here imports torch.

Flat arrays are shared by loader workers instead of being copied. Boxes are xyxy in continuous pixels of the image.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Annotations:
    """I images with N objects; image i owns the objects `offsets[i]:offsets[i + 1]`."""

    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]  # the user's own id of each class
    image_ids: np.ndarray  # [I], the user's own; `tolist()` gives what goes back into a file
    files: np.ndarray  # [I] strings
    sizes: NDArray[np.int32]  # [I, 2] height, width
    offsets: NDArray[np.int64]  # [I + 1]
    boxes: NDArray[np.float64]  # [N, 4]
    class_indices: NDArray[np.int32]  # [N] into `classes`
    areas: NDArray[np.float64]  # [N], which decide small, medium and large
    crowd: NDArray[np.bool_]  # [N]
    difficult: NDArray[np.bool_]  # [N]

    def __len__(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True)
class DetectionTable:
    """D detections on the images of one `Annotations`, in original pixels and in any order."""

    image_indices: NDArray[np.int64]  # [D] into the annotations' images
    class_indices: NDArray[np.int32]  # [D] into the annotations' classes
    boxes: NDArray[np.float64]  # [D, 4]
    scores: NDArray[np.float64]  # [D]
    sigmas: NDArray[np.float64] | None = None  # [D, 4] standard deviation of x1, y1, x2, y2
