"""Samplers: choosing a fixed number of training examples, as a pure function of each image's seed."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detlight.config.bounds import Count
from detlight.geometry import EPSILON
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


class IoUBalancedSampler(RandomSampler):
    """Draws equally many negatives from each range of IoU, and so more hard ones (Pang et al., 2019).

    Args:
        bins: The number of equal ranges, from the lowest IoU of the image's negatives to the highest.
    """

    def __init__(self, bins: Count = 3) -> None:
        super().__init__()
        self.bins = bins

    def priorities(self, assignment: Assignment, keys: Tensor) -> Tensor:
        iou, negative = assignment.iou, assignment.negative
        lowest, highest = iou.where(negative, 1).amin(1, keepdim=True), iou.where(negative, 0).amax(1, keepdim=True)
        bins = ((iou - lowest) / (highest - lowest).clamp(min=EPSILON) * self.bins).clamp(0, self.bins - 1).long()
        # The bins take turns, each giving its negatives in random order, until it has none left.
        order = keys.argsort(1)
        members = bins.where(negative, -1).gather(1, order)[..., None] == torch.arange(self.bins, device=keys.device)
        turns = torch.zeros_like(keys).scatter(1, order, (members.cumsum(1) * members).sum(-1))
        return torch.where(negative, _LOW_32_BITS - self.bins * turns + bins, keys)


def random_keys(seeds: Tensor, count: int) -> Tensor:
    """[B, count] distinct 32-bit keys per row, the same on any device and with any batch mates."""
    start = _scramble((seeds ^ (seeds >> 32)) & _LOW_32_BITS)
    return _scramble((start[:, None] + torch.arange(count, device=seeds.device)) & _LOW_32_BITS)


def _scramble(values: Tensor) -> Tensor:
    """A one-to-one hash of 32-bit values; its products fit in int64."""
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _LOW_32_BITS
    return values ^ (values >> 16)
