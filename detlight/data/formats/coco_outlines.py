"""The polygons and masks of a COCO file. They are most of it and few runs need them, so they are read apart."""

from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from detlight.annotations import Outlines
from detlight.data.decoding import MAX_PIXELS
from detlight.data.files import read_json
from detlight.errors import UserError

EXPECTED = "a COCO annotation file"


class _Mask(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: str | list[int]


class _Segmented(msgspec.Struct, gc=False):
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class _Segmentations(msgspec.Struct):
    annotations: list[_Segmented]


def read_outlines(path: Path, entries: np.ndarray) -> Outlines:
    """The polygons of these entries of `annotations`; a mask is traced along its pixels' edges."""
    objects = read_json(path, _Segmentations, EXPECTED, raw="segmentation").annotations
    decoder = msgspec.json.Decoder(list[list[float] | float] | _Mask | None, strict=False)

    def polygons(entry: int) -> list[np.ndarray]:
        try:
            shape = decoder.decode(objects[entry].segmentation) or []
            if isinstance(shape, _Mask):
                return _trace(shape)
            rings = [shape] if shape and isinstance(shape[0], float) else shape
            found = [np.array(ring, np.float64).reshape(-1, 2) for ring in rings]
        except (ValueError, OverflowError) as error:
            raise UserError(f"{path}: annotations[{entry}] has a broken segmentation: {error}") from None
        # labelme writes a rectangle as two corners, which is no outline.
        return [ring.astype(np.float32) for ring in found if len(ring) >= 3 and abs(ring).max() < 1e9]

    return Outlines.from_lists(map(polygons, entries.tolist()))


def _trace(mask: _Mask) -> list[np.ndarray]:
    from pycocotools import mask as run_lengths

    height, width = mask.size
    if not (height > 0 and width > 0 and height * width <= MAX_PIXELS):
        raise ValueError(f"the mask's size is {height} x {width}")
    encoded: Any = {"size": [height, width], "counts": mask.counts}
    if isinstance(mask.counts, list):
        if sum(mask.counts) != height * width or min(mask.counts, default=-1) < 0:
            raise ValueError("the mask's counts do not fit its size")
        encoded = run_lengths.frPyObjects(encoded, height, width)
    # A corner is set if any of its four pixels is, so that contours run through corners instead of centres.
    padded = np.pad(run_lengths.decode(encoded), 1)
    corners = np.ascontiguousarray(padded[1:, 1:] | padded[1:, :-1] | padded[:-1, 1:] | padded[:-1, :-1])
    contours, _ = cv2.findContours(corners, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return [contour[:, 0].astype(np.float32) for contour in contours]
