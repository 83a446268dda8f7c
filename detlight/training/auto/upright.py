"""Whether photos have an up and a down. Those from above or through a microscope have none."""

import cv2
import numpy as np

from detlight.annotations import Annotations
from detlight.data.images import load_image

LEAST_IMAGES, MOST_IMAGES = 30, 200
SIDE, BANDS = 96, 4
# For the two `_signs_of_gravity`. The photos of each of VOC's 20 classes exceed the first, and most the second too.
LIMITS = 0.05, 0.25


def may_be_upright(annotations: Annotations) -> bool:
    """True in doubt, since a wrong flip costs more than a right one gains."""
    if len(annotations) < LEAST_IMAGES:
        return True
    indices = np.unique(np.linspace(0, len(annotations) - 1, MOST_IMAGES).astype(int))
    signs = np.array([_signs_of_gravity(load_image(annotations, index)) for index in indices])
    return bool((np.abs(signs.mean(axis=0)) + signs.std(axis=0) / np.sqrt(len(signs)) > LIMITS).any())


def _signs_of_gravity(image: np.ndarray) -> tuple[float, float]:
    """How far level and plumb edges outweigh slanted ones, and vertical changes outweigh horizontal ones."""
    side = min(image.shape[:2])
    top, left = (np.array(image.shape[:2]) - side) // 2
    square = cv2.resize(image[top : top + side, left : left + side], (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    down, across = np.gradient(square.mean(axis=2))
    strength = np.hypot(down, across)
    alignment = (strength * np.cos(4 * np.arctan2(down, across))).sum() / (strength.sum() + 1)
    cells = cv2.resize(square.astype(np.float32), (BANDS, BANDS), interpolation=cv2.INTER_AREA)
    vertical, horizontal = (np.square(np.diff(cells, axis=axis)).sum() + 1 for axis in (0, 1))
    return alignment, np.log(vertical / horizontal)
