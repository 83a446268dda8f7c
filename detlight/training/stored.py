"""Which stored features belong to a detector and a data set: those made of the same weights, code and pixels."""

from functools import partial
from typing import Any

import timm
import torch

from detlight.config import code
from detlight.config.files import flatten
from detlight.data.dataset import DetectionDataset
from detlight.digests import digest
from detlight.inference.features import Cut, StoredFeatures, is_repeatable
from detlight.models import Detector
from detlight.models.checkpoints import describe
from detlight.runs import contents

PARTS = {"body": ("backbone.body.", "backbone.mean", "backbone.std"), "backbone": ("backbone.",)}
PARTS["rpn"] = ("backbone.", "rpn.")
# How a part is trained, and what comes after the body, changes nothing that is stored.
UNRELATED = ("backbone.frozen_stride", "rpn.samples", "rpn.positive_", "rpn.negative_")
AFTER_THE_BODY = ("backbone.neck", "backbone.fpn_channels", "backbone.strides")


def stored_features(
    detector: Detector, cut: Cut | None, dataset: DetectionDataset, for_training: bool
) -> StoredFeatures | None:
    """Computes them if need be. None if there is nothing to store, or no room."""
    if cut is None or not is_repeatable(dataset):
        return None
    annotations, proposals = dataset.annotations, dataset.proposals or ()
    data = [contents.annotations_digest(annotations), contents.images_digest(annotations), annotations.angles]
    key_of = partial(_key, detector, [*data, dataset.size, annotations.pixel_range, *proposals])
    features = StoredFeatures(dataset, cut)
    return features if features.fill(detector, key_of, for_training) else None


def _key(detector: Detector, data: list[Any], cut: Cut, variety: Any) -> str:
    description = describe(detector, data[3])
    settings = flatten({part: description[part] for part in ("backbone", "rpn")[: 1 + (cut == "rpn")]})
    skipped = UNRELATED + AFTER_THE_BODY * (cut == "body")
    settings = {key: value for key, value in settings.items() if not key.startswith(skipped)}
    classes = [value for key, value in settings.items() if key.endswith("class_path") and code.is_users(value)]
    weights = [
        value.float().cpu().numpy() for name, value in description["weights"].items() if name.startswith(PARTS[cut])
    ]
    precision = torch.is_autocast_enabled(detector.device.type) and torch.get_autocast_dtype(detector.device.type)
    software = [
        code.package_digest("data", "models", "ops", "inference"),
        timm.__version__,
        *map(code.class_digest, classes),
    ]
    return digest([cut, variety, settings, detector.backbone.picks, precision, *software, *data, *weights])
