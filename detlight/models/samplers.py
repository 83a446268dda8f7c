"""Samplers: choosing a fixed number of training examples, as a pure function of each image's seed."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detlight.models.assigners import Assignment

_LOW_32_BITS = 0xFFFFFFFF


class Samples(NamedTuple):
    """[B, S] each. Rows that are not `valid` are padding, for an image with too few boxes."""

    indices: Tensor
    valid: Tensor
    positive: Tensor


class Sampler(nn.Module, ABC):
    @abstractmethod
    def forward(self, assignment: Assignment, count: int, fraction: float, seeds: Tensor) -> Samples:
        """Up to `count` boxes per image, at most `fraction` of them positive. Randomness comes from the [B] `seeds`."""


class RandomSampler(Sampler):
    """All positives are equally likely, and so are all negatives. Positives come first in the result."""

    def forward(self, assignment: Assignment, count: int, fraction: float, seeds: Tensor) -> Samples:
        total = min(count, assignment.iou.shape[1])
        keys = self.priorities(assignment, random_keys(seeds, assignment.iou.shape[1]))
        drawn_keys, drawn = torch.where(assignment.positive, keys, -1).topk(min(int(count * fraction), total))
        # Lifting the drawn positives above every other key puts them first; negatives fill the rest.
        ranks = torch.where(assignment.negative, keys, -1)
        ranks = ranks.scatter_reduce(1, drawn, torch.where(drawn_keys >= 0, drawn_keys + 2**32, -1), "amax")
        ranks, indices = ranks.topk(total)
        return Samples(indices, valid=ranks >= 0, positive=ranks >= 2**32)

    def priorities(self, assignment: Assignment, keys: Tensor) -> Tensor:
        """[B, N] integers from 0 to 2**32 - 1, given random ones. The highest are drawn."""
        return keys


def random_keys(seeds: Tensor, count: int) -> Tensor:
    """[B, count] distinct 32-bit keys per row, the same on any device and with any batch mates."""
    start = _scramble((seeds ^ (seeds >> 32)) & _LOW_32_BITS)
    return _scramble((start[:, None] + torch.arange(count, device=seeds.device)) & _LOW_32_BITS)


def _scramble(values: Tensor) -> Tensor:
    """A one-to-one hash of 32-bit values; its products fit in int64."""
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _LOW_32_BITS
    return values ^ (values >> 16)
