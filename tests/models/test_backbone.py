import pytest
import timm
import torch
from torch import nn

from detlight.models import Backbone
from detlight.models.fast import fix_weights
from detlight.models.norms import FrozenNorm
from tests.models.tiny import tiny_detector


def fast_backbone(name, file, **settings):
    settings |= {"name": name, "pretrained": str(file), "frozen_norm": None}
    return tiny_detector(settings, head=None).backbone


def saved_timm_model(name, file):
    torch.manual_seed(0)
    model = timm.create_model(name)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
                values.uniform_(0.5, 1.0)
    torch.save(model.state_dict(), file)
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": str(file)}, features_only=True)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet", "test_convnext", "resnetv2_18"])
def test_a_local_file_gives_timm_s_features_and_gradients_with_norms_folded(name, tmp_path):
    reference = saved_timm_model(name, tmp_path / "weights.pth").eval()
    backbone = fast_backbone(name, tmp_path / "weights.pth", strides=(16,), fpn_channels=None)
    images = torch.randn(2, 3, 96, 128)
    [ours], expected = backbone(images), reference(images)[reference.feature_info.reduction().index(16)]
    assert (ours - expected).norm() < 1e-5 * expected.norm()

    ours.square().mean().backward()
    expected.square().mean().backward()
    trained = {key: value for key, value in backbone.body.named_parameters() if value.requires_grad}
    assert 0 < len(trained) < len(list(backbone.parameters()))
    for key, parameter in trained.items():
        gradient = reference.get_parameter(key).grad
        assert (parameter.grad - gradient).norm() <= 2e-3 * gradient.norm(), key

    fix_weights(backbone)
    assert torch.equal(backbone(images)[0], ours)


def test_a_pretrained_resnet_freezes_its_first_stage_and_absorbs_every_norm(tmp_path):
    saved_timm_model("test_resnet", tmp_path / "weights.pth")
    body = fast_backbone("test_resnet", tmp_path / "weights.pth", strides=(8, 16, 32)).body
    frozen = {name.partition(".")[0] for name, value in body.named_parameters() if not value.requires_grad}
    assert frozen == {"conv1", "layer1"}
    assert {norm.fold.holds() for norm in body.modules() if isinstance(norm, FrozenNorm)} == {True}


def test_a_random_backbone_trains_every_layer_and_its_norms():
    backbone = Backbone("test_resnet", pretrained=False)
    assert all(parameter.requires_grad for parameter in backbone.parameters())
    assert {norm.training for norm in backbone.modules() if isinstance(norm, nn.BatchNorm2d)} == {True}
