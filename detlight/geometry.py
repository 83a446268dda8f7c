"""Box arithmetic. Boxes are [..., 4] xyxy in continuous pixels, with y pointing down."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from detlight.errors import UserError

EPSILON = 1e-7  # keeps the overlap of two empty boxes at 0 instead of NaN

Array = TypeVar("Array", Tensor, np.ndarray)


def corners(boxes: Array) -> Sequence[Array]:
    """The top left and the bottom right, [..., 2] each."""
    return boxes.split(2, dim=-1) if isinstance(boxes, Tensor) else (boxes[..., :2], boxes[..., 2:])


def box_sizes(boxes: Array) -> Array:
    """Width and height."""
    first, last = corners(boxes)
    return last - first


def box_centers(boxes: Array) -> Array:
    first, last = corners(boxes)
    return first + 0.5 * (last - first)


def boxes_around(centers: Array, sizes: Array) -> Array:
    half = 0.5 * sizes
    return _library(centers).concatenate([centers - half, centers + half], axis=-1)


def box_areas(boxes: Tensor) -> Tensor:
    """Zero for a box that is inside out."""
    width, height = box_sizes(boxes).clamp(min=0).unbind(-1)
    return width * height


def frames(image_sizes: Tensor) -> Tensor:
    """[B, 2] height and width -> [B, 1, 4] width, height, width, height, to clip or scale [B, N, 4] boxes."""
    return image_sizes.flip(-1).repeat(1, 2)[:, None]


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip [B, N, 4] boxes to their images."""
    return torch.minimum(boxes.clamp(min=0), frames(image_sizes))


def enclosing_boxes(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([torch.minimum(a[..., :2], b[..., :2]), torch.maximum(a[..., 2:], b[..., 2:])], dim=-1)


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of each box in `a` with its partner in `b`."""
    intersection, union = _intersection_and_union(a, b)
    return intersection / (union + EPSILON)


def paired_giou(a: Tensor, b: Tensor) -> Tensor:
    """IoU less the share of the enclosing box that neither box covers."""
    intersection, union = _intersection_and_union(a, b)
    enclosure = box_areas(enclosing_boxes(a, b))
    return intersection / (union + EPSILON) - (enclosure - union) / (enclosure + EPSILON)


def rotate_points(points: Array, degrees: float, center: Sequence[float] | Array) -> Array:
    """Rotate [..., 2] points anticlockwise on screen about `center` (x, y)."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    center_x, center_y = float(center[0]), float(center[1])
    x, y = points[..., 0] - center_x, points[..., 1] - center_y
    return _library(points).stack([center_x + x * cos + y * sin, center_y - x * sin + y * cos], axis=-1)


def rotate_boxes(
    boxes: Array, degrees: float, center: Sequence[float] | Array, method: Literal["ellipse", "largest"] = "ellipse"
) -> Array:
    """Upright labels for an image rotated anticlockwise on screen about `center` (x, y).

    "ellipse" bounds the rotated ellipse inscribed in each box (Kalra et al., 2021); "largest" bounds the rotated box.
    """
    library = _library(boxes)
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]
    if method not in ("ellipse", "largest"):
        raise UserError(f"method must be 'ellipse' or 'largest', not {method!r}")
    combine = library.hypot if method == "ellipse" else library.add
    sizes = library.stack([combine(width * cos, height * sin), combine(width * sin, height * cos)], axis=-1)
    return boxes_around(rotate_points(box_centers(boxes), degrees, center), sizes)


def _intersection_and_union(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    shared = torch.cat([torch.maximum(a[..., :2], b[..., :2]), torch.minimum(a[..., 2:], b[..., 2:])], dim=-1)
    intersection = box_areas(shared)
    return intersection, box_areas(a) + box_areas(b) - intersection


def _library(array: Tensor | np.ndarray) -> Any:
    return torch if isinstance(array, Tensor) else np
