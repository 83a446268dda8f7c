"""Two-stage object detection on PyTorch Lightning, with its own C++/CUDA kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detlight.inference.predictor import load
    from detlight.models.checkpoints import save
    from detlight.models.conversion import from_torchvision
    from detlight.training.api import train
    from detlight.training.datamodule import DetectionData
    from detlight.training.module import DetectionModule

__all__ = ["DetectionData", "DetectionModule", "from_torchvision", "load", "save", "train"]

_HOMES = {
    "load": "detlight.inference.predictor",
    "from_torchvision": "detlight.models.conversion",
    "save": "detlight.models.checkpoints",
    "train": "detlight.training.api",
    "DetectionData": "detlight.training.datamodule",
    "DetectionModule": "detlight.training.module",
}
_MODULES = ("geometry", "losses", "models", "ops", "structures")


def __getattr__(name: str) -> Any:
    # Importing on first use spares commands that need no torch its start-up time.
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _MODULES:
        return import_module(f"detlight.{name}")
    raise AttributeError(f"module 'detlight' has no attribute {name!r}")
