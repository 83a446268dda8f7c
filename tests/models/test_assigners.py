import pytest
import torch
from torchvision.ops import box_iou

from detlight.models import assigners
from detlight.structures import Batch
from tests.models.tiny import random_lists, tiny_detector


def atss(anchors, usable, levels, objects, top_k):
    """Algorithm 1 of the paper: each anchor's object, or -1."""
    centers, ious = (anchors[:, :2] + anchors[:, 2:]) / 2, box_iou(objects, anchors)
    owners, best = torch.full((len(anchors),), -1), torch.zeros(len(anchors))
    for number, box in enumerate(objects):
        distances, candidates = (centers - (box[:2] + box[2:]) / 2).norm(dim=1), []
        for level in torch.arange(len(anchors)).split(levels):
            candidates += sorted(level[usable[level]].tolist(), key=lambda i: distances[i])[:top_k]
        threshold = ious[number, candidates].mean() + ious[number, candidates].std()
        for i in candidates:
            inside = (box[:2] < centers[i]).all() and (centers[i] < box[2:]).all()
            if inside and ious[number, i] >= threshold and ious[number, i] > best[i]:
                owners[i], best[i] = number, ious[number, i]
    return owners, best


@pytest.mark.parametrize(("ratios", "inside_only"), [((0.5, 1, 2), False), ((1,), True)])
def test_atss_follows_the_paper_s_algorithm(ratios, inside_only, monkeypatch):
    monkeypatch.setattr(assigners, "OBJECTS_AT_ONCE", 5)
    rpn = tiny_detector(
        rpn={"assigner": "ATSSAssigner", "aspect_ratios": ratios, "ignore_cross_boundary": inside_only}
    ).rpn
    images, targets = random_lists(sizes=((96, 128),) * 3, counts=(12, 0, 2))
    by_level = rpn.anchors((96, 128), [(12, 16), (6, 8), (2, 4)])
    anchors, levels = torch.cat(by_level), [len(level) for level in by_level]
    usable = ((anchors >= 0) & (anchors <= torch.tensor([128, 96, 128, 96]))).all(1) | (not inside_only)
    found = rpn.assign(anchors, levels, Batch.from_lists(images, targets))
    for target, index, iou, positive, negative in zip(targets, *found, strict=True):
        owners, best = atss(anchors, usable, levels, target["boxes"], 9 * len(ratios))
        assert torch.equal(index.where(positive, -1), owners)
        assert torch.equal(negative, usable & (owners < 0))
        torch.testing.assert_close(iou * positive, best)
    assert found.positive.sum() > 20


def test_atss_leaves_crowds_out():
    rpn = tiny_detector(rpn={"assigner": "ATSSAssigner", "aspect_ratios": (1,)}).rpn
    target = {"boxes": torch.tensor([[0.0, 0, 32, 32]]), "labels": torch.ones(1), "iscrowd": torch.ones(1)}
    anchors = torch.tensor([[0.0, 0, 32, 32], [8, 8, 16, 16], [30, 30, 60, 60]])
    found = rpn.assign(anchors, [3], Batch.from_lists([torch.rand(3, 64, 64)], [target]))
    assert (found.positive.tolist(), found.negative.tolist()) == ([[False] * 3], [[False, False, True]])
