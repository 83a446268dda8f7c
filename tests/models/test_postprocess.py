import math

import pytest
import torch

from detlight.models import Postprocessor
from detlight.structures import Batch, Candidates

# Two boxes of one class with IoU 0.9, in an image that was shrunk to a half in width and a quarter in height.
CANDIDATES = Candidates(
    scores=torch.tensor([[[0.01, 0.9], [0.01, 0.8]]]),
    boxes=torch.tensor([[0.0, 0, 20, 10], [0, 0, 18, 10]])[None, :, None].expand(1, 2, 2, 4),
    sigmas=torch.tensor([2.0, 1.0])[None, :, None, None].expand(1, 2, 2, 4),
)
BATCH = Batch.from_lists([torch.zeros(3, 32, 32)], [{"original_size": torch.tensor([128, 64])}])


def detect(**settings):
    return Postprocessor(**settings)(CANDIDATES, BATCH).to_lists()[0]


def test_boxes_and_sigmas_come_back_in_original_pixels():
    found = detect()
    assert found["labels"].tolist() == [2]
    assert found["boxes"].tolist() == [[0, 0, 40, 40]]
    assert found["sigmas"].tolist() == [[4, 8, 4, 8]]


@pytest.mark.parametrize(("method", "decay"), [("linear", 0.1), ("gaussian", math.exp(-0.81 / 0.5))])
def test_soft_nms_reports_decayed_scores(method, decay):
    assert detect(nms=method)["scores"].tolist() == pytest.approx([0.9, 0.8 * decay], rel=1e-5)


def test_a_suppressed_box_votes_by_its_overlap_and_certainty():
    own, other = 1 / 2**2, math.exp(-(0.1**2) / 0.01) / 1**2
    right = (20 * own + 18 * other) / (own + other)
    assert detect(voting=True)["boxes"][0].tolist() == pytest.approx([0, 0, 2 * right, 40], rel=1e-5)
