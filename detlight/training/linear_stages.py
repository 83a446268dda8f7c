"""R-CNN's steps after fine-tuning: an SVM and a ridge regression for each class (Girshick et al., 2014).

Both are linear in the features, so they are written into the box head's output layers.
"""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from detlight.errors import UserError
from detlight.models import BoxHead, Detector
from detlight.ops import match_boxes
from detlight.structures import Batch, RoIs

try:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import Ridge
    from sklearn.svm import LinearSVC
except ImportError as error:
    raise UserError("SVM and ridge stages need scikit-learn: pip install '.[rcnn]' in the checkout") from error

MEAN_NORM = 20.0  # one constant scales all features to this mean norm, which the penalties below assume
SVM_COST, POSITIVE_WEIGHT, BIAS_FEATURE = 0.001, 2.0, 10.0
NEGATIVE_IOU = 0.3
HARD_MARGIN, EASY_MARGIN, REFIT_AFTER = -1.0001, -1.2, 2000
RIDGE_PENALTY, RIDGE_IOU = 1000.0, 0.6


@dataclass
class MinedSVM:
    """One class's SVM, fitted on all its positives and on the negatives that it has found hard."""

    positives: np.ndarray
    negatives: list[np.ndarray] = field(default_factory=list)
    weight: np.ndarray | None = None
    bias: float = 0.0
    added: int = 0

    def mine(self, negatives: np.ndarray) -> None:
        if self.weight is not None:
            negatives = negatives[negatives @ self.weight + self.bias > HARD_MARGIN]
        self.negatives.append(negatives)
        self.added += len(negatives)
        if self.weight is None or self.added > REFIT_AFTER:
            self.refit()

    def refit(self) -> None:
        negatives = np.concatenate(self.negatives)
        if len(negatives) == 0 or len(self.positives) == 0:
            return
        svm = LinearSVC(
            loss="hinge", C=SVM_COST, class_weight={1: POSITIVE_WEIGHT}, intercept_scaling=BIAS_FEATURE, random_state=0
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm.fit(
                np.concatenate([self.positives, negatives]), np.repeat([1, 0], [len(self.positives), len(negatives)])
            )
        self.weight, self.bias = svm.coef_[0].astype(np.float32), float(svm.intercept_[0])
        self.negatives, self.added = [negatives[negatives @ self.weight + self.bias > EASY_MARGIN]], 0


@torch.no_grad()
def fit_svms(detector: Detector, batches: Iterable[Batch]) -> None:
    """Positives are the ground-truth boxes; negatives are mined from the proposals. `batches` is read twice."""
    head = _head(detector, "classifier", "svm")
    found = [
        (_embed(detector, head, image, image.boxes[image.objects])[0], image.labels[image.objects])
        for image in _images(detector, batches)
    ]
    positives, labels = (torch.cat(column).cpu().numpy() for column in zip(*found, strict=True))
    scale = _scale(positives)
    svms = {label: MinedSVM(scale * positives[labels == label]) for label in np.unique(labels).tolist()}
    for image in _images(detector, batches):
        boxes = _proposals(image)
        features = scale * _embed(detector, head, image, boxes)[0].cpu().numpy()
        for label, svm in svms.items():
            overlaps = match_boxes(boxes, image.boxes, image.objects & (image.labels == label), image.ignored)
            svm.mine(features[(torch.maximum(overlaps.iou, overlaps.ignored_cover)[0] < NEGATIVE_IOU).cpu().numpy()])
    head.classifier.weight.zero_()
    head.classifier.bias.fill_(-100.0)  # a class without an SVM is never detected
    for label, svm in svms.items():
        svm.refit()
        if svm.weight is not None:
            head.classifier.weight[label], head.classifier.bias[label] = torch.from_numpy(scale * svm.weight), svm.bias


@torch.no_grad()
def fit_box_ridge(detector: Detector, batches: Iterable[Batch]) -> None:
    """Regress from the maps of the proposals that lie close to an object of the class."""
    head = _head(detector, "regressor", "ridge")
    regressor, found = head.regressor, []
    for image in _images(detector, batches):
        boxes = _proposals(image)
        overlaps = match_boxes(boxes, image.boxes, image.objects, image.ignored)
        close = overlaps.iou[0] > RIDGE_IOU
        boxes, objects = boxes[close], overlaps.index[0, close]
        wanted = regressor.coder.encode(image.boxes[0, objects], boxes)
        found.append(
            [part.cpu() for part in (_embed(detector, head, image, boxes)[1], wanted, image.labels[0, objects])]
        )
    features, deltas, labels = (torch.cat(column).numpy() for column in zip(*found, strict=True))
    scale = _scale(features)
    for label in np.unique(labels).tolist():
        # The paper whitens the targets first, which changes nothing in a regression that is linear in them.
        ridge = Ridge(alpha=RIDGE_PENALTY).fit(scale * features[labels == label], deltas[labels == label])
        rows = slice(4 * (label - 1), 4 * label)
        regressor.deltas.weight[rows] = torch.from_numpy(scale * ridge.coef_)
        regressor.deltas.bias[rows] = torch.from_numpy(ridge.intercept_)


def _head(detector: Detector, key: str, value: str) -> BoxHead:
    if detector.rpn is not None or not isinstance(detector.head, BoxHead) or detector.config["head"].get(key) != value:
        raise UserError(f"solver: {value} needs model.rpn: null and model.head.{key}: {value}")
    return detector.head


def _images(detector: Detector, batches: Iterable[Batch]) -> Iterator[Batch]:
    for batch in batches:
        for number in range(len(batch.images)):
            yield batch.map(itemgetter(slice(number, number + 1))).to(detector.device)


def _proposals(image: Batch) -> Tensor:
    assert image.proposals is not None
    return image.proposals[image.proposals_valid]


def _embed(detector: Detector, head: BoxHead, image: Batch, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The classifier's and the regressor's features of [N, 4] boxes in one image."""
    padded = torch.cat([boxes, head.regressor.padding_box[None]])[None]  # a backbone takes no empty batch
    rois = RoIs(padded, torch.ones_like(padded[..., 0], dtype=torch.bool))
    for_classes, for_boxes = head.embed(detector.features(image), rois)
    return for_classes[0, :-1], for_boxes[0, :-1]


def _scale(features: np.ndarray) -> float:
    if len(features) == 0:
        raise UserError("no training example is left to fit: the data has no objects, or no proposal lies near one")
    return MEAN_NORM / max(float(np.linalg.norm(features, axis=1).mean()), 1e-12)
