"""The rules of each benchmark, as data for the one matcher."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from detlight.annotations import Annotations
from detlight.errors import UserError, did_you_mean

ALL_AREAS = {"": (0.0, np.inf)}
OVERLAPS = {"iou": "IoU", "giou": "GIoU"}
COCO_CAP = 100
MOST_OBJECTS_IN_COCO = 93  # in one image of train2017


@dataclass(frozen=True)
class Protocol:
    title: str
    thresholds: np.ndarray  # the overlaps that make a match, ascending
    recall_levels: np.ndarray  # where precision is read
    all_points: bool = False  # AP is the area under the whole curve, not the mean over `recall_levels`
    voc_matching: bool = False  # a match needs more than the threshold, and there is no second-best object
    max_detections: int | None = None  # for each image and class
    needs_cap: bool = False  # without `max_detections`, the matcher takes `detection_cap`
    area_ranges: dict[str, tuple[float, float]] = field(default_factory=ALL_AREAS.copy)  # by suffix, as in "APs"


# The levels and thresholds are computed as the benchmarks' own code does, since their rounding shows in the result.
PROTOCOLS = {
    "coco": Protocol(
        "COCO",
        thresholds=np.linspace(0.5, 0.95, 10),
        recall_levels=np.linspace(0, 1, 101),
        needs_cap=True,
        area_ranges=ALL_AREAS | {"s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, np.inf)},
    ),
    "voc07": Protocol("VOC07 11-point", np.array([0.5]), np.arange(0, 1.1, 0.1), voc_matching=True),
    "voc12": Protocol("VOC12 all-point", np.array([0.5]), np.linspace(0, 1, 101), all_points=True, voc_matching=True),
}


def detection_cap(annotations: Annotations) -> int:
    """How many detections per image this data needs: COCO's 100, or for denser data twice its most crowded image."""
    most = int(np.diff(annotations.offsets).max(initial=0))
    return COCO_CAP if most <= MOST_OBJECTS_IN_COCO else COCO_CAP * math.ceil(2 * most / COCO_CAP)


def check_choice(kind: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise UserError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}.{did_you_mean(name, choices)}")
