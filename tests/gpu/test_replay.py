"""Replayed passes of the backbone, beside those of a twin that runs its Python every time."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from detlight.models.fast import backbone as fast_backbone
from detlight.models.fast import replay
from tests.models.tiny import tiny_detector

CONVNEXT = {"name": "test_convnext"}
CHANGES = {
    "a hook": lambda net: net.neck.output[0].register_forward_hook(lambda _, __, output: 2 * output),
    "a new layer": lambda net: net.neck.output.__setitem__(0, nn.Identity()),
    "a setting": lambda net: setattr(net.body.bn1, "eps", 0.5),
    "a frozen weight": lambda net: net.neck.output[0].weight.requires_grad_(False),
    "a moved weight": lambda net: setattr(net.neck.output[0].weight, "data", 2 * net.neck.output[0].weight.data),
    "a new class": lambda net: setattr(net.neck, "__class__", type("Mine", (type(net.neck),), {})),
}


def twins(**settings):
    replayed = tiny_detector(settings).backbone.cuda()
    plain = copy.deepcopy(replayed)
    plain.register_forward_hook(lambda *_: None)
    return replayed, plain


def recordings(network):
    return len(fast_backbone._REPLAYERS[network].recordings)


def images(seed, height=64, width=96):
    values = torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(seed))
    return values.cuda().contiguous(memory_format=torch.channels_last)


def total(maps):
    return sum(level.float().square().mean() for level in maps)


def train(network, inputs, dtype=None):
    """Two passes a step. Returns all outputs and the weights."""
    optimizer, outputs = torch.optim.SGD(network.parameters(), 0.01), []
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for number, x in enumerate(inputs):
            torch.cuda.manual_seed(number)
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                outputs.append(network(x))
            total(outputs[-1]).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
    return outputs, network.state_dict()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("settings", [{}, CONVNEXT])
def test_training_over_mixed_shapes_is_the_same_bit_for_bit(settings, dtype):
    replayed, plain = twins(**settings)
    inputs = [images(seed, *[(64, 96), (96, 64), (128, 160)][seed * seed % 7 % 3]) for seed in range(24)]
    assert_close(train(replayed, inputs, dtype), train(plain, inputs, dtype), rtol=0, atol=0)
    assert (recordings(replayed), recordings(plain)) == (3, 0)


@pytest.mark.gpu
def test_passes_may_overlap_and_be_differentiated_twice():
    def gradients(network):
        train(network, [images(0), images(1)])
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            totals = [total(network(images(seed))) for seed in (2, 3)]
            weights = [weight for weight in network.parameters() if weight.requires_grad]
            return [torch.autograd.grad(totals[which], weights, retain_graph=True) for which in (0, 0, 1)]

    assert_close(*map(gradients, twins()), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"frozen_norm": False}, {"options": {"drop_path_rate": 0.5}} | CONVNEXT])
def test_a_network_with_state_or_randomness_is_not_replayed(settings):
    replayed, plain = twins(**settings)
    inputs = [images(seed) for seed in range(4)]
    assert_close(train(replayed, inputs), train(plain, inputs), rtol=0, atol=0)
    assert recordings(replayed) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_training_takes_effect(change):
    def changed(network):
        train(network, [images(seed) for seed in range(4)])
        CHANGES[change](network)
        return train(network, [images(seed) for seed in range(4, 8)])

    assert_close(*map(changed, twins()), rtol=0, atol=0)


@pytest.mark.parametrize("change", CHANGES)
def test_a_snapshot_sees_each_change_but_not_training(change):
    network = tiny_detector().backbone
    snapshot = replay.Snapshot(network)
    total(network(torch.randn(1, 3, 32, 32))).backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
    network.eval().train().load_state_dict(network.state_dict())
    assert snapshot.holds()
    CHANGES[change](network)
    assert not snapshot.holds()
