"""What a box loss is given and what it must return."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor, nn

from detlight.coders import CoderName


@dataclass(frozen=True)
class BoxMatch:
    """N predictions beside their targets, in float32. Some rows are harmless padding, which the caller masks."""

    deltas: Tensor  # [N, 4] as the loss's coder writes them
    target_deltas: Tensor  # [N, 4]
    boxes: Tensor  # [N, 4] the decoded `deltas`, in pixels
    target_boxes: Tensor  # [N, 4]
    log_variances: Tensor  # [N, 4] of the deltas, bounded; zeros unless the loss `needs_variance`
    angles: Tensor  # [N] degrees by which augmentation rotated the image


class BoxLoss(nn.Module, ABC):
    """One value a row. The RPN or box head masks the rows, and divides their sum by the number of samples.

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
