import pytest
import torch
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from detlight import ops
from detlight.errors import UserError
from tests.ops import references
from tests.ops.references import AWKWARD_BOXES, BROKEN_BOXES, random_boxes, random_scores


def anchors(side):
    centres = torch.cartesian_prod(torch.arange(side), torch.arange(side)).repeat(1, 2) * 4.0
    return (centres[:, None] + torch.tensor([[-8, -8, 8, 8], [-20, -10, 20, 10]])).flatten(0, 1)


def assert_equals_reference(boxes, targets, device):
    kinds = random_scores(*targets.shape[:2])
    positive, ignored = kinds > 0.4, (kinds > 0.2) & (kinds < 0.45)
    positive[1:2] = False
    result = ops.match_boxes(*(x.to(device) for x in (boxes, targets, positive, ignored)))
    for i, own_boxes in enumerate(boxes.expand(len(targets), -1, 4)):
        expected = references.match_boxes(own_boxes, targets[i], positive[i], ignored[i])
        for name, ours, theirs in zip(result._fields, result, expected, strict=True):
            assert torch.equal(ours[i].cpu(), theirs), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shared_anchors_with_many_ties(device, dtype):
    assert_equals_reference(anchors(47).to(dtype), random_boxes(3 * 20).round().view(3, 20, 4).to(dtype), device)


@pytest.mark.parametrize(("count", "targets"), [(1, 1), (257, 9), (100, 3000)])
def test_boxes_of_each_image(device, count, targets):
    assert_equals_reference(
        random_boxes(3 * count).view(3, count, 4), random_boxes(3 * targets, 1).view(3, targets, 4), device
    )


def test_awkward_boxes_overlap_nothing(device):
    boxes = torch.cat([BROKEN_BOXES[:3], AWKWARD_BOXES, random_boxes(20, extent=40)])
    assert_equals_reference(boxes, boxes.expand(4, -1, 4), device)


def test_gives_torchvisions_rpn_matches(device):
    boxes, targets = anchors(30), random_boxes(24, extent=100, side=40)
    everyone = torch.ones(1, 24, dtype=torch.bool, device=device)
    result = ops.match_boxes(boxes.to(device), targets[None].to(device), everyone, ~everyone)
    matches = result.index.where(result.is_best | (result.iou >= 0.7), torch.where(result.iou < 0.3, -1, -2))
    assert matches[0].tolist() == Matcher(0.7, 0.3, allow_low_quality_matches=True)(box_iou(targets, boxes)).tolist()


@pytest.mark.parametrize(("images", "count", "targets"), [(2, 5, 0), (2, 0, 3), (0, 5, 3)])
def test_empty_inputs(device, images, count, targets):
    mask = torch.ones(images, targets, dtype=torch.bool, device=device)
    for column in ops.match_boxes(
        random_boxes(count).to(device), torch.ones(images, targets, 4, device=device), mask, mask
    ):
        assert column.shape == (images, count)
        assert not column.any()


def test_batch_sizes_must_agree():
    mask = torch.ones(2, 3, dtype=torch.bool)
    with pytest.raises(UserError, match=r"boxes must have shape \[2, 5, 4\], not \[1, 5, 4\]"):
        ops.match_boxes(torch.zeros(1, 5, 4), torch.zeros(2, 3, 4), mask, mask)
