"""The heads and towers, against slow references made of torchvision's pieces."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead

from detlight.models import DoubleTower, GroupNormTower, LossReport
from detlight.structures import Batch, RoIs
from tests.models.tiny import random_lists, tiny_detector

STAGES = [(0.5, (10, 10, 5, 5)), (0.6, (20, 20, 10, 10)), (0.7, (30, 30, 15, 15))]


class ThirdOfTheGradient(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient / 3)


def setting(**head):
    """A head whose boxes move far, with one feature map, and proposals of which it samples all."""
    backbone = {"strides": (8,), "fpn_channels": 4}
    head = tiny_detector(backbone, None, head | {"samples": 200, "positive_fraction": 1.0}).head
    for name, parameter in head.named_parameters():
        if "tower" not in name:
            parameter.data.normal_(std=0.4)
    images, targets = random_lists(proposals=15)
    for target in targets:
        near = target["boxes"].repeat(8, 1)
        target["proposals"] = torch.cat([target["proposals"], near + 1.5 * torch.randn_like(near)])
    batch = Batch.from_lists(images, targets)
    return (
        head,
        torch.randn(2, 4, 12, 12, requires_grad=True),
        RoIs(batch.proposals, batch.proposals_valid),
        batch,
        targets,
    )


def hidden_of(stage, feature, boxes):
    maps = ops.roi_align(feature[None], [boxes], 3, 1 / 8, 2, aligned=True)
    return functional.linear(maps.movedim(1, -1).flatten(1), *stage.tower.hidden[0].parameters()).relu()


def refined(deltas, boxes, weights, size):
    return ops.clip_boxes_to_image(BoxCoder(weights).decode_single(deltas.detach(), boxes), size.tolist())


@pytest.mark.parametrize("agnostic", [True, False])
def test_the_cascade_equals_a_slow_reference(agnostic):
    head, features, proposals, batch, targets = setting(class_path="CascadeHead", class_agnostic=agnostic)
    stages = list(zip([head, *head.later_stages], STAGES, strict=True))

    def outputs(stage, feature, boxes):
        hidden = hidden_of(stage, ThirdOfTheGradient.apply(feature), boxes)
        logits, deltas = (
            stage.classifier(hidden),
            stage.regressor.deltas(hidden).view(len(boxes), -1, 4).expand(-1, 3, 4),
        )
        return logits, deltas, deltas[range(len(boxes)), logits[:, 1:].argmax(1)]

    sums, counts, positives = torch.zeros(3, 2), torch.zeros(3, 1), torch.zeros(3)
    found = head.candidates([features], proposals, batch)
    for image, (feature, target, size) in enumerate(zip(features, targets, batch.sizes, strict=True)):
        boxes = torch.cat([target["proposals"], target["boxes"]])
        for number, (stage, (threshold, weights)) in enumerate(stages):
            iou, index = ops.box_iou(boxes, target["boxes"]).max(1)
            labels, positive = target["labels"][index] * (iou >= threshold), iou >= threshold
            logits, deltas, best = outputs(stage, feature, boxes)
            wanted = BoxCoder(weights).encode_single(target["boxes"][index], boxes)[positive]
            sums[number, 0] += functional.cross_entropy(logits, labels, reduction="sum")
            sums[number, 1] += functional.smooth_l1_loss(
                deltas[positive, labels[positive] - 1], wanted, reduction="sum", beta=1 / 9
            )
            counts[number] += len(boxes)
            positives[number] += positive.sum()
            boxes = refined(best, boxes, weights, size)
            boxes = boxes[ops.remove_small_boxes(boxes, 1e-9)]

        boxes, scores = target["proposals"], 0
        for stage, (_, weights) in stages:
            logits, deltas, best = outputs(stage, feature, boxes)
            scores, last = (
                scores + logits.softmax(1)[:, 1:] / 3,
                BoxCoder(weights).decode_single(deltas.flatten(1), boxes),
            )
            boxes = refined(best, boxes, weights, size)
        assert_close(found.scores[image, proposals.valid[image]], scores)
        assert_close(found.boxes[image, proposals.valid[image]].flatten(1), last, atol=1e-3, rtol=0)

    report = LossReport(torch.zeros(()))
    head.add_losses(report, [features], proposals, batch)
    assert list(report.terms) == [f"head_{term}{stage}" for stage in ("", "_2", "_3") for term in ("class", "box")]
    assert positives[0] > positives[1] > positives[2] > 3
    results = torch.stack(list(report.terms.values())), (sums / counts).flatten()
    results = [(terms, torch.autograd.grad(terms.sum(), [features, *head.parameters()])) for terms in results]
    assert_close(*results, atol=1e-5, rtol=1e-4)


def test_a_cascade_votes_with_the_variances_of_its_last_stage():
    head, features, proposals, batch, _ = setting(class_path="CascadeHead", box_loss="KLLoss", later_ious=[0.6])
    before = head.candidates([features], proposals, batch).sigmas
    head.regressor.log_variances.bias.data += 1
    assert torch.equal(head.candidates([features], proposals, batch).sigmas, before)
    head.later_stages[0].regressor.log_variances.bias.data += 1
    assert (head.candidates([features], proposals, batch).sigmas > before).all()


def test_the_iou_branch_learns_the_iou_of_the_refined_box_and_multiplies_the_score_by_it():
    head, features, proposals, batch, targets = setting(class_path="IoUBranchHead", iou_weight=3, iou_power=0.5)
    found, errors = head.candidates([features], proposals, batch), []
    for feature, target, scores, valid in zip(features, targets, found.scores, proposals.valid, strict=True):
        boxes = torch.cat([target["proposals"], target["boxes"]])
        hidden = hidden_of(head, feature, boxes)
        predicted = head.iou_branch(hidden).sigmoid()
        assert_close(scores[valid], (head.classifier(hidden).softmax(1)[:, 1:] * predicted.sqrt())[: valid.sum()])
        assert scores[~valid].isneginf().all()
        moved = BoxCoder((10, 10, 5, 5)).decode_single(head.regressor.deltas(hidden), boxes).view(-1, 3, 4)
        for row, (iou, index) in enumerate(zip(*ops.box_iou(boxes, target["boxes"]).max(1), strict=True)):
            if iou >= 0.5:
                label = target["labels"][index] - 1
                wanted = ops.box_iou(moved[row, label, None], target["boxes"][index, None])[0, 0]
                errors.append(functional.binary_cross_entropy(predicted[row, label], wanted.detach()))
    report = LossReport(torch.zeros(()))
    head.add_losses(report, [features], proposals, batch)
    assert_close(report.terms["head_iou"], 3 * torch.stack(errors).mean())
    assert torch.autograd.grad(report.terms["head_iou"], head.regressor.deltas.weight, allow_unused=True) == (None,)


def test_a_class_agnostic_head_is_a_plain_one_whose_classes_share_their_rows():
    (agnostic, *inputs, _), plain = setting(class_agnostic=True), setting()[0]
    weights = agnostic.state_dict()
    plain.load_state_dict(
        {name: torch.cat([value] * 3) if "deltas" in name else value for name, value in weights.items()}
    )
    inputs[0], results = [inputs[0]], []
    for head in (agnostic, plain):
        report = LossReport(torch.zeros(()))
        head.add_losses(report, *inputs)
        results.append([report.terms, head.candidates(*inputs)[:2]])
    assert_close(*results)


LAYERS = {"size": 3, "convs": 0, "hidden": [8], "dropout": 0.0, "boxes_from_map": False}


def test_the_group_norm_tower_is_torchvision_s_head_with_32_groups():
    tower, maps = GroupNormTower(128, **LAYERS), torch.randn(5, 128, 3, 3)
    peer = FastRCNNConvFCHead((128, 3, 3), [128] * 4, [8], lambda channels: torch.nn.GroupNorm(32, channels))
    *convolutional, weight, bias = peer.parameters()
    weight = weight.view(8, 128, 3, 3).movedim(1, -1).flatten(1)
    for ours, theirs in zip(tower.parameters(), [weight, bias, *convolutional], strict=True):
        ours.data.copy_(theirs)
    assert_close(tower(maps), (peer(maps),) * 2)


def test_the_double_tower_has_linear_layers_for_classes_and_residual_blocks_for_boxes():
    tower, maps = DoubleTower(8, depth=2, **LAYERS), torch.randn(5, 8, 3, 3)
    weights = iter([parameter.data.normal_() for parameter in tower.parameters()])

    def layer(x):
        x = functional.conv2d(x, next(weights), padding="same")
        return functional.group_norm(x, x.shape[1] // 4, next(weights), next(weights))

    for_classes = functional.linear(maps.movedim(1, -1).flatten(1), next(weights), next(weights)).relu()
    wide = (layer(layer(layer(maps).relu()).relu()) + layer(maps)).relu()
    wide = (layer(layer(layer(wide).relu()).relu()) + wide).relu()
    assert_close(tower(maps), (for_classes, wide.mean((2, 3))))
    assert tower.widths == (8, 32)
