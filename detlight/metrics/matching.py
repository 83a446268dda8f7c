"""Which detection found which object: the one matcher behind every protocol."""

from ctypes import c_bool, c_int64
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from detlight.annotations import Annotations, DetectionTable
from detlight.errors import UserError
from detlight.metrics.protocols import OVERLAPS, Protocol, check_choice, detection_cap
from detlight.native import plain_library


class Outcome(IntEnum):
    FALSE_POSITIVE = 0
    TRUE_POSITIVE = 1
    IGNORED = 2  # on a crowd or a difficult object, outside the area range, or past the cap


@dataclass(frozen=True)
class Matches:
    """D detections, class by class and best first, judged in A area ranges at T thresholds against N objects."""

    protocol: Protocol
    annotations: Annotations
    rows: NDArray[np.int64]  # [D] each detection's row in the table
    image_indices: NDArray[np.int64]  # [D]
    class_indices: NDArray[np.int32]  # [D]
    ranks: NDArray[np.int64]  # [D] place among the detections of its image and class
    outcomes: NDArray[np.int8]  # [D, A, T]
    objects: NDArray[np.int64]  # [D] the match at the lowest threshold, or -1
    counted: NDArray[np.bool_]  # [N, A] whether the object has to be found

    @property
    def found(self) -> NDArray[np.bool_]:
        """[D] true positives at the lowest threshold."""
        return self.outcomes[:, 0, 0] == Outcome.TRUE_POSITIVE


def match(annotations: Annotations, table: DetectionTable, protocol: Protocol, overlap: str = "iou") -> Matches:
    check_choice("overlap", overlap, OVERLAPS)
    _check_table(table, annotations)
    if protocol.needs_cap and protocol.max_detections is None:
        protocol = replace(protocol, max_detections=detection_cap(annotations))
    rows = _rank(table, annotations)
    ranges = np.array(list(protocol.area_ranges.values()), np.float64)
    areas = annotations.areas[:, None]
    kinds = np.where(annotations.crowd, 2, annotations.difficult)  # ordinary, difficult, crowd
    matches = Matches(
        protocol,
        annotations,
        rows,
        image_indices=table.image_indices[rows].astype(np.int64),
        class_indices=table.class_indices[rows].astype(np.int32),
        ranks=np.empty(len(rows), np.int64),
        outcomes=np.empty((len(rows), len(ranges), len(protocol.thresholds)), np.int8),
        objects=np.empty(len(rows), np.int64),
        counted=(kinds == 0)[:, None] & (ranges[:, 0] <= areas) & (areas <= ranges[:, 1]),
    )
    plain_library().match_detections(
        c_int64(len(rows)),
        matches.image_indices.ctypes,
        matches.class_indices.ctypes,
        np.ascontiguousarray(table.boxes.take(rows, axis=0), np.float64).ctypes,
        c_int64(len(annotations)),
        np.ascontiguousarray(annotations.offsets, np.int64).ctypes,
        np.ascontiguousarray(annotations.class_indices, np.int32).ctypes,
        np.ascontiguousarray(annotations.boxes, np.float64).ctypes,
        kinds.astype(np.int8).ctypes,
        matches.counted.ctypes,
        c_int64(len(ranges)),
        ranges.ctypes,
        c_int64(len(protocol.thresholds)),
        np.ascontiguousarray(protocol.thresholds, np.float64).ctypes,
        c_int64(protocol.max_detections or len(rows)),
        c_bool(protocol.voc_matching),
        c_bool(overlap == "giou"),
        matches.outcomes.ctypes,
        matches.objects.ctypes,
        matches.ranks.ctypes,
    )
    return matches


def _rank(table: DetectionTable, annotations: Annotations) -> NDArray[np.int64]:
    """Rows by class, then by falling score. As in pycocotools, ties go to the lower image id, then the earlier row."""
    ids, count = annotations.image_ids, len(table.scores)
    places = np.argsort(np.argsort(ids.astype(str) if ids.dtype == object else ids))
    by_image = np.argsort(places[table.image_indices], kind="stable")
    _, score_ranks = np.unique(-table.scores[by_image], return_inverse=True)
    # Sorting one distinct integer a row is several times faster than np.lexsort on the three keys.
    keys = table.class_indices[by_image], score_ranks, np.arange(count)
    return by_image[np.sort(np.ravel_multi_index(keys, (len(annotations.classes), count, count))) % count]


def _check_table(table: DetectionTable, annotations: Annotations) -> None:
    count = len(table.scores)
    if table.boxes.shape != (count, 4) or not table.image_indices.shape == table.class_indices.shape == (count,):
        raise UserError(f"each of the {count} detections needs one image, one class and a box of four numbers")
    for kind, indices, limit in (
        ("image", table.image_indices, len(annotations)),
        ("class", table.class_indices, len(annotations.classes)),
    ):
        if count and not 0 <= indices.min() <= indices.max() < limit:
            raise UserError(f"a detection's {kind} index is not in 0..{limit - 1}")
    for kind, values in (("box", table.boxes), ("score", table.scores), ("sigma", table.sigmas)):
        if values is not None and not np.isfinite(values).all():
            image = annotations.image_ids[table.image_indices[np.argwhere(~np.isfinite(values))[0, 0]]]
            raise UserError(f"a detection on image {image} has a {kind} that is not finite; did training diverge?")
