import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from detlight.models import Assignment, RandomSampler
from detlight.models.samplers import random_keys


def sample(positive, negative, *rest):
    return RandomSampler()(Assignment(positive.long(), positive.float(), positive, negative), *rest)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 40), st.floats(0.05, 1), st.integers(0, 2**62)
)
def test_draws_as_many_as_the_quotas_allow_and_none_twice(kinds, count, fraction, seed):
    kinds = torch.tensor([kinds])
    indices, valid, positive = sample(kinds == 1, kinds == 0, count, fraction, torch.tensor([seed]))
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
