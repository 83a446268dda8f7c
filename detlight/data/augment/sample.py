"""One image with its labels on the way to the detector, and the changes of geometry that move them together."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import cv2
import numpy as np
import shapely

from detlight.data.augment.shapes import bounds_of, cut
from detlight.data.augment.warping import Size, center_of, warp_image, warp_points
from detlight.data.images import SHARPEST_REDUCTION, resize_to
from detlight.geometry import rotate_boxes


@dataclass(frozen=True)
class Sample:
    image: np.ndarray  # uint8 [H, W, 3]
    boxes: np.ndarray  # [N, 4]
    rows: np.ndarray  # [N] each box's object in the annotations
    proposals: np.ndarray  # [P, 4]
    shapes: np.ndarray | None = None  # [N], carried only where a closed form will not give the rotated box
    slivers: np.ndarray | None = None  # [N] too little is left of the object to learn from, yet it is no background

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[0], self.image.shape[1]

    def resized(self, height: int, width: int) -> Self:
        return self._moved(resize_to(self.image, height, width), center_of((height, width)) / center_of(self.size))

    def flipped(self, horizontally: bool, vertically: bool) -> Self:
        if not (horizontally or vertically):
            return self
        image = cv2.flip(self.image, -1 if horizontally and vertically else int(horizontally))
        mirrored = np.array([horizontally, vertically])
        return self._moved(image, np.where(mirrored, -1, 1), mirrored * 2 * center_of(self.size))

    def transposed(self) -> Self:
        shapes = None if self.shapes is None else shapely.transform(self.shapes, lambda points: points[:, ::-1])
        boxes, proposals = self.boxes[:, [1, 0, 3, 2]], self.proposals[:, [1, 0, 3, 2]]
        return replace(self, image=cv2.transpose(self.image), boxes=boxes, proposals=proposals, shapes=shapes)

    def cropped(self, start: np.ndarray, end: np.ndarray) -> Self:
        """Between two corners, each x and y. Boxes are not clipped."""
        return self._moved(self.image[start[1] : end[1], start[0] : end[0]], np.ones(2), -start)

    def rotated(self, degrees: float, canvas: Size, scale: float, method: Literal["ellipse", "largest"]) -> Self:
        """Rotated and scaled about the centre, which lands on the canvas's, with a single interpolation."""
        if scale < SHARPEST_REDUCTION:
            height, width = (max(1, round(side * scale)) for side in self.size)
            return self.resized(height, width).rotated(degrees, canvas, 1, method)

        def rotate(boxes: np.ndarray) -> np.ndarray:
            centered = boxes - np.tile(center_of(self.size), 2)
            return rotate_boxes(centered, degrees, (0, 0), method) * scale + np.tile(center_of(canvas), 2)

        if self.shapes is None:
            boxes = rotate(self.boxes)
        else:
            shapes = shapely.transform(self.shapes, lambda xy: warp_points(xy, degrees, self.size, canvas, scale))
            boxes = bounds_of(cut(shapes, np.array([0, 0, canvas[1], canvas[0]])))
        image = warp_image(self.image, degrees, canvas, scale)
        return replace(self, image=image, boxes=boxes, proposals=rotate(self.proposals), shapes=None)

    def clipped(self, min_side: float) -> Self:
        """Boxes cut to the frame, without those of which next to nothing is left."""
        frame = np.tile(self.size[::-1], 2)
        boxes, proposals = self.boxes.clip(0, frame), self.proposals.clip(0, frame)
        keep, usable = ((some[:, 2:] - some[:, :2] > min_side).all(axis=1) for some in (boxes, proposals))
        shapes, slivers = (None if column is None else column[keep] for column in (self.shapes, self.slivers))
        return type(self)(self.image, boxes[keep], self.rows[keep], proposals[usable], shapes, slivers)

    def _moved(self, image: np.ndarray, scale: np.ndarray, shift: np.ndarray | float = 0) -> Self:
        def move(boxes: np.ndarray) -> np.ndarray:
            return np.sort(boxes.reshape(-1, 2, 2) * scale + shift, axis=1).reshape(-1, 4)

        shapes = None if self.shapes is None else shapely.transform(self.shapes, lambda points: points * scale + shift)
        return replace(self, image=image, boxes=move(self.boxes), proposals=move(self.proposals), shapes=shapes)
