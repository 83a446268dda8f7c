"""Colour jitter as one affine map of RGB, which takes a single pass over the pixels."""

import cv2
import numpy as np
from numpy.random import Generator

from detlight.data.settings import ColorJitter

LUMA = np.array([0.299, 0.587, 0.114])
GREY_AXIS = np.full(3, 3**-0.5)


def jitter_colors(image: np.ndarray, jitter: ColorJitter, random: Generator) -> np.ndarray:
    *changes, degrees = random.uniform(-1, 1, 4) * [jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue]
    brightness, contrast, saturation = 1 + np.array(changes)
    hue, _ = cv2.Rodrigues(GREY_AXIS * np.radians(degrees))
    matrix = contrast * (saturation * np.eye(3) + (1 - saturation) * LUMA) @ hue
    offset = (1 - contrast) * LUMA @ cv2.mean(image)[:3]
    return cv2.transform(image, brightness * np.column_stack([matrix, np.full(3, offset)]))
