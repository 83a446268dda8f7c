import math

import pytest
import torch
import torchvision.ops as tv
from torch.testing import assert_close

from detlight import ops
from detlight.errors import UserError
from tests.ops import references
from tests.ops.references import AWKWARD_BOXES, BROKEN_BOXES, INF, NAN, random_boxes, random_scores

METHODS = ["hard", "linear", "gaussian"]


@pytest.mark.parametrize(("method", "factor"), [("linear", 0.5), ("gaussian", math.exp(-0.25 / 0.5))])
def test_worked_example_is_reordered_by_decayed_scores(device, method, factor):
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5], [50, 50, 60, 60]], device=device)
    keep, scores = ops.soft_nms(boxes, torch.tensor([0.9, 0.8, 0.6], device=device), method=method)
    assert keep.tolist() == [0, 2, 1]
    assert scores.tolist() == pytest.approx([0.9, 0.6, 0.8 * factor])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("count", "dtype"), [(0, torch.float32), (1, torch.float32), (300, torch.float32), (70, torch.float64)]
)
def test_equals_the_float64_reference(device, method, count, dtype):
    boxes, scores = random_boxes(count, extent=100).to(dtype), random_scores(count).to(dtype)
    keep, decayed = ops.soft_nms(boxes.to(device), scores.to(device), method=method, sigma=0.3, score_threshold=0.02)
    expected_keep, expected = references.soft_nms(boxes, scores, method, sigma=0.3, score_threshold=0.02)
    assert keep.tolist() == expected_keep.tolist()
    assert_close(decayed.cpu().double(), expected, atol=0, rtol=1e-5 if dtype == torch.float32 else 1e-12)


def test_thousands_of_boxes_on_a_large_image():
    """The CPU kernels then skip whole stretches of boxes, and use a finer grid."""
    boxes = torch.cat([BROKEN_BOXES, AWKWARD_BOXES, random_boxes(4100, extent=3000)]).double()
    scores, variances = (random_scores(4114) * 500).round().double(), random_scores(4114, 4).double() + 0.1
    keep, _ = ops.soft_nms(boxes, scores, method="hard", score_threshold=-1)
    assert keep.tolist() == tv.nms(boxes, scores, 0.3).tolist()
    some = slice(14, 1214)
    assert_close(ops.soft_nms(boxes[some], scores[some]), references.soft_nms(boxes[some], scores[some], "gaussian"))
    boxes, variances, keep = boxes[14:], variances[14:], torch.arange(0, 4100, 41)
    voted = ops.variance_voting(boxes, variances, keep, sigma_t=0.5)
    assert_close(voted, references.variance_voting(boxes, variances, keep, 0.5))


def test_hard_is_nms_with_ties_and_any_score_threshold(device):
    boxes, scores = random_boxes(300).round(), (random_scores(300) * 4).round()
    keep, _ = ops.soft_nms(boxes.to(device), scores.to(device), method="hard", score_threshold=-1)
    assert keep.tolist() == tv.nms(boxes, scores, 0.3).tolist()


@pytest.mark.parametrize("method", METHODS)
def test_padded_stops_at_top_k_and_survives_awkward_input(device, method):
    boxes = torch.cat([BROKEN_BOXES, AWKWARD_BOXES, random_boxes(26, extent=40)]).expand(3, 40, 4)
    scores = random_scores(3, 40)
    scores[0, -2:], scores[1, 5:], scores[2] = NAN, -INF, 0
    keep, decayed = ops.padded_soft_nms(boxes.to(device), scores.to(device), 15, method=method)
    for i in range(3):
        expected_keep, expected = references.soft_nms(boxes[i], scores[i], method)
        assert keep[i].tolist() == (expected_keep.tolist() + [-1] * 15)[:15]
        assert decayed[i].tolist() == pytest.approx((expected.tolist() + [0] * 15)[:15], rel=1e-5)


@pytest.mark.parametrize("sigma_t", [0.01, 0.5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.float64, 1e-9)])
def test_voting_equals_the_float64_reference(device, sigma_t, dtype, tolerance):
    boxes, variances = (random_boxes(150) + 1000).to(dtype), (random_scores(150, 4) * 8 - 4).exp().to(dtype)
    keep = tv.nms(boxes, random_scores(150).to(dtype), 0.5)
    voted = ops.variance_voting(boxes.to(device), variances.to(device), keep.to(device), sigma_t=sigma_t)
    assert_close(
        voted.cpu().double(), references.variance_voting(boxes, variances, keep, sigma_t), atol=tolerance, rtol=0
    )


def test_each_coordinate_is_weighted_by_its_own_variance(device):
    boxes = torch.tensor([[0.0, 0, 100, 100], [1, 1, 101, 101]], device=device)
    variances = torch.tensor([[1, 1, 1, 1], [0, INF, NAN, 1]], device=device)
    closeness = math.exp(-((1 - 99**2 / (2 * 100**2 - 99**2)) ** 2) / 0.01)
    voted = ops.variance_voting(boxes, variances, torch.tensor([0], device=device))
    assert voted[0].tolist() == pytest.approx([1, 0, 100, 100 + closeness / (1 + closeness)])


def test_padded_voting_counts_only_valid_boxes(device):
    boxes, variances = random_boxes(80, extent=30).view(2, 40, 4), random_scores(2, 40, 4) + 0.1
    valid, keep = random_scores(2, 40) > 0.4, torch.tensor([[3, 39, -1], [0, -1, -1]])
    valid[:, [0, 3, 39]] = True
    voted = ops.padded_variance_voting(*(x.to(device) for x in (boxes, variances, valid, keep)), sigma_t=0.2).cpu()
    for i in range(2):
        expected = references.variance_voting(boxes[i], variances[i], keep[i], 0.2, valid[i])
        assert_close(voted[i], expected.where(keep[i, :, None] >= 0, 0).float())


def test_boxes_without_area_neither_move_nor_vote(device):
    boxes = torch.cat([BROKEN_BOXES, AWKWARD_BOXES[:5], torch.tensor([[0.0, 0, 20, 20]])]).to(device)
    voted = ops.variance_voting(boxes, torch.ones_like(boxes), torch.arange(len(boxes), device=device))
    assert_close(voted, boxes, equal_nan=True)
    assert ops.variance_voting(boxes[:0], boxes[:0], torch.arange(0, device=device)).shape == (0, 4)


def test_an_index_outside_the_boxes_is_never_read(device):
    boxes, keep = random_boxes(3).to(device), torch.tensor([3, -2], device=device)
    with pytest.raises(UserError, match="keep must be at least 0 and below 3, not 3"):
        ops.variance_voting(boxes, boxes, keep)
    assert ops.padded_variance_voting(boxes[None], boxes[None], boxes[None, :, 0] > 0, keep[None]).isnan().all()


def test_bad_settings_are_named():
    boxes, scores = random_boxes(3), random_scores(3)
    with pytest.raises(UserError, match="one of hard, linear, gaussian, not 'gauss'"):
        ops.soft_nms(boxes, scores, method="gauss")
    with pytest.raises(UserError, match="sigma must be positive"):
        ops.soft_nms(boxes, scores, sigma=0)
    with pytest.raises(UserError, match="sigma_t must be positive"):
        ops.variance_voting(boxes, boxes, torch.tensor([0]), sigma_t=NAN)
    with pytest.raises(UserError, match="keep must hold indices"):
        ops.variance_voting(boxes, boxes, scores > 0.5)
