"""How many proposals and detections per image a data set calls for. Nothing here imports torch."""

from detlight.annotations import Annotations
from detlight.metrics.protocols import detection_cap

FEWEST_PROPOSALS, PROPOSALS_PER_DETECTION = 1000, 5


def caps_for(*data_sets: Annotations) -> dict[str, int]:
    """By dotted key under `model`. COCO's and VOC's own data get the usual 100 detections from 1,000 proposals."""
    detections = max(map(detection_cap, data_sets))
    proposals = max(FEWEST_PROPOSALS, PROPOSALS_PER_DETECTION * detections)
    return {"postprocess.max_detections": detections, "rpn.test_candidates": proposals, "rpn.test_proposals": proposals}
