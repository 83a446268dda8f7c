"""Losses made of other losses."""

import math

import torch
from torch import Tensor, nn

from detlight.errors import UserError
from detlight.geometry import paired_iou
from detlight.losses.base import BoxLoss, BoxMatch
from detlight.losses.distance import SmoothL1Loss


class SumLoss(BoxLoss):
    """The sum of several losses.

    Args:
        losses: Each with its own weight. They must agree on the coder.
    """

    def __init__(self, losses: list[BoxLoss], weight: float = 1.0) -> None:
        super().__init__(weight)
        if not losses:
            raise UserError("SumLoss needs at least one loss")
        coders = {loss.coder for loss in losses if loss.coder}
        if len(coders) > 1:
            raise UserError("the losses in a SumLoss share one prediction, so give them all the same `coder`")
        self.losses = nn.ModuleList(losses)
        self.coder = next(iter(coders), None)
        self.needs_variance = any(loss.needs_variance for loss in losses)

    def forward(self, match: BoxMatch) -> Tensor:
        return self.weight * torch.stack([loss(match) for loss in self.losses]).sum(0)


class RotationUncertaintyLoss(BoxLoss):
    """Stops regressing once a box is as close to a rotated label as that label can be trusted (Kalra et al., 2021).

    Args:
        loss: The loss to gate; smooth L1 if left out.
        delta: The angle in degrees at which trust has fallen to an IoU of 0.5.
        weight: Scales the loss against the classification loss.
        renormalize: Scale up the boxes that pass the gate, so that the gate does not also weaken the loss as a whole.
    """

    def __init__(
        self, loss: BoxLoss | None = None, delta: float = 10.0, weight: float = 1.0, renormalize: bool = False
    ) -> None:
        super().__init__(weight)
        if not 0 < delta <= 45:
            raise UserError(f"RotationUncertaintyLoss needs a delta above 0 and up to 45 degrees, not {delta}")
        self.loss = SmoothL1Loss() if loss is None else loss
        self.delta, self.renormalize = delta, renormalize
        self.coder, self.needs_variance = self.loss.coder, self.loss.needs_variance

    def certainty(self, degrees: Tensor) -> Tensor:
        """The paper's C(theta): 1 at right angles, where a rotated label is exact, and never below 0.5."""
        doubt = torch.sin(2 * degrees.deg2rad()) / math.sin(2 * math.radians(self.delta))
        return (1 - doubt.square() / 2).clamp(min=0.5)

    def forward(self, match: BoxMatch) -> Tensor:
        certainty = self.certainty(match.angles)
        regress = (paired_iou(match.boxes, match.target_boxes) < certainty) | (certainty == 1)
        scale = match.valid.sum() / (regress & match.valid).sum().clamp(min=1) if self.renormalize else 1
        return self.weight * scale * regress * self.loss(match)
