"""Angles for training, and rotated test sets whose ground truth is recomputed from outlines (Kalra et al., 2021)."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from detlight.annotations import Annotations, Outlines
from detlight.data.augment.warping import rotated_size, warp_points
from detlight.data.settings import Rotation
from detlight.errors import UserError

MAX_STRAY_OUTLINES = 0.1  # the share that may lie far from their boxes


def draw_angle(rotation: Rotation, random: Generator) -> float:
    angle = random.uniform(*rotation.range) if rotation.range else random.normal(0, rotation.sigma)
    return float(angle) if random.random() < rotation.probability else 0.0


def outlines_of(annotations: Annotations, purpose: str) -> Outlines:
    outlines = annotations.read_outlines() if annotations.read_outlines else None
    if outlines is None or not outlines.present.any():
        raise UserError(f"{purpose} needs outlines (COCO polygons or masks), and this data has only boxes")
    boxes, judged = annotations.boxes, outlines.present & ~annotations.crowd
    strays = judged & (abs(outlines.bounds() - boxes) > 2 + np.tile(boxes[:, 2:] - boxes[:, :2], 2) / 2).any(axis=1)
    if strays.sum() > MAX_STRAY_OUTLINES * judged.sum():
        raise UserError(
            f"{annotations.files[annotations.image_indices[strays.argmax()]]}: {purpose} needs outlines that match the "
            f"boxes, and {strays.sum()} of {judged.sum()} do not; are they normalised, or from before a resize?"
        )
    return outlines


def rotated_test_set(annotations: Annotations, degrees: float) -> Annotations:
    """The same images, rotated anticlockwise on a canvas that holds them whole, with boxes around the outlines."""
    if not np.isfinite(degrees) or annotations.angles is not None:
        raise UserError(f"a test set is rotated once, by a finite angle; got {degrees}")
    outlines = outlines_of(annotations, "a rotated test set")
    owners = annotations.image_indices
    lacking = ~outlines.present & ~annotations.crowd
    if lacking.any():
        raise UserError(
            f"{annotations.files[owners[lacking.argmax()]]}: a rotated test set needs every object's outline, "
            f"and {lacking.sum()} of {len(lacking)} objects have only a box"
        )
    sizes = annotations.sizes.tolist()
    canvases = [rotated_size(size, degrees) for size in sizes]
    objects = []
    for row, index in enumerate(owners):
        polygons = outlines[row] or [annotations.boxes[row, [[0, 1], [2, 1], [2, 3], [0, 3]]]]
        objects.append([warp_points(polygon, degrees, sizes[index], canvases[index]) for polygon in polygons])
    rotated = Outlines.from_lists(objects)
    return replace(
        annotations,
        sizes=np.array(canvases, np.int32),
        boxes=rotated.bounds(),
        angles=np.full(len(annotations), float(degrees)),
        read_outlines=partial(Outlines, **vars(rotated)),
    )
