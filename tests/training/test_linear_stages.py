import numpy as np
import pytest
import torch
from sklearn.svm import LinearSVC

from detlight.errors import UserError
from detlight.geometry import paired_iou
from detlight.structures import Batch, RoIs
from detlight.training import linear_stages
from tests.models.tiny import random_boxes, tiny_detector


def test_mining_finds_the_svm_of_all_negatives_while_keeping_few(monkeypatch):
    monkeypatch.setattr(linear_stages, "REFIT_AFTER", 100)
    random = np.random.default_rng(0)
    positives, negatives = (5 * random.normal(mean, 1, (count, 16)) for mean, count in ((0.6, 300), (-0.6, 6000)))
    mined = linear_stages.MinedSVM(positives)
    for image in np.split(negatives, 30):
        mined.mine(image)
    mined.refit()
    whole = LinearSVC(loss="hinge", C=0.001, class_weight={1: 2}, intercept_scaling=10, max_iter=10_000)
    whole.fit(np.concatenate([positives, negatives]), np.repeat([1, 0], [300, 6000]))
    assert np.linalg.norm(mined.weight - whole.coef_[0]) < 0.05 * np.linalg.norm(whole.coef_)
    assert len(mined.negatives[0]) < 1000


def coloured_square(label):
    """A red or green square, with 40 proposals near it and 20 anywhere."""
    image, box = torch.zeros(3, 64, 64), torch.tensor([16.0, 16, 40, 40]) + torch.randint(12, (2,)).tile(2)
    x1, y1, x2, y2 = box.int()
    image[label - 1, y1:y2, x1:x2] = 1
    proposals = torch.cat([box + 2 * torch.randn(40, 4), random_boxes(20, 64, 64)])
    return Batch.from_lists([image], [{"boxes": box[None], "labels": torch.tensor([label]), "proposals": proposals}])


def test_svms_name_the_class_and_ridge_tightens_the_box():
    head = {"features": "warp", "size": 4, "hidden": (), "classifier": "svm", "regressor": "ridge"}
    detector = tiny_detector(backbone={"strides": (4,), "fpn_channels": None}, rpn=None, head=head).eval()
    batches = [coloured_square(1 + number % 2) for number in range(60)]
    linear_stages.fit_svms(detector, batches)
    linear_stages.fit_box_ridge(detector, batches)
    for label in (1, 2):
        batch = coloured_square(label)
        near = RoIs(batch.proposals[:, :40], batch.proposals_valid[:, :40])
        scores, boxes, _ = detector.head.candidates(detector.features(batch), near, batch)
        assert (scores.argmax(-1) == label - 1).all()
        assert scores[..., 2].max() < 1e-6  # the class without examples
        before, after = (paired_iou(each, batch.boxes[0, 0]).mean() for each in (near.boxes, boxes[:, :, label - 1]))
        assert after > before + 0.05


def test_a_solver_names_the_setting_that_it_needs():
    with pytest.raises(UserError, match=r"model\.head\.classifier: svm"):
        linear_stages.fit_svms(tiny_detector(rpn=None), [])
