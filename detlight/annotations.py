"""A data set's ground truth and a detector's output, in flat NumPy arrays. Nothing here imports torch.

Flat arrays are shared by loader workers instead of being copied. Boxes are xyxy in continuous pixels of the image.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

OBJECT_COLUMNS = ("boxes", "class_indices", "areas", "crowd", "difficult")


def offsets_of(counts: Sequence[int] | np.ndarray) -> NDArray[np.int64]:
    """Where each of several runs starts once they are joined, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def id_array(ids: Sequence[int | str]) -> np.ndarray:
    """The user's ids in the flattest array that gives them back unchanged."""
    array = np.array(ids)
    return array if array.dtype.kind != "f" and array.tolist() == list(ids) else np.array(ids, dtype=object)


@dataclass(frozen=True)
class Outlines:
    """The polygons of N objects; `outlines[n]` is a list of [K, 2] arrays of x, y, empty if object n has none."""

    points: np.ndarray
    polygon_offsets: NDArray[np.int64]  # into `points`
    object_offsets: NDArray[np.int64]  # [N + 1] into the polygons

    @classmethod
    def from_lists(cls, objects: Iterable[Sequence[np.ndarray]]) -> Self:
        objects = list(objects)
        polygons = [polygon for polygons in objects for polygon in polygons]
        return cls(
            np.concatenate([np.zeros((0, 2), np.float32), *polygons]),
            offsets_of([len(polygon) for polygon in polygons]),
            offsets_of([len(polygons) for polygons in objects]),
        )

    def __len__(self) -> int:
        return len(self.object_offsets) - 1

    def __getitem__(self, row: int) -> list[np.ndarray]:
        polygons = range(self.object_offsets[row], self.object_offsets[row + 1])
        return [self.points[self.polygon_offsets[i] : self.polygon_offsets[i + 1]] for i in polygons]

    @property
    def present(self) -> NDArray[np.bool_]:
        return np.diff(self.object_offsets) > 0

    def bounds(self) -> NDArray[np.float64]:
        """[N, 4] the box around each outline, NaN where there is none."""
        starts = self.polygon_offsets[self.object_offsets[:-1][self.present]]
        boxes = np.full((len(self), 4), np.nan)
        boxes[self.present] = np.hstack([pick.reduceat(self.points, starts) for pick in (np.minimum, np.maximum)])
        return boxes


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
    # Polygons are most of a COCO file and few runs need them, so they are read when asked for.
    read_outlines: Callable[[], Outlines] | None = None
    ignore_exif: NDArray[np.bool_] | None = None  # [I] the boxes were drawn on the pixels as stored
    angles: NDArray[np.float64] | None = None  # [I] degrees by which an image is rotated when loaded
    pixel_range: tuple[int, int] | None = None  # the 16-bit values that become black and white; None: each image's own
    category_aliases: Mapping[int | str, str] = field(default_factory=dict)  # further ids of a class, and its name
    repairs: Mapping[str, int] = field(default_factory=dict)  # how often each harmless flaw was met

    def __len__(self) -> int:
        return len(self.sizes)

    def rows(self, index: int) -> np.ndarray:
        """The objects of one image."""
        return np.arange(self.offsets[index], self.offsets[index + 1])

    @property
    def image_indices(self) -> NDArray[np.int64]:
        """[N] each object's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def ignored(self) -> NDArray[np.bool_]:
        """[N] the objects that are neither positives nor background."""
        return self.crowd | self.difficult

    def repeats(self) -> NDArray[np.bool_]:
        """[N] the objects that equal an earlier one of their image, in box, class and flags."""
        rows = np.column_stack([self.boxes, self.class_indices, self.ignored, self.image_indices])
        # Sorting by one number that mixes the columns brings equal rows together, much sooner than sorting by each.
        order = np.argsort((rows * np.sqrt([2, 3, 5, 7, 11, 13, 1e9 + 7])).sum(axis=1), kind="stable")
        repeats = np.zeros(len(rows), bool)
        repeats[order[1:]] = (np.diff(rows[order], axis=0) == 0).all(axis=1)
        return repeats

    def first_images(self, count: int) -> Self:
        return self.keep_images(np.arange(len(self)) < count)

    def keep_images(self, keep: NDArray[np.bool_]) -> Self:
        if keep.all():
            return self
        kept = self.keep_objects(keep[self.image_indices])
        columns = {name: getattr(self, name) for name in ("image_ids", "files", "sizes", "ignore_exif", "angles")}
        shortened = {name: column[keep] for name, column in columns.items() if column is not None}
        return replace(kept, offsets=offsets_of(np.diff(self.offsets)[keep]), **shortened)

    def keep_objects(self, keep: NDArray[np.bool_]) -> Self:
        if keep.all():
            return self
        return replace(
            self,
            offsets=offsets_of(keep)[self.offsets],
            read_outlines=self.read_outlines and partial(_some_outlines, self.read_outlines, np.flatnonzero(keep)),
            **{name: getattr(self, name)[keep] for name in OBJECT_COLUMNS},
        )


def _some_outlines(read: Callable[[], Outlines], rows: np.ndarray) -> Outlines:
    outlines = read()
    return Outlines.from_lists(outlines[row] for row in rows)


@dataclass(frozen=True)
class DetectionTable:
    """D detections on the images of one `Annotations`, in original pixels and in any order."""

    image_indices: NDArray[np.int64]  # [D] into the annotations' images
    class_indices: NDArray[np.int32]  # [D] into the annotations' classes
    boxes: NDArray[np.float64]  # [D, 4]
    scores: NDArray[np.float64]  # [D]
    sigmas: NDArray[np.float64] | None = None  # [D, 4] standard deviation of x1, y1, x2, y2

    def take(self, rows: np.ndarray) -> Self:
        """The rows that a list of indices or a mask selects."""
        return replace(self, **{name: column[rows] for name, column in vars(self).items() if column is not None})
