"""Rotating an image about its centre onto the centre of a canvas. Sizes are (height, width)."""

import math

import cv2
import numpy as np

Size = tuple[int, ...]


def rotated_size(size: Size, degrees: float) -> tuple[int, int]:
    """The smallest canvas that holds the whole rotated image."""
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    height, width = size
    slack = 1e-6  # a right angle's cosine is not quite 0
    return math.ceil(height * cos + width * sin - slack), math.ceil(width * cos + height * sin - slack)


def center_of(size: Size) -> np.ndarray:
    return np.array([size[1], size[0]]) / 2


def warp_points(points: np.ndarray, degrees: float, size: Size, canvas: Size, scale: float = 1) -> np.ndarray:
    return (points - center_of(size)) @ _rotation(degrees, scale).T + center_of(canvas)


def warp_image(image: np.ndarray, degrees: float, canvas: Size, scale: float = 1) -> np.ndarray:
    """The border is black: a mirrored one would show objects that have no label."""
    # OpenCV counts from the centre of the first pixel, and boxes from its corner.
    shift = warp_points(np.full(2, 0.5), degrees, image.shape[:2], canvas, scale) - 0.5
    return cv2.warpAffine(image, np.column_stack([_rotation(degrees, scale), shift]), (canvas[1], canvas[0]))


def _rotation(degrees: float, scale: float) -> np.ndarray:
    return cv2.getRotationMatrix2D((0, 0), float(degrees), scale)[:, :2]
