"""What a label stands for while an image is cut and rotated, as arrays of shapely geometries."""

from collections.abc import Sequence

import numpy as np
import shapely

_STEPS = np.linspace(0, 2 * np.pi, 128, endpoint=False)  # its bounds are within 0.03% of the ellipse's
_CIRCLE = np.stack([np.cos(_STEPS), np.sin(_STEPS)], axis=1)


def rectangles(boxes: np.ndarray) -> np.ndarray:
    return shapely.box(*boxes.T)


def ellipses(boxes: np.ndarray) -> np.ndarray:
    starts, ends = boxes[:, None, :2], boxes[:, None, 2:]
    return shapely.polygons((starts + ends) / 2 + _CIRCLE * (ends - starts) / 2)


def outlined(boxes: np.ndarray, outlines: Sequence[list[np.ndarray]]) -> np.ndarray:
    """An object that has no outline is taken for an ellipse."""
    shapes = ellipses(boxes)
    if polygons := [polygon for polygons in outlines for polygon in polygons]:
        owners, rings = (np.repeat(np.arange(len(runs)), list(map(len, runs))) for runs in (outlines, polygons))
        parts = shapely.polygons(shapely.linearrings(np.concatenate(polygons), indices=rings))
        shapely.multipolygons(parts, indices=owners, out=shapes)
    return shapes


def cut(shapes: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """The part of each shape that lies in its box, or in one box for all."""
    boxes, bounds = np.broadcast_to(boxes, (len(shapes), 4)), shapely.bounds(shapes)
    crossing = ((bounds[:, :2] < boxes[:, :2] - 1e-3) | (bounds[:, 2:] > boxes[:, 2:] + 1e-3)).any(axis=1)
    if not crossing.any():
        return shapes
    parts = shapes.copy()
    # Drawn outlines often cross themselves.
    parts[crossing] = shapely.intersection(shapely.make_valid(shapes[crossing]), rectangles(boxes[crossing]))
    return parts


def bounds_of(shapes: np.ndarray) -> np.ndarray:
    """[N, 4], with no area where nothing is left of a shape."""
    return np.nan_to_num(shapely.bounds(shapes))
