"""Box losses. To add one, subclass `BoxLoss` in any file and name it in a config."""

from detlight.losses.base import BoxLoss, BoxMatch
from detlight.losses.distance import KLLoss, L1Loss, L2Loss, SmoothL1Loss
from detlight.losses.overlap import CIoULoss, DIoULoss, GIoULoss, IoULoss
from detlight.losses.wrappers import RotationUncertaintyLoss, SumLoss

__all__ = [
    "BoxLoss",
    "BoxMatch",
    "CIoULoss",
    "DIoULoss",
    "GIoULoss",
    "IoULoss",
    "KLLoss",
    "L1Loss",
    "L2Loss",
    "RotationUncertaintyLoss",
    "SmoothL1Loss",
    "SumLoss",
]
