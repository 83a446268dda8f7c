"""Losses on the distance between predicted and target deltas, summed over the four coordinates."""

from typing import ClassVar

from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from detlight.coders import CoderName
from detlight.losses.base import BoxLoss, BoxMatch


class _DistanceLoss(BoxLoss):
    """
    Args:
        coder: `center` regresses the centre and the logarithm of the size; `corner` regresses each edge.
    """

    def __init__(self, weight: float = 1.0, coder: CoderName = "center") -> None:
        super().__init__(weight)
        self.coder = coder


class L1Loss(_DistanceLoss):
    """|d|, Detectron2's default."""

    def forward(self, match: BoxMatch) -> Tensor:
        return self.weight * (match.deltas - match.target_deltas).abs().sum(-1)


class L2Loss(_DistanceLoss):
    """d^2 / 2: smooth L1 without its linear tails."""

    def forward(self, match: BoxMatch) -> Tensor:
        return self.weight * 0.5 * (match.deltas - match.target_deltas).square().sum(-1)


class SmoothL1Loss(_DistanceLoss):
    """Quadratic below `beta` and linear above (Girshick, 2015).

    Args:
        beta: The paper's is 1, and torchvision's 1/9.
    """

    def __init__(self, weight: float = 1.0, coder: CoderName = "center", beta: float = 1 / 9) -> None:
        super().__init__(weight, coder)
        self.beta = beta

    def forward(self, match: BoxMatch) -> Tensor:
        return self.weight * self.distances(match).sum(-1)

    def distances(self, match: BoxMatch) -> Tensor:
        return smooth_l1_loss(match.deltas, match.target_deltas, reduction="none", beta=self.beta)


class KLLoss(SmoothL1Loss):
    """Smooth L1 divided by a predicted variance, which has its price (He et al., 2019). It can be negative.

    Args:
        min_coder_weight: The section's `coder_weights` are raised to this, since the variance starts at 1 and so
            needs deltas of about that size.
    """

    needs_variance = True
    defaults_under: ClassVar = {"model.rpn": {"min_coder_weight": 10.0}}

    def __init__(
        self, weight: float = 1.0, coder: CoderName = "corner", beta: float = 1.0, min_coder_weight: float = 0.0
    ) -> None:
        super().__init__(weight, coder, beta)
        self.min_coder_weight = min_coder_weight

    def forward(self, match: BoxMatch) -> Tensor:
        return self.weight * ((-match.log_variances).exp() * self.distances(match) + match.log_variances / 2).sum(-1)
