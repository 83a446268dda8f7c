"""What a checkpoint holds, what reading one may do, and starting from one."""

import json
import pickle
import tarfile
from copy import deepcopy

import pytest
import torch

import detlight
from detlight.models.checkpoints import read_checkpoint, upgrade_weights
from tests.models.tiny import random_batch, tiny_detector


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version_1")
    with tarfile.open("tests/released/version_1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("fast", [True, False])
def test_a_checkpoint_of_version_1_gives_the_detections_that_it_gave(released, fast):
    predictor = detlight.load(released / "finished/checkpoints/last.ckpt", "cpu", fast=fast)
    stored = json.loads((released / "finished/detections.json").read_text())
    for image in json.loads((released / "photos/labels.json").read_text())["images"]:
        found = predictor(released / "photos" / image["file_name"])
        rows = [row for row in stored if row["image_id"] == image["id"]]
        assert found.scores.tolist() == pytest.approx([row["score"] for row in rows], abs=1e-4)
        corners = torch.tensor([[x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in rows)])
        torch.testing.assert_close(found.boxes, corners.view(-1, 4), atol=0.01, rtol=0)
    assert len(stored) > 50


def test_version_1_s_weights_get_today_s_names_in_the_same_order(released):
    path = released / "finished/checkpoints/last.ckpt"
    names = list(detlight.load(path).detector.state_dict())
    upgraded = upgrade_weights(read_checkpoint(path)["state_dict"])
    assert list(upgraded) == [f"{owner}.{name}" for owner in ("detector", "average") for name in names]
    assert list(upgrade_weights(upgraded)) == list(upgraded)


@pytest.mark.parametrize("changes", [{}, {"rpn": None, "backbone": {"strides": (8,)}, "head": {"features": "warp"}}])
def test_a_copy_shares_nothing_with_its_original(changes):
    detector, batch = tiny_detector(**changes), random_batch(proposals=8)
    expected, copies = detector.loss(batch), [deepcopy(detector), pickle.loads(pickle.dumps(detector))]
    for value in detector.state_dict().values():
        value.zero_()
    for copy in copies:
        torch.testing.assert_close(copy.loss(batch), expected, rtol=0, atol=0)
