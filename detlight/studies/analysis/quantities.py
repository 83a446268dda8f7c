"""What is measured on each run, and which of it the tables show."""

from collections.abc import Sequence

from detlight.errors import UserError, did_you_mean
from detlight.metrics.protocols import PROTOCOLS

# A metric; an angle, for AP at that angle; or ("class", name) or ("error", name).
Quantity = str | float | tuple[str, str]

THRESHOLDS = {f"AP{100 * each:.0f}": round(each, 2) for each in PROTOCOLS["coco"].thresholds.tolist()}
SIZES = {"APs": "small", "APm": "medium", "APl": "large"}  # in the order of COCO's area ranges
GIOU_AP, VOC_MAP = "GIoU AP", "VOC07 mAP"
METRICS = ("AP", *THRESHOLDS, *SIZES, GIOU_AP, VOC_MAP)
DEFAULT_METRICS = ("AP", "AP50", "AP75", "AP90", GIOU_AP)
PAIRED_IOU = "paired IoU"  # on the objects that both of two runs find, so it exists only as a difference

# What every run logs on the same scale, whatever its loss.
CURVES = {
    "val/AP": "Validation AP",
    "val/AP75": "Validation AP75",
    "val/edge_error": "Validation edge error (pixels)",
    "train/box_iou": "Training IoU of regressed boxes",
    "train/edge_error": "Training edge error (pixels)",
    "train/proposal_recall": "Training proposal recall",
}


def choose_metrics(names: Sequence[str] | None) -> list[str]:
    """AP, which the verdicts are about, and then `names`, however their case and spaces were typed."""

    def plain(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower()))

    known = {plain(name): name for name in METRICS}
    typed = [part for name in names or DEFAULT_METRICS for part in name.split(",") if part.strip()]
    for name in typed:
        if plain(name) not in known:
            raise UserError(f"metrics: {name!r} is not one of {', '.join(METRICS)}.{did_you_mean(name, METRICS)}")
    return list(dict.fromkeys(["AP", *(known[plain(name)] for name in typed)]))
