"""What to tell the user before a run trains, if its settings do not suit its data."""

from collections.abc import Iterator

import numpy as np

from detlight.annotations import Annotations
from detlight.config.files import Config
from detlight.data.settings import ImageSize
from detlight.reports.anchor_coverage import anchor_coverage

MOST_IMAGES = 2000  # enough to judge by
TINY_SIDE = 6  # pixels
WORTH_SAYING = 0.15  # as a share of the boxes


def advice_for(config: Config, train: Annotations, val: Annotations | None) -> Iterator[str]:
    model, size, some = config["model"], ImageSize(**config["data"]["size"]), train.first_images(MOST_IMAGES)
    some = some.keep_objects(~some.ignored)
    if not len(some.boxes):
        return
    scales = ([size.short_side, size.long_side] / np.sort(some.sizes, axis=1)).min(axis=1)[some.image_indices]
    sides = np.sqrt((some.boxes[:, 2:] - some.boxes[:, :2]).prod(axis=1)) * scales
    if (tiny := np.mean(sides < TINY_SIDE)) > WORTH_SAYING:
        yield (
            f"{tiny:.0%} of the boxes are under {TINY_SIDE} pixels after resizing, and will hardly be found. Raise "
            "data.size.short_side and long_side; for very large images, train on crops with "
            "data.augmentation.scale_jitter.canvas."
        )
    rpn = model["rpn"] or {}
    if {"anchor_sizes", "aspect_ratios", "positive_iou", "negative_iou"} <= rpn.keys():
        counts = anchor_coverage(some, size, model["backbone"]["strides"], rpn)
        if (unmatched := counts["unmatched"] / len(sides)) > WORTH_SAYING:
            yield (
                f"{unmatched:.0%} of the boxes match no anchor (IoU under {rpn['negative_iou']:g}). "
                "Set model.rpn.anchor_sizes and model.rpn.aspect_ratios to auto."
            )
    crowd = int(np.diff((val or train).offsets).max())
    caps = {"model.rpn.test_proposals": rpn, "model.postprocess.max_detections": model["postprocess"]}
    for key, section in caps.items():
        if section.get(key.rpartition(".")[2], crowd) < crowd:
            yield f"An image has {crowd:,} objects, more than {key} allows. Raise that, or set it to auto."
