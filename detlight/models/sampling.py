"""Choosing a fixed number of training examples, as a pure function of each image's seed."""

from typing import NamedTuple

import torch
from torch import Tensor

_LOW_32_BITS = 0xFFFFFFFF


class Samples(NamedTuple):
    """[B, S] each: positives first, then negatives, then padding if there are too few."""

    indices: Tensor
    valid: Tensor
    positive: Tensor


def sample(positive: Tensor, negative: Tensor, count: int, positive_fraction: float, seeds: Tensor) -> Samples:
    """From [B, N] masks, draw up to `count` rows an image, at most `positive_fraction` of them positive."""
    total = min(count, positive.shape[1])
    most_positives = min(int(count * positive_fraction), total)
    keys = random_keys(seeds, positive.shape[1])
    drawn_keys, drawn = torch.where(positive, keys, -1).topk(most_positives)
    # Lifting the drawn positives above every other key puts them first; negatives fill the rest.
    ranks = torch.where(negative, keys, -1)
    ranks = ranks.scatter_reduce(1, drawn, torch.where(drawn_keys >= 0, drawn_keys + 2**32, -1), "amax")
    ranks, indices = ranks.topk(total)
    return Samples(indices, valid=ranks >= 0, positive=ranks >= 2**32)


def random_keys(seeds: Tensor, count: int) -> Tensor:
    """[B, count] distinct 32-bit keys a row, the same on any device and with any batch mates."""
    start = _scramble((seeds ^ (seeds >> 32)) & _LOW_32_BITS)
    return _scramble((start[:, None] + torch.arange(count, device=seeds.device)) & _LOW_32_BITS)


def take(rows: Tensor, indices: Tensor) -> Tensor:
    """`rows[b, indices[b, k]]` for [B, N, ...] rows and [B, K] indices. Index -1 gives the last row."""
    return rows[torch.arange(len(rows), device=rows.device)[:, None], indices]


def _scramble(values: Tensor) -> Tensor:
    """A one-to-one hash of 32-bit values; its products fit in int64."""
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _LOW_32_BITS
    return values ^ (values >> 16)
