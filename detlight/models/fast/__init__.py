"""Short cuts, applied to a plain detector from outside. None changes a result by more than rounding.

They keep all parameters and their names, and they step aside for any layer that a user has subclassed or replaced.
"""

from timm.layers import GELU
from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn

from detlight.models.backbone import Backbone
from detlight.models.detector import Detector
from detlight.models.fast.backbone import FastBackbone
from detlight.models.fast.blocks import FusedBasicBlock, FusedBottleneck
from detlight.models.fast.folding import fold_norms
from detlight.models.fast.layers import FastConv2d, FastGELU, FastLinear
from detlight.models.fast.rpn import SparseRPN
from detlight.models.rpn import RPN

FASTER: dict[type, type] = {
    nn.Conv2d: FastConv2d,
    nn.Linear: FastLinear,
    GELU: FastGELU,
    BasicBlock: FusedBasicBlock,
    Bottleneck: FusedBottleneck,
    RPN: SparseRPN,
}


def accelerate(detector: Detector) -> Detector:
    """Apply every short cut that fits, in place."""
    for module in detector.modules():
        if type(module) in FASTER:
            module.__class__ = FASTER[type(module)]
    folds = fold_norms(detector.backbone)
    if type(detector.backbone) is Backbone:
        detector.backbone.__class__ = FastBackbone
        vars(detector.backbone)["folds"] = folds
    return detector
