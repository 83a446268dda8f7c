import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from detlight.models import Assignment, IoUBalancedSampler, RandomSampler
from detlight.models.samplers import random_keys


def sample(positive, negative, *rest, sampler=RandomSampler):
    iou = torch.linspace(0, 0.5, positive.shape[1]).expand_as(positive)
    return sampler()(Assignment(positive.long(), iou, positive, negative), *rest)


@pytest.mark.parametrize("sampler", [RandomSampler, IoUBalancedSampler])
@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 40), st.floats(0.05, 1), st.integers(0, 2**62)
)
def test_draws_as_many_as_the_quotas_allow_and_none_twice(sampler, kinds, count, fraction, seed):
    kinds = torch.tensor([kinds])
    indices, valid, positive = sample(kinds == 1, kinds == 0, count, fraction, torch.tensor([seed]), sampler=sampler)
    positives = min(int((kinds == 1).sum()), int(count * fraction))
    negatives = min(int((kinds == 0).sum()), count - positives)
    assert kinds[0, indices[valid]].tolist() == [1] * positives + [0] * negatives
    assert positive[valid].tolist() == [True] * positives + [False] * negatives
    assert len(indices[valid].unique()) == positives + negatives


def test_every_row_is_equally_likely_over_consecutive_seeds():
    trials, rows = 4000, 50
    everything = torch.ones(trials, rows, dtype=torch.bool)
    drawn = sample(~everything, everything, 10, 0.5, torch.arange(trials)).indices
    assert (drawn.flatten().bincount() / trials - 0.2).abs().max() < 4 * (0.2 * 0.8 / trials) ** 0.5


def test_keys_never_tie():
    assert len(random_keys(torch.tensor([3]), 300_000).unique()) == 300_000


@pytest.mark.parametrize(
    ("sizes", "drawn"), [((200, 30, 10), [6, 6, 6]), ((200, 30, 2), [8, 8, 2]), ((200, 0, 1), [17, 0, 1])]
)
def test_balanced_sampling_draws_equally_from_each_range_of_iou_while_it_lasts(sizes, drawn):
    ranges = [torch.linspace(low + 0.1, low, size) for low, size in zip((0, 0.16, 0.32), sizes, strict=True)]
    iou = torch.cat([*ranges, torch.tensor([0.7, 0.9])]).expand(500, -1)
    samples = IoUBalancedSampler()(Assignment(iou.long(), iou, iou > 0.5, iou < 0.5), 20, 0.25, torch.arange(500))
    for indices in samples.indices[:, 2:]:
        assert torch.bucketize(iou[0, indices], torch.tensor([0.15, 0.3])).bincount().tolist() == drawn
    shares = samples.indices.flatten().bincount()[:200] / 500
    assert (shares - drawn[0] / 200).abs().max() < 4.5 * (drawn[0] / 200 / 500) ** 0.5
