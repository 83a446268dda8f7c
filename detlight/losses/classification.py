"""Losses on the box head's class logits."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from detlight.config.bounds import Fraction
from detlight.geometry import EPSILON
from detlight.losses.base import ClassLoss, ClassMatch


class CrossEntropyLoss(ClassLoss):
    """-ln p, where p is the softmax probability of the right class or of the background."""

    def forward(self, match: ClassMatch) -> Tensor:
        return self.weight * cross_entropy(match.logits, match.labels, reduction="none")


class FocalLoss(ClassLoss):
    """-(1 - p)^gamma ln p, so that easy samples count less (Lin et al., 2017). Here p comes from a softmax.

    Args:
        weight: Scales the loss against the box loss.
        gamma: 0 gives the cross entropy.
        alpha: If set, objects count alpha and the background 1 - alpha.
    """

    def __init__(self, weight: float = 1.0, gamma: float = 2.0, alpha: Fraction | None = None) -> None:
        super().__init__(weight)
        self.gamma, self.alpha = gamma, alpha

    def forward(self, match: ClassMatch) -> Tensor:
        entropy = cross_entropy(match.logits, match.labels, reduction="none")
        doubt = (-torch.expm1(-entropy)).clamp(min=EPSILON)  # at 0, a gamma below 1 has an infinite gradient
        balance = 1 if self.alpha is None else torch.where(match.labels > 0, self.alpha, 1 - self.alpha)
        return self.weight * balance * doubt**self.gamma * entropy
