import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import conv2d, conv_transpose2d, gelu, interpolate, layer_norm, max_pool2d
from torchvision.ops import FeaturePyramidNetwork

from detlight.errors import UserError
from detlight.models import Backbone, PathAggregationNeck, SimpleFeaturePyramid
from detlight.models.norms import FrozenNorm
from tests.models.tiny import gradients, imagenet_model, random_batch, tiny_detector


def fast_backbone(name, file, **settings):
    settings |= {"name": name, "pretrained": str(file), "frozen_norm": None}
    return tiny_detector(settings, head=None).backbone


def saved_timm_model(name, file):
    torch.manual_seed(0)
    model = timm.create_model(name)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data.normal_(), norm.bias.data.normal_()
            norm.momentum = 1.0
    model(torch.randn(2, 3, 96, 128))  # statistics that fit the weights
    torch.save(model.state_dict(), file)
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": str(file)}, features_only=True)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_byobnet", "test_convnext", "resnetv2_18"])
def test_a_local_file_gives_timm_s_features_and_gradients_with_norms_folded(name, tmp_path):
    reference = saved_timm_model(name, tmp_path / "weights.pth").eval()
    backbone = fast_backbone(name, tmp_path / "weights.pth", strides=(16,), fpn_channels=None)
    backbone, reference, images = backbone.double(), reference.double(), torch.randn(2, 3, 64, 96).double()
    [ours], expected = backbone(images), reference(images)[reference.feature_info.reduction().index(16)]
    assert (ours - expected).norm() < 1e-10 * expected.norm()

    ours.square().mean().backward()
    expected.square().mean().backward()
    trained = {key: value for key, value in backbone.body.named_parameters() if value.requires_grad}
    assert 0 < len(trained) < len(list(backbone.parameters()))
    for key, parameter in trained.items():
        gradient = reference.get_parameter(key).grad
        assert (parameter.grad - gradient).norm() <= 1e-8 * gradient.norm() + 1e-14, key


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


SWIN = {"embed_dim": 8, "depths": [2, 2, 2, 1], "num_heads": [1, 1, 2, 2], "drop_path_rate": 0.1}
VIT = {"embed_dim": 32, "depth": 2, "num_heads": 2}
FAMILIES = {
    "test_resnet": {},
    "vgg11": {"mlp_ratio": 0.01},
    "test_convnext": {},
    "test_efficientnet": {},
    "swin_tiny_patch4_window7_224": SWIN,
    "swinv2_tiny_window8_256": SWIN,
    "test_vit": {},
    "vit_small_patch14_dinov2": VIT,
    "vit_small_patch32_224": VIT,
    "deit3_small_patch16_224": VIT,
    "eva02_tiny_patch14_224": VIT,
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_and_predicts_at_any_size(name):
    detector = tiny_detector({"name": name, "options": FAMILIES[name], "strides": (8, 16, 32)})
    for sizes, (height, width) in ((((30, 20), (9, 31)), (32, 32)), (((70, 250), (65, 99)), (96, 256))):
        batch = random_batch(sizes=sizes)
        shapes = [level.shape[1:] for level in detector.features(batch)]
        assert shapes == [(16, height // stride, width // stride) for stride in (8, 16, 32)]
        assert all(each.isfinite().all() for each in gradients(detector, sum(detector.train().loss(batch).values())))
    assert detector.eval().predict(batch).valid.any()


@torch.no_grad()
def test_swin_s_real_weights_give_timm_s_tokens():
    name, images = "swin_tiny_patch4_window7_224.ms_in1k", torch.randn(1, 3, 224, 224)
    tokens = imagenet_model(name, features_only=True, out_indices=[2])(images)[0]
    [ours] = Backbone(name, strides=(16,), fpn_channels=None).eval()(images)
    torch.testing.assert_close(ours, layer_norm(tokens, [384]).movedim(-1, 1), atol=1e-4, rtol=0)


@torch.no_grad()
def test_dinov2_s_real_weights_see_patches_of_14_pixels_at_stride_16():
    name, images = "vit_small_patch14_dinov2.lvd142m", torch.randn(1, 3, 64, 96)
    model = imagenet_model(name, dynamic_img_size=True)
    [ours] = Backbone(name, strides=(16,), fpn_channels=None).eval()(images)
    expected = model.forward_features(interpolate(images, (56, 84), mode="bilinear"))[:, 1:]
    torch.testing.assert_close(ours.flatten(2).mT * model.norm.weight + model.norm.bias, expected, atol=1e-3, rtol=0)


def test_options_reach_timm():
    body = Backbone("test_resnet", False, options={"act_layer": "gelu"}).body
    assert type(body.act1).__name__ == "GELU"
    with pytest.raises(UserError, match="unexpected keyword argument 'drop_path'"):
        Backbone("test_resnet", False, options={"drop_path": 0.1})


def test_path_aggregation_is_torchvision_s_pyramid_and_then_a_path_upwards():
    neck, peer = PathAggregationNeck([4, 6, 10], [4, 8, 16], 5), FeaturePyramidNetwork([4, 6, 10], 5)
    for ours, theirs in zip([*neck.lateral, *neck.output], [*peer.inner_blocks, *peer.layer_blocks], strict=True):
        theirs[0].load_state_dict(ours.state_dict())
    maps = [torch.randn(2, channels, side, side + side // 2) for channels, side in ((4, 8), (6, 4), (10, 2))]
    p2, p3, p4 = peer(dict(zip("abc", maps, strict=True))).values()
    n3 = neck.fuse[0](p3 + conv2d(p2, *neck.down[0].parameters(), stride=2, padding=1))
    n4 = neck.fuse[1](p4 + conv2d(n3, *neck.down[1].parameters(), stride=2, padding=1))
    torch.testing.assert_close(neck(maps), [p2, n3, n4])


def test_the_simple_pyramid_is_vitdet_s():
    neck, tokens = SimpleFeaturePyramid([16], [16], 6, [4, 8, 16, 32]), torch.randn(2, 16, 4, 6)
    weights = iter([parameter.data.normal_() for parameter in neck.parameters()])

    def up(x):
        return conv_transpose2d(x, next(weights), next(weights), stride=2)

    def norm(x):
        return layer_norm(x.movedim(1, -1), x.shape[1:2], next(weights), next(weights), eps=1e-6).movedim(-1, 1)

    def output(x):
        return norm(conv2d(norm(conv2d(x, next(weights))), next(weights), padding=1))

    expected = [output(up(gelu(norm(up(tokens))))), output(up(tokens)), output(tokens), output(max_pool2d(tokens, 2))]
    torch.testing.assert_close(neck([tokens]), expected, atol=1e-4, rtol=1e-4)
