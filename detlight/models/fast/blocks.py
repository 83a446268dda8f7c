"""A ResNet's blocks, in which each convolution also applies the ReLU and adds the shortcut that follow it."""

from typing import Any

from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from detlight.models.fast.layers import is_unchanged


class FusedBasicBlock(BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        return _fused(self, 2, x) if _is_usual(self, 2) else super().forward(x)


class FusedBottleneck(Bottleneck):
    def forward(self, x: Tensor) -> Tensor:
        return _fused(self, 3, x) if _is_usual(self, 3) else super().forward(x)


def _fused(block: Any, depth: int, x: Tensor) -> Tensor:
    shortcut = x if block.downsample is None else block.downsample(x)
    for number in range(1, depth + 1):
        x = getattr(block, f"conv{number}")(x, shortcut if number == depth else None, relu=True)
    return x


def _is_usual(block: Any, depth: int) -> bool:
    """Whether it is only convolutions, each with a folded norm and a ReLU."""
    idle = [block.aa, block.drop_block]
    for number in range(1, depth + 1):
        conv, norm, act = [getattr(block, f"{name}{number}") for name in ("conv", "bn", "act")]
        fold = getattr(conv, "fold", None)
        if fold is None or fold.norm is not norm or not fold.holds() or not is_unchanged(act, nn.ReLU):
            return False
        idle.append(norm.act)
    return block.se is None and block.drop_path is None and all(is_unchanged(each, nn.Identity) for each in idle)
