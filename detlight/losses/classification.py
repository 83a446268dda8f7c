"""Losses on the box head's class logits."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from detlight.losses.base import ClassLoss, ClassMatch


class CrossEntropyLoss(ClassLoss):
    """-ln p, where p is the softmax probability of the right class or of the background."""

    def forward(self, match: ClassMatch) -> Tensor:
        return self.weight * cross_entropy(match.logits, match.labels, reduction="none")
