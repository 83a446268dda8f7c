"""What a loss is given and what it must return."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from detlight.coders import CoderName
from detlight.structures import PADDING_BOX


@dataclass(frozen=True, kw_only=True)
class Match:
    """N rows, in float32. The padding repeats the real rows evenly, so a plain `.mean()` is close to theirs.

    The defaults serve a match that is made by hand, to test a loss.
    """

    valid: Tensor = field(default_factory=lambda: torch.tensor(True))  # [N] true once for each real row
    labels: Tensor = field(default_factory=lambda: torch.tensor(1))  # [N] the object's class from 1; 0 is background
    progress: Tensor = field(default_factory=lambda: torch.tensor(0.0))  # [] the share of the run that is done
    logged: dict[str, Tensor] = field(default_factory=dict)

    def log(self, name: str, value: Tensor | float) -> None:
        """Add one number to the run's metrics, as `head_box_NAME` for example. Log the same names in every step."""
        self.logged[name] = (torch.zeros_like(self.progress) + value).detach().mean()


@dataclass(frozen=True)
class BoxMatch(Match):
    """The predictions for the positive samples, beside their targets."""

    deltas: Tensor  # [N, 4] as the loss's coder writes them
    target_deltas: Tensor  # [N, 4]
    boxes: Tensor  # [N, 4] the decoded `deltas`, in pixels
    target_boxes: Tensor  # [N, 4]
    log_variances: Tensor  # [N, 4] of the deltas, bounded; zeros unless the loss `needs_variance`
    angles: Tensor  # [N] degrees by which augmentation rotated the image
    references: Tensor = field(default_factory=lambda: torch.tensor(PADDING_BOX))  # [N, 4] the anchors or RoIs


@dataclass(frozen=True)
class ClassMatch(Match):
    """The box head's predictions for all samples."""

    logits: Tensor  # [N, 1 + K], with the background first
    ious: Tensor  # [N] of each RoI with its object


class BoxLoss(nn.Module, ABC):
    """One value per row. The RPN or box head masks the rows, and divides their sum by the number of samples.

    Args:
        weight: Scales the loss against the classification loss.
    """

    coder: CoderName | None = None  # None: any will do, and "center" is used
    needs_variance: bool = False  # True adds the layer that predicts `log_variances`

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    @abstractmethod
    def forward(self, match: BoxMatch) -> Tensor:
        """[N] losses."""


class ClassLoss(nn.Module, ABC):
    """One value per row. The box head masks the rows, and divides their sum by the number of samples.

    Args:
        weight: Scales the loss against the box loss.
    """

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    @abstractmethod
    def forward(self, match: ClassMatch) -> Tensor:
        """[N] losses."""

    def scores(self, logits: Tensor) -> Tensor:
        """[..., 1 + K] logits -> scores from 0 to 1, in the same shape. The background's score is dropped."""
        return logits.softmax(-1)
