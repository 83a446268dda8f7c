"""The short cuts change no result, and never bypass what a user has changed."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import detlight
from detlight.models import RPN
from detlight.models.fast import accelerate
from detlight.ops import matmul
from tests.models.tiny import gradients, random_batch, tiny_detector

WIDE = {"strides": (4, 8, 16, 32), "fpn_channels": 32}  # enough for every kind of block and of convolution
FOUR = {"anchor_sizes": ((16,),) * 4}


class GlobalRPN(RPN):
    def forward(self, level):
        return super().forward(level - level.mean((2, 3), keepdim=True))


def with_norm_statistics(head=None, **changes):
    detector = tiny_detector(**changes, head=head, fast=False)
    for name, buffer in detector.backbone.body.named_buffers():
        if name.endswith(("weight", "running_var")):
            buffer.uniform_(0.3, 2)
        elif name.endswith(("bias", "running_mean")):
            buffer.normal_(std=0.1)
    return detector


def features_error(actual, expected):
    return max(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(actual, expected, strict=True))


def step(detector):
    torch.manual_seed(0)
    total = sum(detector.loss(random_batch()).values())
    return total, gradients(detector, total)


@pytest.mark.parametrize("rpn", [{"depth": 1}, {"depth": 2}, {"class_path": GlobalRPN}])
def test_the_fast_model_has_the_plain_one_s_loss_and_gradients(rpn):
    plain, fast = (with_norm_statistics(rpn=rpn | {"samples": 300}).double() for _ in range(2))
    torch.testing.assert_close(step(accelerate(accelerate(fast))), step(plain), atol=1e-12, rtol=1e-9)
    assert list(fast.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("own_kernel", [False, True])
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_so_does_it_in_float32_where_our_kernels_run(name, own_kernel, monkeypatch):
    monkeypatch.setattr(matmul, "OWN_KERNEL", own_kernel)
    options = {"ls_init_value": 0.5} if "next" in name else {}
    plain, fast = (with_norm_statistics(backbone=WIDE | {"name": name, "options": options}, rpn=FOUR) for _ in range(2))
    images, results = torch.randn(2, 3, 96, 64), []
    for backbone in (accelerate(fast).backbone, plain.backbone.double()):
        maps = backbone(images.to(backbone.mean))
        results.append([*maps, *gradients(backbone, sum(level.square().mean() for level in maps))])
    assert features_error(*results) < 1e-4


@pytest.mark.parametrize("own_kernel", [False, True])
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext"])
def test_in_bf16_it_is_about_as_exact_as_the_plain_one(name, own_kernel, monkeypatch):
    monkeypatch.setattr(matmul, "OWN_KERNEL", own_kernel)
    options = {"ls_init_value": 0.5} if "next" in name else {}
    plain, fast = (with_norm_statistics(backbone=WIDE | {"name": name, "options": options}, rpn=FOUR) for _ in range(2))
    images, results = torch.randn(2, 3, 96, 64), []
    for backbone, bf16 in ((plain.backbone, False), (plain.backbone, True), (accelerate(fast).backbone, True)):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            maps = backbone(images)
        results.append([*maps, *gradients(backbone, sum(level.float().square().mean() for level in maps))])
    exact, theirs, ours = results
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    for part in (slice(len(maps)), slice(len(maps), None)):
        assert features_error(ours[part], exact[part]) < 3 * features_error(theirs[part], exact[part])


def fused_step(backbone):
    for weight in backbone.parameters():
        weight.grad = weight.detach().sign()
    torch.optim.SGD(backbone.parameters(), 0.01, fused=True).step()


EDITS = {  # torch's version counters notice only the first
    "load": lambda b: b.load_state_dict({name: 0.9 * value for name, value in b.state_dict().items()}),
    "fused optimiser": fused_step,
    "weight": lambda b: b.body.layer1[0].conv1.weight.data.neg_(),
    "norm": lambda b: b.body.bn1.running_var.data.mul_(4),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_loaded_model_and_its_copy_each_follow_their_own_weights(edit, tmp_path):
    detlight.save(with_norm_statistics(head={}), tmp_path / "model.ckpt", 64, 64)
    plain, fast = (detlight.load(tmp_path / "model.ckpt", "cpu", fast=each).detector.backbone for each in (False, True))
    images = torch.randn(1, 3, 32, 32)
    before, copy = fast(images), deepcopy(fast)
    edit(plain), edit(fast)
    assert features_error(fast(images), plain(images)) < 1e-5 < 1e-3 < features_error(before, plain(images))
    assert features_error(copy(images), before) == 0


def test_the_fast_backbone_can_be_exported():
    backbone, images = accelerate(with_norm_statistics()).backbone.eval(), torch.randn(2, 1, 3, 32, 32)
    assert features_error(torch.export.export(backbone, (images[0],)).module()(images[1]), backbone(images[1])) < 1e-6


def test_the_rpn_s_loss_skips_the_dense_pass():
    flops = []
    for fast in (False, True):
        detector = tiny_detector(rpn={"samples": 4}, head=None, fast=fast).double()  # where all ops are torch's
        features = [torch.randn(2, 16, side, side).double() for side in (12, 6)]
        with FlopCounterMode(display=False) as counter:
            detector.measure(random_batch(), features=features)
        flops.append(counter.get_total_flops())
    assert flops[1] < flops[0] / 20


CHANGES = {
    "activation": lambda d: setattr(d.rpn.convs, "relu0", nn.Softmax(dim=2)),
    "dilation": lambda d: vars(d.rpn.convs[0]).update(dilation=(2, 2), padding=(2, 2)),
    "hook": lambda d: d.rpn.convs[0].register_forward_hook(lambda _, inputs, output: output.flip(2)),
    "forward": lambda d: setattr(d.rpn, "forward", lambda level: d.rpn.convs(level.flip(3))),
    "norm": lambda d: setattr(d.backbone.body.layer1[0], "bn1", nn.Identity()),
    "convolution": lambda d: setattr(d.backbone.body.layer1[0], "conv1", nn.Identity()),
    "a block's ReLU": lambda d: setattr(d.backbone.body.layer1[0], "act2", nn.Tanh()),
    "a block's attention": lambda d: setattr(d.backbone.body.layer1[0], "se", nn.Softsign()),
    "hook on a block's ReLU": lambda d: d.backbone.body.layer1[0].act1.register_forward_hook(lambda *args: -args[2]),
    "one norm's eps": lambda d: setattr(d.backbone.body.bn1, "eps", 0.1),
    "hook before a norm": lambda d: d.backbone.body.bn1.register_forward_pre_hook(lambda _, inputs: inputs[0].abs()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_layer_is_used_whether_it_came_before_the_short_cuts_or_after(change):
    plain, before, after = (with_norm_statistics().double() for _ in range(3))
    unchanged = step(plain)[0]
    for detector in (plain, before, accelerate(after)):
        change(detector)
    assert step(plain)[0] != unchanged
    torch.testing.assert_close([step(accelerate(before)), step(after)], [step(plain)] * 2, atol=1e-12, rtol=1e-9)


def test_torch_counts_all_flops_of_the_plain_model():
    detector = tiny_detector({"fpn_channels": 32, "strides": (4, 8)}, fast=False).eval()
    products = []
    for layer in detector.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(
                lambda layer, _, output: products.append(output.numel() * layer.weight[0].numel())
            )
    with FlopCounterMode(display=False) as counter:
        detector.predict(random_batch())
    assert counter.get_total_flops() == 2 * sum(products) > 0
