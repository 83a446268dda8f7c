"""How many proposals and detections per image a data set calls for. Nothing here imports torch."""

from dataclasses import replace
from typing import Any

import numpy as np

from detlight.annotations import Annotations, offsets_of
from detlight.config.files import flatten
from detlight.metrics.protocols import detection_cap

PROPOSALS_PER_DETECTION, PROPOSALS_PER_OBJECT = 5, 3
USUAL = {"postprocess.max_detections": 100, "rpn.test_candidates": 1000, "rpn.test_proposals": 1000}


def automatic_caps(description: dict[str, Any]) -> list[str]:
    """Those that nobody had set for this checkpoint. Of one that does not say, those that are at their usual values."""
    if "automatic" in description:
        return [key for key in USUAL if f"model.{key}" in description["automatic"]]
    values = flatten({part: description[part] for part in ("rpn", "postprocess")})
    return [key for key, value in USUAL.items() if values.get(key) == value]


def caps_for(*data_sets: Annotations, tile: int | None = None) -> dict[str, int]:
    """By dotted key under `model`. COCO's and VOC's own data get the usual 100 detections from 1,000 proposals."""
    detections = max(detection_cap(_by_tile(each, tile) if tile else each) for each in data_sets)
    proposals = max(USUAL["rpn.test_proposals"], PROPOSALS_PER_DETECTION * detections)
    return {"postprocess.max_detections": detections, "rpn.test_candidates": proposals, "rpn.test_proposals": proposals}


def least_caps(*data_sets: Annotations, tile: int | None = None) -> dict[str, int]:
    """For a detector whose numbers of proposals were fitted to its data: under the usual ones, unless this is dense."""
    caps = caps_for(*data_sets, tile=tile)
    if caps["postprocess.max_detections"] > USUAL["postprocess.max_detections"]:
        return caps
    most = max(int(np.diff((_by_tile(each, tile) if tile else each).offsets).max(initial=0)) for each in data_sets)
    return caps | dict.fromkeys(("rpn.test_candidates", "rpn.test_proposals"), PROPOSALS_PER_OBJECT * most)


def _by_tile(annotations: Annotations, tile: int) -> Annotations:
    """For counting only: each tile stands in the place of an image."""
    places = np.column_stack([annotations.image_indices, annotations.boxes[:, :2] // tile])
    return replace(annotations, offsets=offsets_of(np.unique(places, axis=0, return_counts=True)[1]))
