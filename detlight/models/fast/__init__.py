"""Short cuts, applied to a plain detector from outside. None changes a result by more than rounding.

They keep all parameters and their names, and they step aside for any layer that a user has subclassed or replaced.
"""

from torch import nn

from detlight.models.detector import Detector
from detlight.models.fast.folding import fold_norms
from detlight.models.fast.layers import FastConv2d, FastLinear, fix_weights
from detlight.models.fast.rpn import train_sparsely
from detlight.models.towers import Tower

__all__ = ["accelerate", "fix_weights"]


def accelerate(detector: Detector) -> Detector:
    """Apply every short cut that fits, in place."""
    for module in detector.modules():
        if type(module) is nn.Conv2d:
            module.__class__ = FastConv2d
        if isinstance(module, Tower):  # its layers are large enough for our matrix product
            for layer in module.modules():
                if type(layer) is nn.Linear:
                    layer.__class__ = FastLinear
        train_sparsely(module)
    fold_norms(detector.backbone)
    return detector
