"""What a data set holds, and what decoding all of its images shows."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from detlight.annotations import Annotations
from detlight.data.images import load_image
from detlight.errors import UserError

PERCENTILES = {"least": 0, "5%": 5, "median": 50, "95%": 95, "most": 100}
AREA_RANGES = {"small": 32**2, "medium": 96**2, "large": np.inf}  # COCO's
LEAST_CONTRAST = 4  # grey levels
DECODING_BYTES = 4 << 30  # what all threads together may hold in pixels


@dataclass(frozen=True)
class Decoded:
    digests: dict[int, bytes]  # of the pixels, for each image that is sound
    problems: list[str]
    blank: list[int]  # images that have boxes, and yet next to no contrast


def decode_all(annotations: Annotations, threads: int) -> Decoded:
    """Decoders release the interpreter's lock, so threads use every core."""

    blank = []

    def digest(index: int) -> bytes | str:
        try:
            image = load_image(annotations, index)
        except UserError as error:
            return str(error)
        if len(annotations.rows(index)) and all(np.ptp(image[..., band]) < LEAST_CONTRAST for band in range(3)):
            blank.append(index)
        return hashlib.sha1(image.data, usedforsecurity=False).digest()

    found = np.flatnonzero(annotations.files != "").tolist()
    largest = 8 * int(annotations.sizes.prod(axis=1, dtype=np.int64).max(initial=1))
    with ThreadPoolExecutor(max(1, min(threads, DECODING_BYTES // largest))) as pool:
        results = dict(zip(found, pool.map(digest, found), strict=True))
    digests = {index: result for index, result in results.items() if isinstance(result, bytes)}
    return Decoded(digests, [result for result in results.values() if isinstance(result, str)], sorted(blank))


def shared_images(first: Decoded, second: Decoded) -> list[tuple[int, int]]:
    """Pairs of images with the same pixels, whatever their names. Both sets may be the same one."""
    places = {digest: index for index, digest in reversed(first.digests.items())}
    pairs = [(places[digest], index) for index, digest in second.digests.items() if digest in places]
    return [(one, other) for one, other in pairs if first is not second or one != other]


def describe(annotations: Annotations) -> dict[str, Any]:
    counts = np.bincount(annotations.class_indices, minlength=len(annotations.classes))
    widths, heights = (annotations.boxes[:, 2:] - annotations.boxes[:, :2]).T
    sizes = annotations.sizes[annotations.sizes.all(axis=1)]
    ranges = np.bincount(np.digitize(annotations.areas, list(AREA_RANGES.values())), minlength=len(AREA_RANGES))
    measures = {
        "box_width": widths,
        "box_height": heights,
        "box_height_over_width": heights / widths,
        "boxes_an_image": np.diff(annotations.offsets),
        "image_width": sizes[:, 1],
        "image_height": sizes[:, 0],
    }
    return {
        "images": len(annotations),
        "boxes": len(annotations.boxes),
        "classes": list(annotations.classes),
        "class_counts": dict(zip(annotations.classes, counts.tolist(), strict=True)),
        "empty_images": int((np.diff(annotations.offsets) == 0).sum()),
        "crowd_or_difficult": int(annotations.ignored.sum()),
        "box_areas": dict(zip(AREA_RANGES, ranges.tolist(), strict=False)),
        "sizes": {name: _spread(values) for name, values in measures.items() if len(values)},
        "repairs": dict(annotations.repairs),
    }


def _spread(values: np.ndarray) -> dict[str, float]:
    return dict(zip(PERCENTILES, np.percentile(values, list(PERCENTILES.values())).round(2).tolist(), strict=True))
