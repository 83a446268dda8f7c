"""Box and class losses. To add one, subclass `BoxLoss` or `ClassLoss` in any file and name it in a config."""

from detlight.losses.base import BoxLoss, BoxMatch, ClassLoss, ClassMatch
from detlight.losses.classification import CrossEntropyLoss, FocalLoss
from detlight.losses.distance import KLLoss, L1Loss, L2Loss, SmoothL1Loss
from detlight.losses.overlap import CIoULoss, DIoULoss, GIoULoss, IoULoss, LogIoULoss
from detlight.losses.wrappers import RotationUncertaintyLoss, SumLoss

__all__ = [
    "BoxLoss",
    "BoxMatch",
    "CIoULoss",
    "ClassLoss",
    "ClassMatch",
    "CrossEntropyLoss",
    "DIoULoss",
    "FocalLoss",
    "GIoULoss",
    "IoULoss",
    "KLLoss",
    "L1Loss",
    "L2Loss",
    "LogIoULoss",
    "RotationUncertaintyLoss",
    "SmoothL1Loss",
    "SumLoss",
]
