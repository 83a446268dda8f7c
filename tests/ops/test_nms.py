import pytest
import torch
import torchvision.ops as tv

from detlight import ops
from detlight.errors import UserError
from tests.ops.references import AWKWARD_BOXES, BROKEN_BOXES, INF, NAN, grouped_nms, random_boxes, random_scores, seeded


def assert_same_as_torchvision(boxes, scores, threshold, device):
    keep = ops.nms(boxes.to(device), scores.to(device), threshold)
    assert keep.tolist() == tv.nms(boxes, scores, threshold).tolist()


@pytest.mark.parametrize("count", [0, 1, 7, 63, 64, 200, 1025, 2100])
def test_nms_equals_torchvision(device, count):
    assert_same_as_torchvision(random_boxes(count, count, extent=600), random_scores(count), 0.5, device)


@pytest.mark.parametrize("threshold", [-0.1, 0.0, 0.05, 0.3, 0.7, 0.99, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_threshold_with_tied_scores_and_whole_pixels(device, threshold, dtype):
    boxes = random_boxes(300, extent=100, side=12).round().to(dtype)
    assert_same_as_torchvision(boxes, (random_scores(300) * 8 - 4).round().to(dtype), threshold, device)


@pytest.mark.parametrize("seed", range(6))
def test_boxes_of_very_different_sizes_far_from_the_origin(device, seed):
    boxes = torch.cat([random_boxes(130, seed + i, extent=900, side=side) for i, side in enumerate([3, 40, 700])])
    assert_same_as_torchvision(boxes - 10.0**seed, random_scores(390, seed=seed), 0.15 * (seed + 1), device)


@pytest.mark.parametrize("threshold", [0.3, 0.5])
def test_an_iou_on_the_threshold_is_decided_as_in_torchvision(device, threshold):
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 10 * threshold]])
    assert_same_as_torchvision(boxes, torch.tensor([2.0, 1.0]), threshold, device)


def test_a_chain_keeps_every_other_box(device):
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(101.0)[:, None] * torch.tensor([2, 0, 2, 0])
    assert ops.nms(boxes.to(device), -torch.arange(101.0, device=device), 0.5).tolist() == list(range(0, 101, 2))


@pytest.mark.parametrize("others", [0, 300])
def test_awkward_boxes_and_scores(device, others):
    boxes = torch.cat([BROKEN_BOXES, AWKWARD_BOXES, random_boxes(others), AWKWARD_BOXES])
    scores = random_scores(len(boxes))
    scores[-6:] = torch.tensor([NAN, INF, -INF, 0.0, -0.0, NAN])
    assert_same_as_torchvision(boxes, scores, 0.4, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_boxes_do_not_overflow(device, dtype):
    boxes, scores = random_boxes(100, extent=1300, side=900).to(dtype), random_scores(100).to(dtype)
    with torch.autocast(device.type, dtype):
        keep = ops.nms(boxes.to(device), scores.to(device), 0.5)
    assert keep.tolist() == tv.nms(boxes.float(), scores.float(), 0.5).tolist()


def test_strided_and_misaligned_inputs(device):
    boxes, scores = random_boxes(50), random_scores(50)
    table = torch.cat([boxes, scores[:, None]], 1).to(device)
    shifted = torch.cat([torch.zeros(1), boxes.flatten()]).to(device)[1:].view(50, 4)
    for view in (table[:, :4], shifted):
        assert ops.nms(view, table[:, 4], 0.5).tolist() == tv.nms(boxes, scores, 0.5).tolist()


def test_groups_never_suppress_each_other_whatever_their_ids(device):
    boxes, scores = random_boxes(400) - 100, random_scores(400)
    groups = torch.tensor([-1, 0, 79, 2**32, 2**32 + 79])[torch.randint(5, (400,), generator=seeded(0))]
    keep = ops.batched_nms(boxes.to(device), scores.to(device), groups.to(device), 0.3)
    assert keep.tolist() == grouped_nms(boxes, scores, groups, 0.3).tolist()


@pytest.mark.parametrize("classes", [1, 4, 300, 10**6])
def test_many_boxes_in_groups_of_very_different_sizes_with_tied_scores(device, classes):
    boxes, scores = random_boxes(4200, extent=60 if classes == 1 else 300), (random_scores(4200) * 50).round()
    scores[::1000] = NAN
    groups = ((classes + 1) ** random_scores(4200, seed=1)).long() - 3
    keep = ops.batched_nms(boxes.to(device), scores.to(device), groups.to(device), 0.4)
    assert keep.tolist() == grouped_nms(boxes, scores, groups, 0.4).tolist()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_fractional_ids_are_groups_of_their_own(device, dtype):
    boxes, scores = random_boxes(100), random_scores(100)
    groups = torch.tensor([0.0, -0.0, 0.25, 0.5, -0.5], dtype=dtype).repeat(20)
    expected = tv.boxes._batched_nms_vanilla(boxes, scores, groups, 0.3).tolist()
    boxes, scores, groups = boxes.to(device), scores.to(device), groups.to(device)
    assert ops.batched_nms(boxes, scores, groups, 0.3).tolist() == expected
    assert ops.padded_nms(boxes[None], scores[None], 0.3, len(expected), groups=groups).tolist() == [expected]


@pytest.mark.parametrize("shape", [(0,), (0, 4)])
def test_batched_nms_takes_an_empty_input_of_any_shape(device, shape):
    arguments = torch.empty(shape, device=device), torch.empty(0, device=device), torch.empty(0, device=device), 0.5
    torch.testing.assert_close(ops.batched_nms(*arguments), tv.batched_nms(*arguments))


@pytest.mark.parametrize(
    ("segments", "count", "top_k"), [(2, 1100, 40), (2, 1100, 1200), (17, 40, 9), (2, 0, 3), (0, 5, 3), (2, 5, 0)]
)
@pytest.mark.parametrize("shared_groups", [False, True])
def test_padded_nms(device, segments, count, top_k, shared_groups):
    boxes = random_boxes(segments * count).view(segments, count, 4)
    scores = random_scores(segments, count)
    scores[:, ::11], scores[:, 1::50], scores[1:2] = -INF, NAN, scores[1:2] * 0.1
    groups = torch.randint(3, (count,) if shared_groups else (segments, count), generator=seeded(0))
    keep = ops.padded_nms(
        boxes.to(device), scores.to(device), 0.6, top_k, groups=groups.to(device), score_threshold=0.05
    )
    assert keep.shape == (segments, top_k)
    for i in range(segments):
        passing = (scores[i] > 0.05).nonzero()[:, 0]
        kept = passing[grouped_nms(boxes[i, passing], scores[i, passing], groups.expand_as(scores)[i, passing], 0.6)]
        assert keep[i].tolist() == (kept.tolist() + [-1] * top_k)[:top_k]


def test_minus_infinity_is_padding(device):
    boxes, scores = random_boxes(3)[None].to(device), torch.tensor([[-INF, -5, -INF]], device=device)
    assert ops.padded_nms(boxes, scores, 0.5, 2).tolist() == [[1, -1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.nms(torch.zeros(3, 5), torch.zeros(3), 0.5), r"boxes must have shape \[N, 4\], not \[3, 5\]"),
        (lambda: ops.nms(torch.zeros(3, 4), torch.zeros(2), 0.5), r"scores must have shape \[3\], not \[2\]"),
        (lambda: ops.nms(torch.zeros(3, 4), torch.zeros(3, device="meta"), 0.5), "scores is on meta"),
        (lambda: ops.nms(torch.zeros(1, 4).expand(2**31, 4), torch.zeros(1).expand(2**31), 0.5), "the limit is"),
        (lambda: ops.batched_nms(torch.zeros(3, 4), torch.zeros(3), torch.zeros(2), 0.5), "idxs must have shape"),
        (lambda: ops.padded_nms(torch.zeros(1, 3, 4), torch.zeros(1, 3), 0.5, -1), "top_k must be zero or positive"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(UserError, match=message):
        call()
