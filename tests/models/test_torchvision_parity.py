"""With the same weights and samples, the detector is torchvision's."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN, fasterrcnn_mobilenet_v3_large_fpn, fasterrcnn_resnet50_fpn_v2
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

import detlight
from detlight.errors import UserError
from detlight.models import Detector
from detlight.models.checkpoints import load_initial_weights
from detlight.structures import Batch
from tests.models.tiny import imagenet_model, random_lists

SIZES = ((160, 215), (200, 160))  # torchvision leaves a short side of 160 as it is
OPTIONS = {"num_classes": 4, "min_size": 160, "rpn_post_nms_top_n_test": 60, "rpn_post_nms_top_n_train": 100}
TERMS = {
    "rpn_objectness": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
    "head_class": "loss_classifier",
    "head_box": "loss_box_reg",
}


def peer_model(name):
    """Heads that give varied answers, on ImageNet's ResNet-50 or on random weights with norm statistics that fit."""
    torch.manual_seed(0)
    if name == "v2":
        model = fasterrcnn_resnet50_fpn_v2(weights=None, weights_backbone=None, **OPTIONS)
    else:
        backbone = resnet_fpn_backbone(backbone_name=name, weights=None)
        model = FasterRCNN(backbone, **OPTIONS)

    def fit_statistics(norm, inputs):
        norm.running_var.copy_(inputs[0].var((0, 2, 3)))
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.weight.uniform_(0.2, 0.8), norm.bias.normal_(std=0.2)

    norms = [module for module in model.modules() if isinstance(module, FrozenBatchNorm2d | nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(fit_statistics) for norm in norms if name != "resnet50"]
    if name == "resnet50":  # as in torchvision's COCO weights: eps 0, with variances down to 1e-16
        weights = imagenet_model("resnet50.tv_in1k", num_classes=0).state_dict()
        model.backbone.body.load_state_dict(weights)
        for norm in norms:
            norm.eps = 0.0
    with torch.no_grad():
        model.eval()(random_lists(SIZES)[0])  # on other images, logits would saturate and tie
        model.roi_heads.box_predictor.cls_score.weight *= 8
        model.roi_heads.box_predictor.bbox_pred.weight *= 4
    for hook in hooks:
        hook.remove()
    return model


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "v2"])
@torch.no_grad()
def test_same_detections(name):
    peer = peer_model(name)
    assert_same_detections(detlight.from_torchvision(peer), peer(random_lists(SIZES)[0]))


@torch.no_grad()
def test_real_weights_with_eps_0_survive_a_checkpoint(tmp_path):
    peer = peer_model("resnet50")
    expected, plain = peer(random_lists(SIZES)[0]), detlight.from_torchvision(peer, fast=False)
    assert_same_detections(plain, expected)
    detlight.save(plain, tmp_path / "converted.ckpt")
    assert_same_detections(detlight.load(tmp_path / "converted.ckpt", "cpu").detector, expected)
    started = Detector(plain.classes, **plain.config).eval()
    load_initial_weights(started, tmp_path / "converted.ckpt")
    assert_same_detections(started, expected)


def assert_same_detections(detector, theirs):
    found = detector.predict(Batch.from_lists(random_lists(SIZES)[0])).to_lists()
    for ours, expected in zip(found, theirs, strict=True):
        assert len(expected["scores"]) > 20
        # Scores that tie within rounding may come in either order.
        partners = (expected["boxes"][:, None] - ours["boxes"]).abs().amax(-1).argmin(1)
        assert sorted(partners.tolist()) == list(range(len(ours["scores"])))
        assert (ours["scores"] - expected["scores"]).abs().max() < 1e-4
        ours = {key: values[partners] for key, values in ours.items()}
        assert torch.equal(ours["labels"], expected["labels"])
        assert (ours["boxes"] - expected["boxes"]).abs().max() < 0.01
        assert (ours["scores"] - expected["scores"]).abs().max() < 1e-4


class Replay:
    """Stands in for torchvision's sampler, and gives it our draws."""

    def __init__(self, sampler):
        sampler.register_forward_hook(self.record)

    def record(self, sampler, inputs, samples):
        self.positive, self.negative, self.samples = inputs[0].positive, inputs[0].negative, samples

    def __call__(self, labels):
        positives, negatives = [], []
        for image, (indices, valid, positive) in enumerate(zip(*self.samples, strict=True)):
            assert torch.equal(labels[image] > 0, self.positive[image])
            assert torch.equal(labels[image] == 0, self.negative[image])
            for masks, chosen in ((positives, positive), (negatives, valid & ~positive)):
                masks.append(torch.zeros(len(labels[image]), dtype=torch.uint8).index_fill(0, indices[chosen], 1))
        return positives, negatives


@pytest.mark.parametrize(("name", "counts"), [("resnet18", (5, 0)), ("resnet50", (4, 7))])
def test_same_losses_and_gradients(name, counts):
    peer = peer_model(name).train().double()  # in float32, rounding flips a few ReLUs, which would hide small errors
    detector = detlight.from_torchvision(peer).double()
    images, targets = random_lists(SIZES, counts)
    images = [image.double() for image in images]
    # The RPNs share our draw of anchors. The heads have fewer proposals than their quota, and so both take them all.
    peer.rpn.fg_bg_sampler, sampler = Replay(detector.rpn.sampler), peer.rpn.fg_bg_sampler
    ours = detector.loss(Batch.from_lists(images, targets))
    expected = peer(images, [target | {"boxes": target["boxes"].double()} for target in targets])
    assert {term: ours[term].item() for term in TERMS} == pytest.approx(
        {term: expected[other].item() for term, other in TERMS.items()}, rel=1e-4
    )

    sum(ours.values()).backward()
    sum(expected.values()).backward()
    peer.rpn.fg_bg_sampler = sampler
    gradients = deepcopy(peer)  # converting a model whose weights are the gradients puts those into our layout
    for copy, parameter in zip(gradients.parameters(), peer.parameters(), strict=True):
        copy.data = copy.data if parameter.grad is None else parameter.grad
    converted = dict(detlight.from_torchvision(gradients, fast=False).named_parameters())
    trained = {key: value for key, value in detector.named_parameters() if value.requires_grad}
    assert len(trained) == sum(parameter.requires_grad for parameter in peer.parameters())
    for key, parameter in trained.items():
        assert (parameter.grad - converted[key]).norm() <= 5e-4 * converted[key].norm(), key


def test_other_backbones_are_refused():
    with pytest.raises(UserError, match="ResNet-FPN"):
        detlight.from_torchvision(fasterrcnn_mobilenet_v3_large_fpn(weights=None, weights_backbone=None))
